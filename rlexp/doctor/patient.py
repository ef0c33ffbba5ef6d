"""A trainer rank that lets the doctor look inside. Every method returns what all ranks found."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from rlexp.modeling.context import portion_rows
from rlexp.parallel.groups import Group
from rlexp.parallel.nccl_environment import seen_variables
from rlexp.parallel.stages import StandIn
from rlexp.runtime.worker import Worker, WorkerSpec, load_trainer
from rlexp.types import Example, Objective


@dataclass(frozen=True)
class Trace:
    rows: list[int]  # of the sequence, which context parallelism shares out
    outputs: dict[str, Tensor]  # by module


@contextmanager
def tracing(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Each module's output for one sequence, [tokens, width], in the order in which they end."""
    outputs: dict[str, Tensor] = {}

    def note(name: str, _module: nn.Module, args: Any, output: Any) -> None:
        # Gemma 3 calls one module for each kind of layer, in an order that differs by process.
        name += "".join(f"({argument})" for argument in args if isinstance(argument, str))
        first = output[0] if isinstance(output, tuple) else output
        if isinstance(first, Tensor) and first.ndim == 3 and len(first) == 1:
            outputs.setdefault(name, first[0].detach().float().cpu().clone())

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, StandIn):
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        yield outputs


class Patient(Worker):
    def __init__(self, spec: WorkerSpec, group: Group) -> None:
        super().__init__(spec, group)
        self._subject, self._world = self.trainer, group  # the one that is compared with stock

    def environment(self) -> list[dict[str, str]]:
        found = {
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "TF32": str(torch.backends.cuda.matmul.fp32_precision == "tf32"),
        }
        return self._world.collect(found | seen_variables())

    def ties(self) -> list[bool]:
        """For each rank with a head, whether that is trained as the embedding's parameter."""
        model = self.trainer.model
        names = {tensor: name for name, tensor in model.sharding.tensors.items()}
        ends = model.module.get_input_embeddings(), model.module.get_output_embeddings()
        own = [None if isinstance(end, StandIn) else names.get(end.weight, "") for end in ends]
        embeddings, heads = zip(*self._world.collect(own), strict=True)
        return [head == embeddings[0] for head in heads if head is not None]

    def replica_gaps(self) -> dict[str, float]:
        """For each weight, how far any copy of an element is from its owner's."""
        sharding, own = self.trainer.model.sharding, {}
        parts = sharding.weights()
        for name in sharding.catalogue:
            whole = sharding.whole(name, parts)
            if name in parts and parts[name].numel():
                owners = sharding.shards[name].held_part(whole).double()
                own[name] = (owners - parts[name].to(owners)).abs().max().item()
        found = self._world.collect(own)
        return {name: max(each.get(name, 0) for each in found) for name in sharding.catalogue}

    def shorten(self, layers: int | None) -> None:
        """From now on, compares a model of only its first layers; or for None, the whole."""
        self._subject = self.trainer
        if layers:
            short = replace(self._spec.policy, layers=layers)
            self._subject, _ = load_trainer(short, self._spec.train, self.trainer.model.mesh)

    def logprobs(self, examples: Sequence[Example], objective: Objective) -> Any:
        return self._subject.measure(examples, objective).logprobs

    def trace(
        self, single: Example, objective: Objective, widths: Mapping[str, int]
    ) -> list[Trace]:
        """Of the modules whose output is whole, which `widths` tells."""
        model = self._subject.model
        with tracing(model.module) as outputs:
            self._subject.measure([single], objective)
        count, cp = len(single.prompt) + len(single.continuations[0].ids) - 1, model.mesh.cp
        rows = portion_rows(count, cp.rank, cp.size)
        whole = {n: t for n, t in outputs.items() if t.shape == (len(rows), widths.get(n))}
        return self._world.collect(Trace(rows, whole if model.mesh.dp_rank == 0 else {}))

    def differentiate(self, examples: Sequence[Example], objective: Objective) -> float:
        """Returns the norm, and keeps the gradients for `gradient`."""
        _, self._gradients = self._subject.gradients(examples, objective)
        return self._subject.model.norm(self._gradients).item()

    def gradient(self, name: str) -> Tensor:
        whole = self._subject.model.sharding.whole(name, self._gradients).cpu()
        self._gradients.pop(name, None)
        return whole
