"""What the trainer asks of a loss. It loads no torch, so that an algorithm's module need not."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rlexp.batching.batch import Batch
from rlexp.types import Distribution, TokenLogprobs

if TYPE_CHECKING:
    from torch import Tensor

    from rlexp.training.scored import ScoredBatch


class Loss(ABC):
    """A pure function from log-probabilities to named sums, and what to divide each sum by.

        loss = sum over names of  weights[name] x (all micro-batches' sums) / denominators[name]

    The denominators are counted on the whole batch, so no split of it can change a gradient.
    GRPO's loss is `PolicyLoss`, in algorithms/policy_loss.py.
    """

    distribution: Distribution = Distribution()  # under which the tokens are scored
    splits_examples: bool = True  # whether one prompt's sequences may part between micro-batches

    @property
    @abstractmethod
    def weights(self) -> Mapping[str, float]:
        """The weight of each term of the loss. A sum that has none is only logged."""

    @abstractmethod
    def count(self, batch: Batch) -> Mapping[str, int]:
        """Returns the denominator of each sum. It runs on the driver."""

    @abstractmethod
    def compute(self, scored: ScoredBatch) -> dict[str, Tensor]:
        """Returns the sums over one micro-batch. It runs on the last pipeline stage."""

    def reported(self, logprobs: TokenLogprobs) -> Tensor:
        """Returns the log-probabilities that go back to the driver."""
        return logprobs.sampled

    def needs_backward(self, batch: Batch) -> np.ndarray:
        """Returns False for each example whose gradient is exactly 0, to skip its backward pass."""
        return np.ones(len(batch), bool)


@dataclass(frozen=True)
class NoLoss(Loss):
    """An empty loss, for passes that need only log-probabilities."""

    distribution: Distribution

    @property
    def weights(self) -> Mapping[str, float]:
        return {}

    def count(self, batch: Batch) -> Mapping[str, int]:
        return {}

    def compute(self, scored: ScoredBatch) -> dict[str, Tensor]:
        return {}

    def reported(self, logprobs: TokenLogprobs) -> Tensor:
        return logprobs.untruncated if self.distribution.pooled else logprobs.sampled


@dataclass(frozen=True)
class Balanced(Loss):
    """Another loss, plus the routers' balancing loss as a mean over sequences."""

    loss: Loss
    coef: float

    def __post_init__(self) -> None:
        vars(self).update(
            distribution=self.loss.distribution, splits_examples=self.loss.splits_examples
        )

    @property
    def weights(self) -> Mapping[str, float]:
        return {**self.loss.weights, "router_loss": self.coef}

    def count(self, batch: Batch) -> Mapping[str, int]:
        return {**self.loss.count(batch), "router_loss": len(batch.lengths)}

    def compute(self, scored: ScoredBatch) -> dict[str, Tensor]:
        assert scored.balance is not None
        return self.loss.compute(scored) | {"router_loss": scored.balance.sum()}

    def reported(self, logprobs: TokenLogprobs) -> Tensor:
        return self.loss.reported(logprobs)
