"""The one kind of process in which the user's rewards and tools run. It can be killed.

A process holds one object, its host, and the driver calls the host's methods with a time limit.
The process runs under a keeper, which adopts whatever the user's code starts, even in a session of
its own, and kills it all once the process or the driver has ended. None of this is a sandbox.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, Concatenate, Generic, NoReturn, ParamSpec, TypeVar

import psutil

from rlexp.errors import UsageError
from rlexp.process.signals import note_stop_signals, stops_blocked, when_parent_ends
from rlexp.process.streams import surviving_console
from rlexp.usercode.code import describe_error

H = TypeVar("H")
P = ParamSpec("P")
T = TypeVar("T")

IMPORT_SECONDS = 300  # The user's file may load a model of its own.
_LONGEST_WAIT = 2_000_000  # The system call overflows soon after so many seconds.
_REPEATABLE = {"PYTHONHASHSEED": "0"}  # A set's order may end up in a prompt.
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36  # from prctl.h


class ProcessLostError(Exception):
    """A process has died, or was killed since it did not answer in time."""

    def __init__(self, fault: str, *, hung: bool = False) -> None:
        super().__init__(fault)
        self.hung = hung


class UserProcess(Generic[H]):
    """The driver's handle. Whatever the host raises comes back as a UsageError."""

    def __init__(self, pipe: Connection, pid: int, end: Callable[[], int]) -> None:
        self.pid = pid  # its keeper's, unless a fork server made it
        self._pipe, self._end, self._lock = pipe, end, threading.Lock()
        self._status: int | None = None
        self.was_signalled = False  # whether a stop had reached it by its latest answer

    @staticmethod
    def start(title: str, *, idles_after_stop: bool = False) -> "UserProcess[Any]":
        """Starts a Python of its own, with no host yet. `title` is what `ps` shows.

        One that `idles_after_stop` answers None once it `was_signalled`, and calls nothing.
        """
        ours, theirs = Pipe()
        # Not multiprocessing, which would run the caller's main module again.
        command = f"from {__name__} import main; main({theirs.fileno()}, {idles_after_stop})"
        path = os.pathsep.join(map(str, sys.path))
        with theirs, stops_blocked():
            keeper = subprocess.Popen(
                [sys.executable, "-P", "-c", f"{command}  # {title}"],
                bufsize=0,
                stdin=subprocess.PIPE,  # It ends when this pipe is written to, or closed.
                env=_REPEATABLE | os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # The terminal's signals are for the driver.
            )
        return UserProcess(ours, keeper.pid, partial(_end_kept, keeper))

    def load(self, build: Callable[[], H], key: str) -> None:
        """Builds the host, which imports the code of the setting `key`. A failure ends it."""
        try:
            self._exchange(IMPORT_SECONDS, build, ())
        except ProcessLostError as error:
            raise UsageError(f"{key}: the code {error} as it was imported.") from None
        except BaseException:
            self.kill()
            raise

    def ask(
        self,
        seconds: float,
        method: Callable[Concatenate[H, P], T],
        *args: P.args,
        **_: P.kwargs,
    ) -> T:
        """Calls a method of the host. A last argument that is a pipe's end is handed over."""
        return self._exchange(seconds, method, args)

    def kill(self) -> int:
        """Ends it and all that it has started, and returns its exit status. Any thread may."""
        with self._lock:
            if self._status is None:
                self._status = self._end()
            return self._status

    def _exchange(self, seconds: float, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        has_pipe = bool(args) and isinstance(args[-1], Connection)
        try:
            self._pipe.send((function, args[:-1] if has_pipe else args, has_pipe))
            if has_pipe:
                send_handle(self._pipe, args[-1].fileno(), 0)
            if not self._pipe.poll(min(seconds, _LONGEST_WAIT)):
                self.kill()
                raise ProcessLostError(f"did not return within {seconds:g} seconds", hung=True)
            reply, self.was_signalled = self._pipe.recv()
        except (EOFError, OSError):
            raise ProcessLostError(f"ended its process (exit status {self.kill()})") from None
        if isinstance(reply, UsageError):
            raise reply
        return reply


def main(descriptor: int, idles_after_stop: bool) -> None:
    """Runs in the new process, which forks into the keeper and the one that answers."""
    adopt_orphans()
    if kept := os.fork():
        os.close(descriptor)
        _keep(kept)
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with surviving_console():
        answer(Connection(descriptor), idles_after_stop=idles_after_stop)


def answer(pipe: Connection, host: object = None, *, idles_after_stop: bool = False) -> None:
    """Answers the driver until it leaves. Without a host, the first request builds one."""
    os.set_inheritable(pipe.fileno(), False)
    os.register_at_fork(after_in_child=pipe.close)  # Or this process's death would not show.
    signalled = note_stop_signals()
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments, has_pipe = pipe.recv()
            arguments += (Connection(recv_handle(pipe)),) if has_pipe else ()
            reply = None
            try:
                if host is None:
                    host = function()
                elif not (idles_after_stop and signalled.is_set()):
                    reply = function(host, *arguments)
            except UsageError as error:
                reply = UsageError(str(error))
            except Exception as error:  # noqa: BLE001 - It is the user's code, and is reported.
                reply = UsageError(describe_error(error))
            pipe.send((reply, signalled.is_set()))


def adopt_orphans() -> None:
    """Keeps whatever this process starts among its descendants, even a daemon."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)


def kill_descendants(pid: int | None = None) -> None:
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


def _keep(kept: int) -> NoReturn:
    when_parent_ends(kill_descendants)
    while (ended := os.wait())[0] != kept:
        pass
    with suppress(ChildProcessError):
        while True:
            kill_descendants()
            os.wait()
    code = os.waitstatus_to_exitcode(ended[1])
    os._exit(code if code >= 0 else 128 - code)  # A shell reports a signal in the same way.


def _end_kept(keeper: subprocess.Popen[bytes]) -> int:
    with suppress(subprocess.TimeoutExpired):
        keeper.communicate(b"\n", timeout=5)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(keeper.pid, signal.SIGKILL)  # This is in case the keeper itself was killed.
    return keeper.wait()
