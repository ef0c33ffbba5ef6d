"""Grades completions: splits them into calls, sums a recipe's parts, and counts what fell back."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from statistics import fmean

from rlexp import console
from rlexp.errors import UsageError
from rlexp.rewards.calling import Scores, Submission
from rlexp.rewards.pool import GradingPool, Outcome, RewardCall, blame
from rlexp.rewards.process import GradingProcess
from rlexp.rewards.recipe import ModelName, Part, Recipe
from rlexp.rewards.scorer import NoScore, Scorer
from rlexp.types import Metrics

_BUILT_IN_CALL = 256  # completions per call; fewer are not worth starting another process for
_FALLBACK_WINDOW = 3  # One batch in which most rewards fall back may be bad luck.
_COUNTS = ("unscored", "reward_fallbacks")  # The other metrics of a grading are means.

Parts = dict[str, float | None]  # each part's value before its weight, by name


@dataclass(frozen=True)
class Grades:
    rewards: list[float | None]  # None where no part applies
    metrics: Metrics
    extras: list[dict[str, str]]  # per completion, from the functions' log_extra
    parts: list[Parts]  # per completion

    @classmethod
    def blank(cls, count: int) -> "Grades":
        return cls([None] * count, {}, [{} for _ in range(count)], [{} for _ in range(count)])


class Grader:
    def __init__(
        self,
        recipe: Recipe,
        process: GradingProcess,
        steps: int,
        scorers: Mapping[Part, Scorer] | None = None,
    ) -> None:
        self._recipe, self._pool = recipe, GradingPool(recipe.functions_only(), process, steps)
        self._scorers = scorers or {}
        self._fallback_shares = {p: deque[float](maxlen=_FALLBACK_WINDOW) for p in recipe.parts}
        self._warnings = console.Warnings()

    def grade(
        self,
        batch: Sequence[Submission],
        step: int,
        per_call: int | None = None,
        group: int = 1,
        *,
        trains: bool = True,
    ) -> Grades:
        """Grades a batch. `step` counts the finished steps, as TRL's `global_step` does.

        A call has at most `per_call` completions, and never splits a run of `group` of them.
        """
        grades, fallbacks, unknown = Grades.blank(len(batch)), 0, set[int]()
        places = [place for place, each in enumerate(batch) if self._applies(each)]
        asked = [batch[place] for place in places]
        for part in self._recipe.parts if asked else ():
            if part.is_function:
                outcomes = self._call_function(part, asked, step, per_call or len(asked), group)
            else:
                outcomes = [self._ask_scorer(part, asked)]
                values = zip(places, outcomes[0].scores.values, strict=True)
                unknown |= {place for place, value in values if value is None}
            fallbacks += self._count_fallbacks(part, outcomes, len(asked), step)
            _add(grades, part, outcomes, places)
        unknown |= _add_environment(grades, batch)
        for index in unknown - {*places}:  # A failed agent has passed no part.
            names = [part.name for part in self._recipe.parts] or ["agent"]
            grades.parts[index] = grades.parts[index] or dict.fromkeys(names)
        worst = _worst(
            [r for index, r in enumerate(grades.rewards) if index not in unknown], trains
        )
        for index in unknown:
            grades.rewards[index] = worst
        if rewards := [reward for reward in grades.rewards if reward is not None]:
            grades.metrics["reward"] = fmean(rewards)
        grades.metrics["unscored"] = sum(
            r is None or i in unknown for i, r in enumerate(grades.rewards)
        )
        if self._recipe.fallback is not None:
            grades.metrics["reward_fallbacks"] = fallbacks
        return grades

    def close(self) -> None:
        self._pool.close()

    def _applies(self, submission: Submission) -> bool:
        """Says whether the recipe grades a completion, which an agent may have rewarded itself.

        An agent's row is checked only now, since it may never have needed an answer.
        """
        recipe, state, item = self._recipe, submission.final_state, submission.item
        if not (state and state.is_agents):
            return True
        if not state.wants_grading:
            if state.reward is not None and {part.name for part in recipe.parts} - {"number"}:
                self._warnings.once(
                    f"The agent {state.name} returns a number, which is its episode's whole "
                    "reward. dataset.reward grades only one that returns text or None."
                )
            return False
        if recipe.parts and not (recipe.is_auto and item.answer is None):
            recipe.check_answer(item)
            return True
        if recipe.is_needed:
            lacks = "the row has no answer" if recipe.parts else "dataset.reward is null"
            raise item.row.error(
                f"the agent {state.name} returned no number, and {lacks}. Return the reward, or "
                "choose a dataset.reward that grades the text."
            )
        return False

    def _call_function(
        self, part: Part, batch: Sequence[Submission], step: int, most: int, group: int
    ) -> list[Outcome]:
        size = self._call_size(part, most, group)
        pieces = [batch[start : start + size] for start in range(0, len(batch), size)]
        calls = [RewardCall(part, each, step, math.ceil(len(each) / group)) for each in pieces]
        futures = [self._pool.submit(call) for call in calls]
        return [self._await(*pair) for pair in zip(calls, futures, strict=True)]

    def _ask_scorer(self, part: Part, batch: Sequence[Submission]) -> Outcome:
        scorer, fallback = self._scorers[part], self._recipe.fallback
        results = scorer.score(batch)
        missing = [
            (r, each) for r, each in zip(results, batch, strict=True) if isinstance(r, NoScore)
        ]
        cause = ""
        if missing:
            gravest, sample = max(missing, key=lambda pair: pair[0].is_fault)
            cause = blame(part, gravest.cause, sample)
            if gravest.is_fault and fallback is None:
                raise UsageError(f"{cause} Fix it, or set dataset.reward_fallback to go on.")
        kinds = [result.kind for result, _ in missing]
        shares = {kind: kinds.count(kind) / len(batch) for kind in scorer.kinds}
        values = [fallback if isinstance(result, NoScore) else result for result in results]
        return Outcome(Scores(values, shares), len(missing), cause)

    def _call_size(self, part: Part, most: int, group: int) -> int:
        """Returns the completions per call. The worker count changes neither it nor the rewards."""
        if self._recipe.workers:
            return group
        return most if part.code else min(most, math.ceil(_BUILT_IN_CALL / group) * group)

    def _await(self, call: RewardCall, future: "Future[Outcome]") -> Outcome:
        part, timeout = call.part, self._recipe.timeout
        if part.code and call.groups > 1 and wait([future], timeout).not_done:
            self._warnings.once(
                f"The reward {part.name} has taken {timeout:g} seconds so far on one call of "
                f"{len(call.batch):,} completions, and may take up to "
                f"{call.groups * timeout:,g}. Unless it needs them all at once, "
                "dataset.reward_workers=N grades their groups side by side.",
                (part, "slow"),
            )
        outcome = future.result()
        if outcome.failures and self._recipe.fallback is None:
            raise UsageError(f"{outcome.cause} Fix it, or set dataset.reward_fallback to go on.")
        if outcome.overcome:
            text = f"The reward {part.name} {outcome.overcome}. It passed when it was called again."
            self._warnings.once(text, (part, "overcome"))
        return outcome

    def _count_fallbacks(
        self, part: Part, outcomes: Sequence[Outcome], completions: int, step: int
    ) -> int:
        failures, shares = sum(each.failures for each in outcomes), self._fallback_shares[part]
        if not shares:  # A resumed run must not stop where an unbroken one would go on.
            shares += [0] * min(step, _FALLBACK_WINDOW)
        shares.append(failures / completions)
        if not failures:
            return 0
        cause = next(each.cause for each in outcomes if each.failures)
        has_fallback = self._recipe.fallback is not None
        if (share := fmean(shares)) > 0.5:
            advice = ", or have it return a value where it expects to fail" if part.code else ""
            raise UsageError(
                f"{cause} Of the latest completions, {share:.0%} would get "
                f"{'dataset.reward_fallback' if has_fallback else 'no score'}, which is too many "
                f"to learn from. Fix the reward{advice}."
            )
        fate = "the fallback" if has_fallback else "the lowest reward"
        self._warnings.once(f"{cause} Such failures get {fate}, and are counted.", (part, "failed"))
        return failures


def _worst(rewards: Sequence[float | None], trains: bool) -> float | None:
    """Returns the reward for a completion that could not be scored, given its batch's others.

    Left out of its group, it would beat every bad completion, and the policy would learn to be
    unscorable. So it gets their lowest, at most 0, and less if that is what all of them got.
    A score that is only reported never gets less, or one right answer would lift all failures.
    """
    if not (scored := [reward for reward in rewards if reward is not None]):
        return None
    lowest = min(*scored, 0.0)
    return lowest - 1 if trains and lowest == max(scored) else lowest


def merged_metrics(gradings: Sequence[tuple[int, Metrics]]) -> Metrics:
    """Merges (size, metrics) pairs: counts are summed, and means are weighted by size."""
    merged = {}
    for name in dict.fromkeys(name for _, found in gradings for name in found):
        sizes, values = zip(*((n, m[name]) for n, m in gradings if name in m), strict=True)
        merged[name] = sum(values) if name in _COUNTS else fmean(values, sizes)
    return merged


def _add(grades: Grades, part: Part, outcomes: Sequence[Outcome], places: Sequence[int]) -> None:
    """Adds one part's values to the rewards at those places, and its figures to the metrics."""
    values: list[float | None] = []
    logged = defaultdict[str, list[tuple[float, int]]](list)
    for scores in (outcome.scores for outcome in outcomes):
        for name, value in scores.metrics.items():
            logged[name].append((value, len(scores.values)))
        for name, column in scores.extras.items():
            for index, text in enumerate(column[: len(scores.values)], len(values)):
                grades.extras[places[index]][name] = text
        values += scores.values
    for place, found in zip(places, values, strict=True):
        grades.parts[place][part.name] = found
    applied = {i: value for i, value in zip(places, values, strict=True) if value is not None}
    for index, value in applied.items():
        grades.rewards[index] = (grades.rewards[index] or 0) + part.weight * value
    if applied:
        grades.metrics[f"reward/{part.name}"] = fmean(applied.values())
    for name, pairs in logged.items():
        grades.metrics[f"reward/{part.name}/{name}"] = fmean(*zip(*pairs, strict=True))


