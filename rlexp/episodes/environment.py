"""An environment as the driver sees it: each request is a future, and holds up no other episode."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, LifoQueue
from typing import Concatenate, ParamSpec, TypeVar

from rlexp import console
from rlexp.chat.tool_calls import ToolCall
from rlexp.datasets.rows import Row
from rlexp.episodes.host import ToolHost, ToolResult
from rlexp.episodes.spec import EnvironmentSpec
from rlexp.errors import UsageError
from rlexp.rewards.final_state import FinalState
from rlexp.types import Key
from rlexp.usercode.forks import ForkServer
from rlexp.usercode.processes import IMPORT_SECONDS, ProcessLostError, UserProcess

P = ParamSpec("P")
T = TypeVar("T")
ToolProcess = UserProcess[ToolHost]

_GRACE = 2  # seconds for an overdue call to be interrupted, before its process is killed


class Environment:
    """Owns the tools' processes. A thread waits on each that is busy."""

    def __init__(self, spec: EnvironmentSpec, *, copies: bool = False) -> None:
        """`copies` says whether reward functions are to get the environments."""
        self.spec, self.copies = spec, copies
        self._server = ForkServer(partial(ToolHost, spec), "environment")
        self.threads, self._idle = ThreadPoolExecutor(spec.workers), LifoQueue[ToolProcess]()
        self.warnings = console.Warnings()

    def inspect(self, method: Callable[[ToolHost], T]) -> T:
        """Asks about the user's code, in a process that serves no episode."""
        try:
            answer = (process := self._server.fork()).ask(IMPORT_SECONDS, method)
        except ProcessLostError as error:
            raise UsageError(f"The environment {error} as it was built.") from None
        self._retire(process)
        return answer

    def set_aside(self) -> Callable[[], object]:
        """Keeps the played episodes' processes from later ones, as a reward may still look there.

        Returns a function that ends them, with whatever their environments left running.
        """
        count = self._idle.qsize() if self.spec.factory else 0
        used = [self._idle.get_nowait() for _ in range(count)]
        return lambda: list(self.threads.map(self._retire, used))

    def take(self) -> ToolProcess:
        try:
            return self._idle.get_nowait()
        except Empty:
            return self._server.fork()

    def give_back(self, process: ToolProcess) -> None:
        self._idle.put(process)

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self._server.close()

    def _retire(self, process: ToolProcess) -> None:
        with suppress(ProcessLostError):
            try:
                process.ask(self.spec.timeout + _GRACE, ToolHost.clear)
            except UsageError as error:  # Its episodes are graded, so nothing is lost.
                self.warnings.once(str(error), "close")
            process.kill()


class Instance:
    """One episode's use of an environment.

    With a class, it has a process from `reset` to `finish`. Without, it has one only during a call.
    """

    def __init__(self, environment: Environment, row: Row) -> None:
        self._environment, self._spec, self._row = environment, environment.spec, row
        self._process: ToolProcess | None = None
        self.is_lost = False

    def reset(self, key: Key) -> "Future[str | None]":
        def reset() -> str | None:
            text, self._if_lost = self._strictly(ToolHost.reset, self._row.columns, key, copies)
            return text

        copies = self._environment.copies
        return self._environment.threads.submit(reset)

    def call(self, calls: Sequence[ToolCall], key: Key) -> "Future[list[ToolResult]]":
        """Makes the calls one after another, since each may change what the next one finds."""
        return self._environment.threads.submit(
            lambda: [self._call(call, (*key, index)) for index, call in enumerate(calls)]
        )

    def step(self, text: str, key: Key) -> "Future[str | None]":
        return self._environment.threads.submit(lambda: self._strictly(ToolHost.step, text, key))

    def finish(self, key: Key) -> "Future[FinalState]":
        def finish() -> FinalState:
            state = self._if_lost
            if not self.is_lost:
                state = self._strictly(ToolHost.finish, key, self._environment.copies)
                self._release()
            if (code := self._spec.factory) and code.module.endswith(".py"):
                return replace(state, file=code.module, sources=code.sources)
            return state

        return self._environment.threads.submit(finish)

    def _call(self, call: ToolCall, key: Key) -> ToolResult:
        if call.fault or self.is_lost:
            return ToolResult.error(call.fault or "The environment has ended.")
        try:
            result = self._ask(ToolHost.call, call.name, call.arguments, key)
        except ProcessLostError as error:
            self._process, self.is_lost = None, self._spec.factory is not None
            if self.is_lost:
                self._environment.warnings.once(
                    f"The tool {call.name} {error}, and the environment's state went with the "
                    f"process ({self._row.place}). Such an episode gets the lowest reward, and is "
                    "counted as unscored.",
                    "lost",
                )
            crash = ToolResult.error(f"The tool {error}.")
            return ToolResult.of_timeout(self._spec.timeout) if error.hung else crash
        if not self._spec.factory:
            self._release(kill=result.timed_out)  # What it started may still be running.
        return result

    def _strictly(
        self, method: Callable[Concatenate[ToolHost, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        try:
            return self._ask(method, *args, **kwargs)
        except ProcessLostError as error:
            fault = f"The environment {error} in {method.__name__.replace('finish', 'get_reward')}."
        except UsageError as error:
            fault = str(error)
        raise UsageError(f"{fault} That was in an episode of {self._row.place}.")

    def _ask(
        self, method: Callable[Concatenate[ToolHost, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        self._process = self._process or self._environment.take()
        calls = 2 if method is ToolHost.reset else 1  # It builds the environment, too.
        try:
            return self._process.ask(calls * self._spec.timeout + _GRACE, method, *args, **kwargs)
        except ProcessLostError as error:
            late = ProcessLostError("did not return in time (environment.timeout)", hung=True)
            raise (late if error.hung else error) from None

    def _release(self, *, kill: bool = False) -> None:
        process, self._process = self._process, None
        assert process is not None
        if kill:
            process.kill()
        else:
            self._environment.give_back(process)
