"""The driver's handles on the tools' processes. They can be killed, and are no sandbox."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any, Concatenate, ParamSpec, TypeVar

from rlexp.episodes.host import ToolHost
from rlexp.episodes.spec import EnvironmentSpec
from rlexp.errors import RunError, UsageError
from rlexp.usercode.processes import IMPORT_SECONDS, start_kept, stop_kept

P = ParamSpec("P")
T = TypeVar("T")


class ProcessLostError(Exception):
    """A tool process has died, or was killed as it did not answer."""

    def __init__(self, status: int | None) -> None:
        self.hung = status is None
        ended = f"ended its process (exit status {status})"
        super().__init__("did not return in time (environment.timeout)" if self.hung else ended)


class ForkServer:
    def __init__(self, spec: EnvironmentSpec) -> None:
        self._lock = threading.Lock()
        if not self._start(spec, preloads=True):
            self.close()
            self._start(spec, preloads=False)

    def fork(self) -> "ToolProcess":
        try:
            ours, theirs = Pipe()
            with theirs, self._lock:
                self._pipe.send(None)
                send_handle(self._pipe, theirs.fileno(), self._child.pid)
                process = ToolProcess(self, ours, self._pipe.recv())
        except (EOFError, OSError) as error:
            raise RunError(
                f"No process can be started for a tool ({str(error) or 'their server has ended'}). "
                "If memory or open files ran out, lower environment.workers."
            ) from None
        _await_import(ours)
        return process

    def kill(self, pid: int) -> int:
        try:
            with self._lock:
                self._pipe.send(pid)
                return self._pipe.recv()
        except (EOFError, OSError):
            raise RunError("The server of the tools' processes has ended.") from None

    def close(self) -> None:
        stop_kept(self._child)

    def _start(self, spec: EnvironmentSpec, *, preloads: bool) -> bool:
        """Returns whether it is safe to fork from, as it is unless the import opened something."""
        self._pipe, self._child = start_kept("rlexp.episodes.server")
        try:
            self._pipe.send((spec, preloads))
            return _await_import(self._pipe)
        except BaseException:
            self.close()
            raise


def _await_import(pipe: Connection) -> Any:
    try:
        if not pipe.poll(IMPORT_SECONDS):
            raise UsageError(f"The environment's code took over {IMPORT_SECONDS} s to import.")
        answer = pipe.recv()
    except (EOFError, OSError):
        raise UsageError("The environment's code ended its process on import.") from None
    if isinstance(answer, UsageError):
        raise answer
    return answer


@dataclass(frozen=True)
class ToolProcess:
    server: ForkServer
    pipe: Connection
    pid: int

    def ask(
        self,
        seconds: float,
        method: Callable[Concatenate[ToolHost, P], T],
        *args: P.args,
        **_: P.kwargs,
    ) -> T:
        """Calls a method of the process's `ToolHost`."""
        answer: Any
        try:
            self.pipe.send((method, args))
            if not self.pipe.poll(seconds):
                self.kill()
                raise ProcessLostError(None)
            answer = self.pipe.recv()
        except (EOFError, OSError):
            raise ProcessLostError(self.kill()) from None
        if isinstance(answer, UsageError):
            raise answer
        return answer

    def kill(self) -> int:
        """Ends it and what it has started, and returns its exit status."""
        with self.pipe:
            return self.server.kill(self.pid)
