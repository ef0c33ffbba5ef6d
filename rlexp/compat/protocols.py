"""The released protocols. The adapters still take whatever follows them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from rlexp.compat.records import Groups, Outcome
from rlexp.types import Distribution, Example, Logprobs, Request, Sampling, TokenLogprobs

if TYPE_CHECKING:
    from torch import Tensor

    from rlexp.algorithms.loop import StepLog


class Objective(Protocol):
    @property
    def distribution(self) -> Distribution: ...

    @property
    def splits_examples(self) -> bool: ...

    @property
    def weights(self) -> dict[str, float]: ...

    def denominators(self, examples: Sequence[Example]) -> dict[str, int]: ...

    def has_gradient(self, example: Example) -> bool: ...

    def sums(self, examples: Sequence[Example], logprobs: TokenLogprobs) -> dict[str, Tensor]: ...


class Policy(Protocol):
    def refit(self) -> None: ...

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Groups: ...

    def train(self, examples: Sequence[Example], objective: Objective, lr: float) -> Outcome: ...

    def measure(self, examples: Sequence[Example], objective: Objective) -> Outcome: ...

    def score_reference(
        self, examples: Sequence[Example], distribution: Distribution
    ) -> list[Logprobs]: ...

    def release_reference(self) -> None: ...


class Algorithm(Protocol):
    def step(self, step: int, lr: float, log: StepLog) -> None: ...

    def evaluate(self, step: int, log: StepLog) -> None: ...
