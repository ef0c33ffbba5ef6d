"""A pool of grading processes, which tries a failed call again and finds what it fails on.

An executor's threads each wait on one process. `ProcessPoolExecutor` would not do: it cannot kill a
single call, and one worker's death breaks all the others.
"""

import os
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from queue import LifoQueue

from rlexp.rewards.calling import Scores, Submission
from rlexp.rewards.process import GradingProcess, RewardError, RewardTimeoutError
from rlexp.rewards.recipe import Part, Recipe

_MOST_DEFAULT_WORKERS = 16
_PAUSES = (0, 0.5, 2)  # Seconds before each try, so that a server's hiccup can pass.


@dataclass(frozen=True)
class Call:
    part: Part
    batch: Sequence[Submission]
    step: int
    groups: int  # Each has dataset.reward_timeout.


@dataclass(frozen=True)
class Outcome:
    scores: Scores  # with the fallback, if there is one, where the function failed
    failures: int = 0
    cause: str = ""  # of the first failure
    overcome: str = ""  # a failure that did not happen again


class GradingPool:
    def __init__(self, recipe: Recipe, first: GradingProcess, steps: int) -> None:
        self._recipe, self._steps, self._closed = recipe, steps, False
        size = recipe.workers or min(len(os.sched_getaffinity(0)), _MOST_DEFAULT_WORKERS)
        built_in = recipe.without_user_code()
        # By default the user's code stays in one process, since it may hold a model or a state.
        others = [GradingProcess(recipe if recipe.workers else built_in) for _ in range(size - 1)]
        self._first, self._processes = first, [*others, first]
        self._idle = LifoQueue[GradingProcess]()  # A small batch starts no more than it needs.
        for process in self._processes:
            self._idle.put(process)
        self._side_by_side, self._in_turn = ThreadPoolExecutor(size), ThreadPoolExecutor(1)

    def submit(self, call: Call) -> "Future[Outcome]":
        """Calls of different parts must not overlap."""
        if call.part.module and not self._recipe.workers:
            return self._in_turn.submit(self._score, self._first, call)
        return self._side_by_side.submit(self._score_on_any, call)

    def close(self) -> None:
        self._closed = True
        for executor in (self._side_by_side, self._in_turn):
            executor.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.close()

    def _score_on_any(self, call: Call) -> Outcome:
        process = self._idle.get()
        try:
            return self._score(process, call)
        finally:
            self._idle.put(process)

    def _score(self, process: GradingProcess, call: Call) -> Outcome:
        # With a fallback, failures are expected, and pauses would add up to hours.
        pauses = _PAUSES if self._recipe.fallback is None else [0] * len(_PAUSES)
        first_error = ""
        for pause in pauses:
            time.sleep(pause)
            try:
                scores = process.score(call.part, call.batch, call.step, self._steps, call.groups)
                return Outcome(scores, overcome=first_error)
            except RewardError as error:
                first_error = first_error or str(error)
                if isinstance(error, RewardTimeoutError) or self._closed:
                    break
        return self._score_apart(process, call, first_error)

    def _score_apart(self, process: GradingProcess, call: Call, call_error: str) -> Outcome:
        """Finds the completions that the function fails on, by giving it one at a time."""
        values: list[float | None] = []
        causes: list[str] = []
        for each in call.batch:
            try:
                values += process.score(call.part, [each], call.step, self._steps).values
            except RewardError as error:
                values.append(self._recipe.fallback)
                causes.append(_blame(call.part, f"{error}. It failed on", each))
                if self._recipe.fallback is None or self._closed:
                    break
        if causes:
            return Outcome(Scores(values), len(causes), causes[0])
        # A function may compare completions, so those values cannot stand in for the call's.
        # It may only have been slow, and now gets the time limit once for each completion.
        with suppress(RewardError):
            scores = process.score(call.part, call.batch, call.step, self._steps, len(call.batch))
            return Outcome(scores, overcome=call_error)
        fault = f"{call_error}. It fails on no completion alone; the call began with"
        size, fallback = len(call.batch), self._recipe.fallback
        return Outcome(Scores([fallback] * size), size, _blame(call.part, fault, call.batch[0]))


def _blame(part: Part, fault: str, sample: Submission) -> str:
    return (
        f"The reward {part.name} {fault} the completion {sample.text[:500]!r} for the prompt "
        f"{sample.item.prompt.question[:200]!r} ({sample.item.row.place})."
    )
