"""What the trainer and the generator ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlexp.data.batching import MicroBatch, deal
from rlexp.data.packing import pack
from rlexp.kernels.linear import fixed_weights, speed_up_linears
from rlexp.modeling.context import portion_size
from rlexp.parallel.distribute import distribute
from rlexp.parallel.mesh import Mesh
from rlexp.parallel.schedule import run_schedule
from rlexp.parallel.sharding import Tensors
from rlexp.types import Distribution, Example, TokenLogprobs, Tokens

# Takes the indices of the live sequences and their next-token logits, [sequences, vocabulary].
# Returns each one's next token, or None where the sequence has ended.
Choose = Callable[[Sequence[int], Tensor], Sequence[int | None]]
Loss = Callable[[MicroBatch, TokenLogprobs], Tensor]


class LanguageModel(ABC):
    """One rank's part of a model. Its weights are float32 whatever the arithmetic is."""

    optimizer: type[torch.optim.AdamW] = torch.optim.AdamW

    def __init__(self, module: PreTrainedModel, mesh: Mesh, compute_dtype: torch.dtype) -> None:
        self.module, self.mesh, self.compute_dtype = module, mesh, compute_dtype
        self.device = mesh.device
        self._width = module.get_input_embeddings().weight.shape[1]
        module.eval()  # for good: with dropout the trainer would not score what was sampled
        speed_up_linears(module)
        distributed = distribute(module, mesh, compute_dtype)
        self.sharding = distributed.sharding
        self._root, self._inlet = distributed.root, distributed.inlet

    def run(
        self,
        examples: Sequence[Example],
        distribution: Distribution,
        loss: Loss,
        *,
        budget: int,
        split: bool,
    ) -> None:
        """Scores this rank's share of the examples. `loss` is called on the last stage, and if
        gradients are on, what it returns is differentiated."""
        batches = self._deal(examples, budget, split=split)[self.mesh.dp_rank]

        def forward(index: int, received: Tensor | None) -> Tensor:
            batch = batches[index]
            output = self._call(self._forward, batch.examples, distribution, received)
            if not self.mesh.is_last_stage:
                return output
            return loss(batch, TokenLogprobs(*output)) if batch.places else 0 * output.sum()

        def blank_input(index: int) -> Tensor:
            tokens = len(pack(batches[index].examples).ids)
            return self._blank_input(portion_size(tokens, self.mesh.cp.size))

        run_schedule(self.mesh.pp, len(batches), forward, blank_input)
        self._root.scatter()

    def take_gradients(self) -> dict[str, Tensor]:
        """This rank's part of what the passes since the last call add up to."""
        return self.sharding.take_gradients()

    def norm(self, parts: Tensors) -> Tensor:
        return self.sharding.norm(parts)

    @staticmethod
    def log_softmax(logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def decoding(self) -> AbstractContextManager[None]:
        """All ranks enter it together. Inside, each replica may call `decode` as it likes."""
        return self._root.gathered()

    @fixed_weights()
    def decode(
        self, prompts: Sequence[Tokens], max_new_tokens: int, choose: Choose, prefill_tokens: int
    ) -> None:
        """Feeds each sequence the tokens that `choose` picks, until it has ended them all.

        Neighbouring sequences with the same prompt share its prefill. `choose` is called on the
        last stage.
        """
        self._call(self._decode, prompts, max_new_tokens, choose, prefill_tokens)

    @abstractmethod
    def _forward(
        self, examples: Sequence[Example], distribution: Distribution, received: Tensor | None
    ) -> Tensor:
        """The fields of TokenLogprobs, stacked; or before the last stage, the hidden states."""

    @abstractmethod
    def _decode(
        self, prompts: Sequence[Tokens], max_new_tokens: int, choose: Choose, prefill_tokens: int
    ) -> None: ...

    def _deal(
        self, examples: Sequence[Example], budget: int, *, split: bool
    ) -> list[list[MicroBatch]]:
        in_flight = 2 * self.mesh.pp.size - 1
        return deal(examples, budget, split=split, ranks=self.mesh.dp_size, at_least=in_flight)

    def _call(self, work: Callable[..., Any], *args: Any) -> Any:
        lowered = self.compute_dtype != torch.float32
        with torch.autocast(self.device.type, torch.bfloat16, enabled=lowered):
            return self._root(partial(work, *args))

    def _blank_input(self, tokens: int) -> Tensor:
        return torch.empty(tokens, self._width, device=self.device)
