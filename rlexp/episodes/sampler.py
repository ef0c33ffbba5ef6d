"""Episodes as coroutines over one call, `await sampler.sample(prompt, max_tokens)`.

    async def two_turns(sampler: Sampler) -> Trajectory:
        await sampler.sample(prompt, 64)
        observation = await result_of(pool.submit(tool))
        await sampler.sample(sampler.context + observation, 64, is_last=True)
        return sampler.trajectory

`run_episodes` runs many side by side, and each goes on as soon as its own turn or tool is done. It
is no asyncio loop: turns must reach the generator in an order that repeats, and the caller may be
a notebook whose own loop is running.
"""

import itertools
import types
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Generic, TypeVar

from rlexp.episodes.trajectory import ModelCall, Trajectory
from rlexp.generation.session import Completion, Session, TurnRequest
from rlexp.process.background import LONGEST_WAIT, leave_if_closed
from rlexp.types import Key, Tokens

T = TypeVar("T")
Awaited = TurnRequest | Future[Any]
KeyedEpisode = tuple[Key, Callable[["Sampler"], Coroutine[Any, Any, T]]]

_PASSES = 8  # that the generator makes before it looks for new turns
_QUICK = 0.05  # Seconds to wait for calls that have just begun, so that their turns start together.
_PAUSE = 0.001


class Sampler:
    """One episode's way to the generator. It records each call in the episode's trajectory."""

    def __init__(self, number: int, key: Key) -> None:
        self.key, self.trajectory = key, Trajectory()
        self._number = number
        self._last_prompt: Tokens = ()

    @property
    def context(self) -> Tokens:
        """Every token so far: the last call's prompt, and its completion."""
        calls = self.trajectory.calls
        return self._last_prompt + tuple(calls[-1].completion.ids.tolist()) if calls else ()

    async def sample(self, prompt: Tokens, max_tokens: int, *, is_last: bool = False) -> Completion:
        """Samples one turn. `is_last` lets the generator free the episode's cache at once."""
        calls, context = self.trajectory.calls, self.context
        assert prompt[: len(context)] == context, "A call must extend the episode's context."
        key = (*self.key, len(calls)) if calls else self.key
        completion = await _suspend(TurnRequest(self._number, prompt, key, max_tokens, is_last))
        calls.append(ModelCall(prompt[len(context) :], completion))
        self._last_prompt, self.trajectory.truncated = prompt, completion.truncated
        return completion


async def result_of(future: Future[T]) -> T:
    """Waits for work on another thread, such as a tool's call, while other episodes go on."""
    return await _suspend(future)


async def single_turn(prompt: Tokens, max_tokens: int, sampler: Sampler) -> Trajectory:
    await sampler.sample(prompt, max_tokens, is_last=True)
    return sampler.trajectory


def run_episodes(
    episodes: Sequence[KeyedEpisode[T]], session: Session, at_once: int | None = None
) -> list[T]:
    """Runs the episodes, at most `at_once` at a time, and returns what each one returned."""
    return _Scheduler(episodes, session).run(at_once)


@types.coroutine
def _suspend(awaited: Awaited) -> Generator[Awaited, Any, Any]:
    return (yield awaited)


class _Scheduler(Generic[T]):
    def __init__(self, episodes: Sequence[KeyedEpisode[T]], session: Session) -> None:
        self._session, self._unstarted = session, enumerate(episodes)
        self._running: dict[int, Coroutine[Awaited, Any, T]] = {}
        self._results: dict[int, T] = {}
        self._turns: list[TurnRequest] = []  # These and the next are for the generator's next call.
        self._ended: list[int] = []
        self._sampling = 0  # how many turns the generator owes
        self._passes: int | None = None  # Single turns all arrive at once, so nothing interrupts.
        self._futures: dict[Future[Any], int] = {}
        self._new_futures: list[Future[Any]] = []

    def run(self, at_once: int | None) -> list[T]:
        self._start(at_once)
        while self._running:
            self._collect_futures()
            if self._sampling:
                self._collect_turns()
        return [self._results[number] for number in sorted(self._results)]

    def _start(self, count: int | None) -> None:
        for number, (key, episode) in list(itertools.islice(self._unstarted, count)):
            self._running[number] = episode(Sampler(number, key))
            self._resume(number, None)

    def _collect_futures(self) -> None:
        if not self._sampling:
            leave_if_closed()
            wait(self._futures, LONGEST_WAIT, FIRST_COMPLETED)
        if len(self._turns) == self._sampling:  # The generator has nothing under way.
            wait(self._new_futures, timeout=_QUICK)
        self._new_futures = []
        for future in [future for future in self._futures if future.done()]:
            self._resume(self._futures.pop(future), future.result())

    def _collect_turns(self) -> None:
        turns, ended = sorted(self._turns, key=lambda turn: turn.episode), self._ended
        self._turns, self._ended = [], []
        finished = self._session.advance(turns, ended, self._passes)
        self._sampling -= len(finished)
        if not finished:  # Its turns may all be waiting for slots, so it must not spin.
            wait(self._futures, _PAUSE, FIRST_COMPLETED)
        for number in sorted(finished):
            self._resume(number, finished[number])

    def _resume(self, number: int, outcome: Any) -> None:
        try:
            awaited = self._running[number].send(outcome)
        except StopIteration as end:
            del self._running[number]
            self._results[number] = end.value
            self._ended.append(number)
            self._start(1)
            return
        if isinstance(awaited, TurnRequest):
            self._turns.append(awaited)
            self._sampling += 1
        else:
            self._futures[awaited] = number
            self._new_futures.append(awaited)
        if not (isinstance(awaited, TurnRequest) and awaited.is_last):
            self._passes = _PASSES
