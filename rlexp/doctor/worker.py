"""A trainer rank that the doctor can inspect. Its methods gather results from all ranks."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from rlexp.generation.weight_sync.buckets import placed_checksum
from rlexp.modeling.context import zigzag_rows
from rlexp.parallel.groups import Group
from rlexp.parallel.nccl_environment import seen_variables
from rlexp.parallel.stages import StandIn
from rlexp.runtime.worker import TrainerWorker, WorkerSpec, load_trainer
from rlexp.training.loss import Loss
from rlexp.training.shares import Share, ShareResult
from rlexp.training.trainer import forward_backward


@dataclass(frozen=True)
class Trace:
    rows: list[int]  # the sequence's token indices that this context-parallel rank holds
    outputs: dict[str, Tensor]  # by module


@contextmanager
def tracing(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Records each module's output for one sequence, [tokens, width], as the modules finish."""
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


class InspectedWorker(TrainerWorker):
    def __init__(self, spec: WorkerSpec, group: Group) -> None:
        super().__init__(spec, group)
        self._whole, self._world = self.trainer, group
        self._frozen = self._frozen_checksums()

    def environment(self) -> list[dict[str, str]]:
        found = {
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "TF32": str(torch.backends.cuda.matmul.fp32_precision == "tf32"),
        }
        return self._world.all_gather_object(found | seen_variables())

    def ties(self) -> list[bool]:
        """Says, for each rank that has a head, whether the head is tied to the embedding."""
        model = self._whole.model
        names = {tensor: name for name, tensor in model.sharding.tensors.items()}
        ends = model.module.get_input_embeddings(), model.module.get_output_embeddings()
        own = [None if isinstance(end, StandIn) else names.get(end.weight, "") for end in ends]
        embeddings, heads = zip(*self._world.all_gather_object(own), strict=True)
        return [head == embeddings[0] for head in heads if head is not None]

    def replica_gaps(self) -> dict[str, float]:
        """Returns for each weight how far any copy of an element is from its owner's."""
        sharding, own = self.trainer.model.sharding, {}
        parts = sharding.weights()
        for name in sharding.catalogue:
            whole = sharding.whole(name, parts)
            if name in parts and parts[name].numel():
                owners = sharding.shards[name].held_part(whole).double()
                own[name] = (owners - parts[name].to(owners)).abs().max().item()
        found = self._world.all_gather_object(own)
        return {name: max(each.get(name, 0) for each in found) for name in sharding.catalogue}

    def changed_frozen_weights(self) -> list[str]:
        """Names the frozen weights whose bits are not what they were at loading, on any rank."""
        changed = [n for n, found in self._frozen_checksums().items() if found != self._frozen[n]]
        return sorted({name for own in self._world.all_gather_object(changed) for name in own})

    def _frozen_checksums(self) -> dict[str, int]:
        sharding = self._whole.model.sharding
        return {
            name: int(placed_checksum(part))
            for name, part in sharding.weights().items()
            if isinstance(tensor := sharding.tensors[name], nn.Parameter)
            and not tensor.requires_grad
        }

    def shorten(self, layers: int | None) -> None:
        """Swaps in a trainer with only the first `layers` layers. None restores the whole model."""
        self.trainer = self._whole
        if layers:
            short = replace(self.spec.policy, layers=layers)
            self.trainer, _ = load_trainer(short, self.spec.train, self._whole.model.mesh)

    def record_outputs(self, share: Share, loss: Loss) -> ShareResult:
        """Scores one sequence, and keeps the modules' outputs for `traces`."""
        with tracing(self.trainer.model.module) as self._outputs:
            return forward_backward(self.trainer.model, share, loss)

    def traces(self, count: int, widths: Mapping[str, int]) -> list[Trace]:
        """Gathers the recorded outputs for `count` tokens, except those narrower than stock's."""
        mesh, outputs = self.trainer.model.mesh, self._outputs
        rows = zigzag_rows(count, mesh.cp.rank, mesh.cp.size).tolist()
        whole = {n: t for n, t in outputs.items() if t.shape == (len(rows), widths.get(n))}
        return self._world.all_gather_object(Trace(rows, whole if mesh.dp_rank == 0 else {}))

    def keep_gradients(self, share: Share, loss: Loss) -> ShareResult:
        """Makes a step's passes with no update, and keeps the gradients for `gradient`."""
        model = self.trainer.model
        result = forward_backward(model, share, loss)
        self._gradients = model.take_gradients()
        return replace(result, update={"grad_norm": model.norm(self._gradients).item()})

    def gradient(self, name: str) -> Tensor:
        whole = self.trainer.model.sharding.whole(name, self._gradients).cpu()
        self._gradients.pop(name, None)
        return whole
