"""What a loss is given: a micro-batch, and the model's log-probabilities of its tokens."""

from dataclasses import dataclass
from functools import cached_property

import torch
from numpy import ndarray
from torch import Tensor

from rlexp.batching.batch import Batch
from rlexp.kernels.transfer import to_device
from rlexp.types import TokenLogprobs


@dataclass(frozen=True)
class ScoredBatch:
    """Tensors are flat, [tokens], in the order of `batch.ids`, unless a method says otherwise."""

    batch: Batch
    logprobs: TokenLogprobs
    balance: Tensor | None = None  # the routers' balancing loss of each sequence

    def tensor(self, column: ndarray | None, dtype: torch.dtype | None = None) -> Tensor:
        """Copies a column of the batch to the device, as floats unless `dtype` is given."""
        assert column is not None, "The algorithm did not fill in a column that its loss reads."
        like = self.logprobs.sampled
        return to_device(column, like.device, dtype or like.dtype)

    @cached_property
    def mask(self) -> Tensor:
        return self.tensor(self.batch.loss_mask, torch.bool)

    @cached_property
    def trained_lengths(self) -> ndarray:
        """Each sequence's count of unmasked tokens, and at least 1 so that it can divide."""
        return self.batch.count_by_sequence(self.batch.loss_mask).clip(min=1)

    def masked(self, values: Tensor) -> Tensor:
        """Zeroes the values of masked tokens, even those that are not finite."""
        return values.where(self.mask, 0)

    def by_sequence(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.split(self.batch.lengths.tolist())

    def sequence_sums(self, values: Tensor) -> Tensor:
        """Returns the sum over each sequence's unmasked tokens, [sequences]."""
        return torch.stack([part.sum() for part in self.by_sequence(self.masked(values))])

    def spread_sums(self, values: Tensor) -> Tensor:
        """Gives each token the sum over the unmasked tokens of its sequence."""
        parts = self.by_sequence(self.masked(values))
        return torch.cat([part.sum().expand_as(part) for part in parts])
