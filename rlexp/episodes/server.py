"""A fork server: it imports the user's code once, and forks a tool process when it is asked to.

Forked processes would share a connection or file that the import opened, and lose its threads. For
such code the driver starts another server, whose processes each do their own import.
"""

import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

import psutil

from rlexp.episodes.host import ToolHost
from rlexp.episodes.spec import EnvironmentSpec
from rlexp.errors import UsageError
from rlexp.process.streams import surviving_console
from rlexp.usercode.processes import fork_keeper, kill_descendants, note_stop_signals
from rlexp.usercode.sources import pin_imports


def serve(descriptor: int) -> None:
    """Answers the driver's requests until it leaves.

    A request is a process id to kill, or None and then a pipe for a new process to answer on.
    """
    pipe = fork_keeper(descriptor)
    note_stop_signals()
    with surviving_console(), suppress(EOFError, ConnectionError):
        spec, preloads = pipe.recv()
        pin_imports(spec.sources)
        before, host = _resources(), None
        if preloads and isinstance(host := _outcome(ToolHost, spec), UsageError):
            pipe.send(host)
            return
        pipe.send(_resources() == before)
        gc.freeze()  # A collection in a forked process would otherwise copy all of this memory.
        while True:
            pid = pipe.recv()
            pipe.send(_kill(pid) if pid else _fork(host or spec, pipe))


def _resources() -> tuple[int, int]:
    return psutil.Process().num_fds(), threading.active_count()


def _outcome(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except UsageError as error:
        return error


def _fork(host: ToolHost | EnvironmentSpec, pipe: Connection) -> int:
    with Connection(recv_handle(pipe)) as own:
        if not (pid := os.fork()):
            pipe.close()
            _answer(host, own)
    return pid


def _answer(given: ToolHost | EnvironmentSpec, pipe: Connection) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.set_inheritable(pipe.fileno(), False)
        note_stop_signals()
        host = given if isinstance(given, ToolHost) else _outcome(ToolHost, given)
        pipe.send(host if isinstance(host, UsageError) else None)
        while True:
            method, arguments = pipe.recv()
            pipe.send(_outcome(method, host, *arguments))
    except (EOFError, ConnectionError):
        pass
    except Exception:  # noqa: BLE001 - The driver learns of it from the closed pipe.
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(1)  # It must not go back into the server's loop.


def _kill(pid: int) -> int:
    """Returns the exit status. Nothing reaps a process before this, so its id is still its own."""
    with suppress(psutil.Error):
        kill_descendants(pid)
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
