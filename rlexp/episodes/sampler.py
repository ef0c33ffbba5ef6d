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
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from rlexp.episodes.trajectory import ModelCall, Trajectory
from rlexp.generation.session import Completion, Session, TurnRequest
from rlexp.process.background import LONGEST_WAIT, leave_if_closed
from rlexp.types import Key, Sampling, Tokens

T = TypeVar("T")
Awaited = TurnRequest | Future[Any]
KeyedEpisode = tuple[Key, Callable[["Sampler"], Coroutine[Any, Any, T]]]

_PASSES = 8  # that the generator makes before it looks for new turns
_QUICK = 0.05  # Seconds to wait for calls that have just begun, so that their turns start together.
_PAUSE = 0.001
_MOST_IDLE = 256  # contexts of one episode that the generator is asked to keep between turns


class Sampler:
    """One episode's way to the generator."""

    def __init__(self, scheduler: "_Scheduler[Any]", number: int, key: Key) -> None:
        self.key, self.trajectory = key, Trajectory()
        self._scheduler, self._number = scheduler, number
        self._contexts: dict[int, Tokens] = {}  # the tokens of each, the least recently used first
        self._busy: set[int] = set()

    @property
    def context(self) -> Tokens:
        """Every token so far: the last call's prompt, and its completion."""
        return self._contexts.get(self._number, ())

    async def sample(self, prompt: Tokens, max_tokens: int, *, is_last: bool = False) -> Completion:
        """Samples the next turn of the trajectory. `is_last` frees its cache at once."""
        calls, context = self.trajectory.calls, self.context
        assert prompt[: len(context)] == context, "A call must extend the episode's context."
        key = (*self.key, len(calls)) if calls else self.key
        completion = await self._turn(TurnRequest(self._number, prompt, key, max_tokens, is_last))
        calls.append(ModelCall(prompt[len(context) :], completion))
        self.trajectory.truncated = completion.truncated
        return completion

    async def sample_anywhere(self, prompt: Tokens, key: Key, sampling: Sampling) -> Completion:
        """Samples a turn in the context that the prompt extends, or else in a new one.

        Several may be under way at once. None is recorded in the trajectory.
        """
        idle = ((len(ids), n) for n, ids in self._contexts.items() if n not in self._busy)
        extended = [(size, n) for size, n in idle if prompt[:size] == self._contexts[n]]
        number = max(extended)[1] if extended else self._scheduler.new_context()
        half = prompt[: len(prompt) // 2]
        akin = next((n for n, ids in self._contexts.items() if ids[: len(half)] == half), None)
        turn = TurnRequest(number, prompt, key, sampling.max_new_tokens, is_last=False)
        return await self._turn(replace(turn, sampling=sampling, is_open_ended=True, beside=akin))

    def spawn(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Starts a coroutine beside this one. The episode must await it before it ends."""
        return self._scheduler.spawn(work)

    def give_way(self, is_busy: Callable[[], bool] = lambda: False) -> None:
        """Pauses the generator while `is_busy()`, in place of its short wait for each new call."""
        self._scheduler.is_held_back = is_busy

    def release(self, keep: int = 0) -> None:
        """Has the generator forget the idle contexts, but for those that were used last."""
        idle = [number for number in self._contexts if number not in self._busy]
        for number in idle[: max(len(idle) - keep, 0)]:
            del self._contexts[number]
            self._scheduler.ended.append(number)

    async def _turn(self, turn: TurnRequest) -> Completion:
        self._contexts[turn.context] = turn.prompt
        self._busy.add(turn.context)
        completion: Completion = await _suspend(turn)
        self._busy.remove(turn.context)
        whole = self._contexts.pop(turn.context) + tuple(completion.ids.tolist())
        self._contexts[turn.context] = whole
        self.release(keep=_MOST_IDLE)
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


@dataclass(eq=False)
class _Task:
    work: Coroutine[Awaited, Any, Any]
    result: Future[Any] = field(default_factory=Future)


class _Scheduler(Generic[T]):
    def __init__(self, episodes: Sequence[KeyedEpisode[T]], session: Session) -> None:
        self._episodes, self._session = episodes, session
        # An episode's first context has its number, and further ones those after all episodes'.
        self.new_context = itertools.count(len(episodes)).__next__
        self._unstarted, self._results = deque(range(len(episodes))), dict[int, T]()
        self._ready = deque[tuple[_Task, Any]]()  # each with what it has waited for
        self._turns: list[TurnRequest] = []  # These and the next are for the generator's next call.
        self.ended: list[int] = []
        self._sampling: dict[int, _Task] = {}  # by the context whose turn the generator owes
        self._passes: int | None = None  # Single turns all arrive at once, so nothing interrupts.
        self._futures: dict[_Task, Future[Any]] = {}
        self._new_futures: set[Future[Any]] = set()
        self.is_held_back: Callable[[], bool] | None = None

    def run(self, at_once: int | None) -> list[T]:
        for _ in range(at_once or len(self._episodes)):
            self._start_next()
        self._resume_ready()
        while self._sampling or self._futures:
            self._collect_futures()
            if self._sampling and self.is_held_back and self.is_held_back():
                wait(self._futures.values(), 10 * _PAUSE, FIRST_COMPLETED)
            elif self._sampling:
                self._collect_turns()
        return [self._results[number] for number in sorted(self._results)]

    def spawn(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        self._ready.append((task := _Task(work), None))
        return task.result

    def _start_next(self) -> None:
        if self._unstarted:
            self.spawn(self._play(self._unstarted.popleft()))

    async def _play(self, number: int) -> None:
        key, episode = self._episodes[number]
        self._results[number] = await episode(sampler := Sampler(self, number, key))
        sampler.release()
        self._start_next()

    def _collect_futures(self) -> None:
        if not self._sampling:
            leave_if_closed()
            wait(self._futures.values(), LONGEST_WAIT, FIRST_COMPLETED)
        has_work = len(self._sampling) > len(self._turns)  # the generator, under way
        if not (has_work or self.is_held_back):
            wait(self._new_futures, _QUICK)
        self._new_futures = set()
        for task in [task for task, future in self._futures.items() if future.done()]:
            self._ready.append((task, self._futures.pop(task).result()))
        self._resume_ready()

    def _collect_turns(self) -> None:
        # Calls that ask the same become neighbours, and so share their prompt's prefill.
        turns = sorted(self._turns, key=lambda t: (t.key if t.is_open_ended else (), t.context))
        ended = self.ended
        self._turns, self.ended = [], []
        finished = self._session.advance(turns, ended, self._passes)
        if not finished:  # Its turns may all be waiting for slots, so it must not spin.
            wait(self._futures.values(), _PAUSE, FIRST_COMPLETED)
        self._ready += ((self._sampling.pop(each), finished[each]) for each in sorted(finished))
        self._resume_ready()

    def _resume_ready(self) -> None:
        while self._ready:
            task, outcome = self._ready.popleft()
            try:
                awaited = task.work.send(outcome)
            except StopIteration as end:
                task.result.set_result(end.value)
                continue
            if isinstance(awaited, TurnRequest):
                self._turns.append(awaited)
                self._sampling[awaited.context] = task
            else:
                self._futures[task] = awaited
                self._new_futures.add(awaited)
            if not (isinstance(awaited, TurnRequest) and awaited.is_last):
                self._passes = _PASSES
