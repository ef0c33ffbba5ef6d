"""A fork server: it imports the user's code once, and forks as many processes as are wanted.

Forked processes would share a connection or file that the import opened, and lose its threads. For
such code the server is started again with only its libraries, and each process does its own import.
"""

import gc
import importlib
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

import psutil

from rlexp import console
from rlexp.errors import RunError, UsageError
from rlexp.usercode.processes import (
    IMPORT_SECONDS,
    ProcessLostError,
    UserProcess,
    answer,
    kill_descendants,
)
from rlexp.usercode.sources import libraries_since

H = TypeVar("H")
_SLOW_SECONDS = 2


class ForkServer(Generic[H]):
    """The driver's handle on the server. `build` makes a host, from the setting `key`."""

    def __init__(self, build: Callable[[], H], key: str) -> None:
        self._build, self._key, self._lock = build, key, threading.Lock()
        self._start(build)
        self._preloads = self._ask(_Forker.is_safe_to_fork)
        self._offered, self._warnings = set[str](), console.Warnings()
        if not self._preloads:
            libraries, variables = self._ask(_Forker.imported)
            self.close()
            self._start(None)
            self._ask(_Forker.preload, libraries, variables)

    def warm_up(self, work: Callable[[], object]) -> None:
        """Runs a function in the server that fills some cache, and opens nothing."""
        self._ask(_Forker.warm_up, work)

    def preload(self, modules: Sequence[str]) -> None:
        """Imports libraries that forked processes have gone on to load, if that opens nothing."""
        if new := [name for name in modules if name not in self._offered]:
            self._offered.update(new)
            self._ask(_Forker.preload, new, {})

    def fork(self) -> UserProcess[H]:
        try:
            ours, theirs = Pipe()
        except OSError as error:
            raise self._failure(error) from None
        with theirs:
            pid = self._ask(_Forker.fork, theirs)

        def end() -> int:
            with ours:
                return self._ask(_Forker.kill, pid)

        process = UserProcess[H](ours, pid, end)
        if not self._preloads:
            start = time.monotonic()
            process.load(self._build, self._key)
            if (seconds := time.monotonic() - start) > _SLOW_SECONDS:
                self._warnings.once(
                    f"Each process of the {self._key} imports your file again, which took "
                    f"{seconds:.0f} seconds, since that import opens a connection, a thread or a "
                    "file. Open it inside a function, and the import runs only once.",
                    kind="import",
                )
        return process

    def close(self) -> None:
        self._server.kill()

    def _start(self, build: Callable[[], H] | None) -> None:
        self._server: UserProcess[_Forker] = UserProcess.start(f"rlexp {self._key}")
        self._server.load(partial(_Forker, build), self._key)

    def _ask(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with self._lock:
                return self._server.ask(IMPORT_SECONDS, method, *arguments)
        except (ProcessLostError, UsageError) as error:
            raise self._failure(f"their server {error}") from None

    def _failure(self, cause: object) -> RunError:
        return RunError(
            f"The processes of the {self._key} cannot go on ({cause}). If memory or open files ran "
            f"out, lower {self._key}.workers."
        )


class _Forker:
    """The host of the server's own process."""

    def __init__(self, build: Callable[[], object] | None) -> None:
        before, self._known = _resources(), set(sys.modules)
        self._host = build and build()
        self._opened_nothing = _resources() == before
        gc.freeze()  # A collection in a forked process would otherwise copy all of this memory.

    def is_safe_to_fork(self) -> bool:
        return self._opened_nothing

    def imported(self) -> tuple[list[str], dict[str, str]]:
        """Returns the libraries that the host loaded, and the variables that they may have read."""
        return libraries_since(self._known), dict(os.environ)

    def preload(self, libraries: Sequence[str], variables: dict[str, str]) -> None:
        """Tries the imports in a process of their own first, since none can be undone."""
        os.environ.update(variables)
        if not (trial := os.fork()):
            try:
                before = _resources()
                _import_all(libraries)
                os._exit(_resources() != before)
            finally:
                os._exit(1)
        if not os.waitpid(trial, 0)[1]:
            self.warm_up(partial(_import_all, libraries))

    def warm_up(self, work: Callable[[], object]) -> None:
        with suppress(Exception):  # The forked processes would only be slower.
            work()
        gc.freeze()

    def fork(self, pipe: Connection) -> int:
        if pid := os.fork():
            pipe.close()
            return pid
        try:
            os.setpgid(0, 0)
            answer(pipe, self._host)
        except Exception:  # noqa: BLE001 - The driver learns of it from the closed pipe.
            traceback.print_exc()
        finally:
            sys.stderr.flush()
            os._exit(1)  # It must not go back into the server's loop.

    def kill(self, pid: int) -> int:
        """Returns the exit status. Nothing reaps a process before this, so its id is its own."""
        with suppress(psutil.Error):
            kill_descendants(pid)
        for kill in (os.killpg, os.kill):
            with suppress(ProcessLookupError):
                kill(pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _import_all(modules: Sequence[str]) -> None:
    for name in modules:
        with suppress(Exception):  # A process that needs it will import it, and say what is wrong.
            importlib.import_module(name)


def _resources() -> tuple[int, int]:
    """Counts what a fork would share or lose. A logger's file is safe to share."""
    loggers = logging.root, *logging.root.manager.loggerDict.values()
    handlers = {handler for each in loggers for handler in getattr(each, "handlers", ())}
    logs = sum(isinstance(each, logging.FileHandler) and bool(each.stream) for each in handlers)
    return psutil.Process().num_fds() - logs, threading.active_count()
