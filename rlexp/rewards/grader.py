"""Grades completions: sums a recipe's parts, and deals with a part that fails."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

from rlexp import console
from rlexp.errors import UsageError
from rlexp.rewards.calling import Scores, Submission
from rlexp.rewards.process import GradingProcess, RewardError
from rlexp.rewards.recipe import Part, Recipe
from rlexp.types import Metrics


@dataclass(frozen=True)
class Grades:
    rewards: list[float | None]  # None where no part applies
    metrics: Metrics
    extras: list[dict[str, str]]  # per completion, from the functions' log_extra


class Grader:
    def __init__(self, recipe: Recipe, process: GradingProcess, steps: int) -> None:
        self._recipe, self._process, self._steps = recipe, process, steps
        self._warned: set[Part] = set()

    def grade(self, batch: Sequence[Submission], step: int, per_call: int | None = None) -> Grades:
        """`step` counts the steps finished so far, as TRL's `global_step` does."""
        grades = Grades([None] * len(batch), {}, [{} for _ in batch])
        figures: dict[str, list[float]] = defaultdict(list)
        fallbacks, size = 0, per_call or len(batch)
        for part, start in itertools.product(self._recipe.parts, range(0, len(batch), size)):
            scores, failed = self._score(part, batch[start : start + size], step)
            fallbacks += failed
            for index, value in enumerate(scores.values, start):
                if value is not None:
                    grades.rewards[index] = (grades.rewards[index] or 0) + part.weight * value
                    figures[f"reward/{part.name}"].append(value)
            for name, value in scores.metrics.items():
                figures[f"reward/{part.name}/{name}"].append(value)
            for name, column in scores.extras.items():
                for extras, text in zip(grades.extras[start:], column, strict=False):
                    extras[name] = text
        figures["reward"] = [reward for reward in grades.rewards if reward is not None]
        grades.metrics.update({name: fmean(values) for name, values in figures.items() if values})
        grades.metrics["unscored"] = grades.rewards.count(None)
        if self._recipe.fallback is not None:
            grades.metrics["reward_fallbacks"] = fallbacks
        return grades

    def _score(self, part: Part, batch: Sequence[Submission], step: int) -> tuple[Scores, int]:
        """Also returns how many completions got the fallback."""
        try:
            return self._process.score(part, batch, step, self._steps), 0
        except RewardError as error:
            batch_error = error
        # One at a time, to find which completions it fails on.
        values, failed = [], 0
        for each in batch:
            try:
                values += self._process.score(part, [each], step, self._steps).values
            except RewardError as error:
                values.append(self._fallback(part, error, each, "It failed on"))
                failed += 1
        if failed:
            return Scores(values), failed
        # These values are not used: a function may compare completions, so they could differ.
        where = "It fails on no completion alone; the batch began with"
        return Scores([self._fallback(part, batch_error, batch[0], where)] * len(batch)), len(batch)

    def _fallback(self, part: Part, error: RewardError, sample: Submission, where: str) -> float:
        message = (
            f"The reward {part.name} {error}. {where} the completion {sample.text[:500]!r} for the "
            f"prompt {sample.item.prompt.question[:200]!r} ({sample.item.row.place})."
        )
        if self._recipe.fallback is None:
            raise UsageError(f"{message} Fix it, or set dataset.reward_fallback to go on.")
        if part not in self._warned:
            self._warned.add(part)
            console.warn(f"{message} Such failures get the fallback, and are counted.")
        return self._recipe.fallback


@contextmanager
def start_grader(recipe: Recipe, steps: int) -> Iterator[Grader]:
    process = GradingProcess(recipe)
    try:
        try:
            process.start()
        except RewardError as error:
            raise UsageError(f"dataset.reward cannot be loaded: {error}") from None
        yield Grader(recipe, process, steps)
    finally:
        process.stop()
