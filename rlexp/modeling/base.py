"""What the trainer and the generator ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlexp.parallel.sharding import Sharding
from rlexp.types import Distribution, Example, TokenLogprobs, Tokens

# Takes the indices of the live sequences and their next-token logits, [sequences, vocabulary].
# Returns each one's next token, or None where the sequence has ended.
Choose = Callable[[Sequence[int], Tensor], Sequence[int | None]]


@dataclass(frozen=True)
class LanguageModel(ABC):
    module: PreTrainedModel
    sharding: Sharding
    compute_dtype: torch.dtype  # the weights are always float32

    @property
    def device(self) -> torch.device:
        return self.module.device

    @abstractmethod
    def logprobs(self, examples: Sequence[Example], distribution: Distribution) -> TokenLogprobs:
        """Scores every continuation token of one micro-batch."""

    @abstractmethod
    def decode(
        self, prompts: Sequence[Tokens], max_new_tokens: int, choose: Choose, prefill_tokens: int
    ) -> None:
        """Feeds each sequence the tokens that `choose` picks, until it has ended them all.

        Neighbouring sequences with the same prompt share its prefill.
        """

    def _precision(self) -> AbstractContextManager[object]:
        lowered = self.compute_dtype != torch.float32
        return torch.autocast(self.device.type, torch.bfloat16, enabled=lowered)
