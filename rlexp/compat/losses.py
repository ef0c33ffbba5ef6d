"""The losses as released, which take examples. Each is a Loss as well."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from rlexp.algorithms.dpo import PreferenceLoss
from rlexp.algorithms.policy_loss import PolicyLoss
from rlexp.algorithms.sft import CrossEntropyLoss
from rlexp.data.batch import Batch
from rlexp.kernels.transfer import to_device
from rlexp.training.scored import ScoredBatch
from rlexp.types import Example, TokenLogprobs, continuations_of


class _TakesExamples:
    def denominators(self: Any, examples: Sequence[Example]) -> dict[str, int]:
        """A subclass may add sums of its own, which get the usual denominator."""
        usual = trained_tokens(examples) if self.splits_examples else len(examples)
        return defaultdict(lambda: usual, self.count(Batch.of(examples)))

    def has_gradient(self: Any, example: Example) -> bool:
        return bool(self.needs_backward(Batch.of([example]))[0])

    def sums(self: Any, examples: Sequence[Example], logprobs: TokenLogprobs) -> dict[str, Tensor]:
        totals = np.array([sum(each.ref_logprobs or ()) for each in continuations_of(examples)])
        return self.compute(ScoredBatch(replace(Batch.of(examples), ref_totals=totals), logprobs))


class GrpoLoss(_TakesExamples, PolicyLoss):
    pass


class DpoLoss(_TakesExamples, PreferenceLoss):
    pass


class SftLoss(_TakesExamples, CrossEntropyLoss):
    pass


class Likelihood(SftLoss):
    pass


class Unlikelihood(Likelihood):
    @property
    def weights(self) -> dict[str, float]:
        return {"sft_loss": -1}


def trained_tokens(examples: Sequence[Example]) -> int:
    return sum(sum(continuation.mask) for continuation in continuations_of(examples))


def flat(sequences: Iterable[Sequence[float]], like: Tensor) -> Tensor:
    return to_device([value for each in sequences for value in each], like.device, like.dtype)
