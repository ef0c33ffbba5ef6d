"""Rewards that come from a model or a server, and not from a function in a grading process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from rlexp.rewards.calling import Submission


@dataclass(frozen=True)
class NoScore:
    """Says why a completion has no score. It gets the fallback, or its batch's lowest reward."""

    kind: str  # the name of the metric that counts such completions
    cause: str  # follows "The reward NAME", and is followed by "the completion ..."
    is_fault: bool = False  # If so, the run stops unless it has a dataset.reward_fallback.


class Scorer(Protocol):
    kinds: tuple[str, ...]  # of its NoScores

    def score(self, batch: Sequence[Submission]) -> list[float | NoScore]: ...
