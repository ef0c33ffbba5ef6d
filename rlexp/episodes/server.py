"""A fork server: it imports the user's code once, and forks a tool process when it is asked to."""

import os
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

import psutil

from rlexp.episodes.host import Host
from rlexp.errors import UsageError
from rlexp.keeper import fork_keeper, kill_descendants, note_stop_signals
from rlexp.streams import surviving_console
from rlexp.user_files import pin_imports


def serve(descriptor: int) -> None:
    """A request is a process id to kill, or None and then a pipe for a new process to answer on."""
    pipe = fork_keeper(descriptor)
    note_stop_signals()
    with surviving_console(), suppress(EOFError, ConnectionError):
        pin_imports((spec := pipe.recv()).sources)
        try:
            host = Host(spec)
        except UsageError as error:
            pipe.send(error)
            return
        pipe.send(None)
        while True:
            pid = pipe.recv()
            pipe.send(_kill(pid) if pid else _fork(host, pipe))


def _fork(host: Host, pipe: Connection) -> int:
    with Connection(recv_handle(pipe)) as own:
        if not (pid := os.fork()):
            pipe.close()
            _answer(host, own)
    return pid


def _answer(host: Host, pipe: Connection) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.set_inheritable(pipe.fileno(), False)
        note_stop_signals()
        while True:
            method, arguments = pipe.recv()
            try:
                pipe.send(method(host, *arguments))
            except UsageError as error:
                pipe.send(error)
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
