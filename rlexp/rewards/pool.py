"""A pool of grading processes, which tries a failed call again and finds what it fails on.

An executor's threads each wait on one process. `ProcessPoolExecutor` would not do: it cannot kill a
single call, and one worker's death breaks all the others.
"""

import math
import os
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from queue import LifoQueue
from typing import TypeVar

from rlexp.rewards.calling import Scores, Submission
from rlexp.rewards.process import GradingProcess, RewardError, RewardTimeoutError
from rlexp.rewards.recipe import Part, Recipe

T = TypeVar("T")

_MOST_DEFAULT_WORKERS = 16
_PAUSES = (0, 0.5, 2)  # Seconds before each try, so that a server's hiccup can pass.
_SLOWDOWN = 10  # A call that is so many times slower than those before it has probably hung.


@dataclass(frozen=True)
class RewardCall:
    part: Part
    batch: Sequence[Submission]
    step: int
    groups: int  # The call may take dataset.reward_timeout for each group.


@dataclass(frozen=True)
class Outcome:
    scores: Scores  # with the fallback, if there is one, where the function failed
    failures: int = 0
    cause: str = ""  # of the first failure
    overcome: str = ""  # a failure that did not happen again


class GradingPool:
    def __init__(self, recipe: Recipe, first: GradingProcess, steps: int) -> None:
        self._recipe, self._steps, self._closed = recipe, steps, False
        # These are the seconds for each completion, in a part's latest calls.
        self._paces = {part: deque[float](maxlen=64) for part in recipe.parts}
        size = recipe.workers or min(len(os.sched_getaffinity(0)), _MOST_DEFAULT_WORKERS)
        built_in = recipe.without_user_code()
        # By default the user's code stays in one process, since it may hold a model or a state.
        others = [GradingProcess(recipe if recipe.workers else built_in) for _ in range(size - 1)]
        self._first, self._processes = first, [*others, first]
        self._idle = LifoQueue[GradingProcess]()  # A small batch starts no more than it needs.
        for process in self._processes:
            self._idle.put(process)
        self._side_by_side, self._in_turn = ThreadPoolExecutor(size), ThreadPoolExecutor(1)

    def submit(self, call: RewardCall) -> "Future[Outcome]":
        """Queues a call. The caller must finish one part's calls before it submits another's."""
        if call.part.code and not self._recipe.workers:
            return self._in_turn.submit(self._score, self._first, call)
        return self._side_by_side.submit(self._score_on_any, call)

    def close(self) -> None:
        self._closed = True
        for executor in (self._side_by_side, self._in_turn):
            executor.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.close()

    def _score_on_any(self, call: RewardCall) -> Outcome:
        process = self._idle.get()
        try:
            return self._score(process, call)
        finally:
            self._idle.put(process)

    def _score(self, process: GradingProcess, call: RewardCall) -> Outcome:
        # With a fallback, failures are expected, and pauses and restarts would add up to hours.
        patient, first_error = self._recipe.fallback is None, ""
        for number, pause in enumerate(_PAUSES, start=1):
            time.sleep(pause if patient else 0)
            if patient and number == len(_PAUSES):
                process.stop()  # What the function keeps, such as a connection, may be broken.
            try:
                scores = self._call(process, call, min(call.groups, self._usual_allowances(call)))
                return Outcome(scores, overcome=first_error)
            except RewardError as error:
                first_error = first_error or str(error)
                if isinstance(error, RewardTimeoutError) or self._closed:
                    break
        return self._score_apart(process, call, first_error)

    def _score_apart(self, process: GradingProcess, call: RewardCall, call_error: str) -> Outcome:
        """Finds the completions that the function fails on, by giving it one at a time."""
        causes: dict[int, str] = {}
        for index, each in enumerate(call.batch):
            try:
                self._call(process, replace(call, batch=[each]), 1)
            except RewardError as error:
                causes[index] = blame(call.part, f"{error}. It failed on", each)
                if self._recipe.fallback is None or self._closed:
                    return Outcome(Scores([]), 1, causes[index])
        # A function may compare completions, so the values that they got alone cannot be used.
        size, fallback = len(call.batch), self._recipe.fallback
        kept = [index for index in range(size) if index not in causes]
        rest = replace(call, batch=[call.batch[index] for index in kept])
        try:
            allowances = max(call.groups, min(len(kept), self._usual_allowances(rest)))
            scores = self._call(process, rest, allowances) if kept else Scores([])
        except RewardError as error:
            fault = f"{error}. It fails on no completion alone; the call began with"
            return Outcome(Scores([fallback] * size), size, blame(call.part, fault, rest.batch[0]))
        if not causes:
            return Outcome(scores, overcome=call_error)
        values = _placed(scores.values, kept, size, fallback)
        extras = {name: _placed(column, kept, size, "") for name, column in scores.extras.items()}
        return Outcome(Scores(values, scores.metrics, extras), len(causes), causes[min(causes)])

    def _call(self, process: GradingProcess, call: RewardCall, allowances: int) -> Scores:
        start = time.monotonic()
        scores = process.score(call.part, call.batch, call.step, self._steps, allowances)
        self._paces[call.part].append((time.monotonic() - start) / len(call.batch))
        return scores

    def _usual_allowances(self, call: RewardCall) -> int:
        """Returns how many timeouts a call may take, judged by the speed of recent calls.

        That lets a hang in a large call be noticed sooner. A false alarm costs only time.
        """
        if not (paces := self._paces[call.part].copy()):
            return len(call.batch)
        seconds = _SLOWDOWN * sum(paces) / len(paces) * len(call.batch)
        return max(math.ceil(seconds / self._recipe.timeout), 1)


def _placed(values: Sequence[T], places: Sequence[int], size: int, filler: T) -> list[T]:
    by_place = dict(zip(places, values, strict=False))
    return [by_place.get(place, filler) for place in range(size)]


def blame(part: Part, fault: str, sample: Submission) -> str:
    return (
        f"The reward {part.name} {fault} the completion {sample.text[:500]!r} for the prompt "
        f"{sample.item.prompt.question[:200]!r} ({sample.item.row.place})."
    )