def _add_environment(grades: Grades, batch: Sequence[Submission]) -> set[int]:
    """Adds what the environments' get_reward gave. Returns the episodes whose own was lost."""
    states = [each.final_state for each in batch if each.final_state]
    if any(state.reward is not None for state in states):
        outcome = Outcome(Scores([state.reward for state in states]))
        _add(grades, Part(states[0].name, 1), [outcome], range(len(batch)))
    return {index for index, state in enumerate(states) if state.is_lost}


@contextmanager
def start_grader(
    recipe: Recipe, steps: int, models: Mapping[ModelName, Scorer] | None = None
) -> Iterator[Grader]:
    """Starts a recipe's grading process and judge. `models` are its reward models, if any."""
    process = GradingProcess(functions := recipe.functions_only())
    with ExitStack() as stack:
        scorers = {part: (models or {})[part.model] for part in recipe.parts if part.model}
        if recipe.judge:
            from rlexp.rewards.judge import open_judge  # Its client takes a second to import.

            judge = open_judge(recipe.judge, recipe.timeout, goes_on=recipe.fallback is not None)
            scorers[next(part for part in recipe.parts if part.judge)] = stack.enter_context(judge)
        grader = stack.enter_context(closing(Grader(recipe, process, steps, scorers)))
        if functions.parts:
            process.start()
        yield grader
