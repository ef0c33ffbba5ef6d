"""Processes for the user's code, which leave nothing behind.

Such a process forks into a server and a keeper. The keeper adopts whatever the user's code starts,
even in a session of its own, and kills it all once the server or the driver has ended.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NoReturn

import psutil

from rlexp.process.signals import STOP_SIGNALS, stops_blocked

IMPORT_SECONDS = 300  # The user's file may load a model of its own.
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36  # from prctl.h


def start_kept(module: str) -> tuple[Connection, subprocess.Popen[bytes]]:
    """Starts a process that calls the module's `serve`, which must begin with `fork_keeper`."""
    ours, theirs = Pipe()
    # Not multiprocessing, which would run the caller's main module again.
    command = f"from {module} import serve; serve({theirs.fileno()})"
    path = os.pathsep.join(map(str, sys.path))
    with theirs, stops_blocked():
        return ours, subprocess.Popen(
            [sys.executable, "-P", "-c", command],
            bufsize=0,
            stdin=subprocess.PIPE,  # It ends when this pipe is written to, or closed.
            env=os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"},
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # The terminal's signals are for the driver.
        )


def stop_kept(child: subprocess.Popen[bytes]) -> int:
    """Ends the process and all that it has started, and returns its exit status."""
    with suppress(subprocess.TimeoutExpired):
        child.communicate(b"\n", timeout=5)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)  # This is in case its keeper was killed.
    return child.wait()


def fork_keeper(descriptor: int) -> Connection:
    """Returns only in the server, with its end of the pipe."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)
    if server := os.fork():
        os.close(descriptor)
        _keep(server)
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(descriptor, False)
    return Connection(descriptor)


class _Signalled(threading.Event):
    """A signal handler that only notes the signal."""

    def __call__(self, *_: object) -> None:
        self.set()


def note_stop_signals() -> threading.Event:
    """Returns an event that stop signals set instead of ending this process.

    Forked children get the default handlers back, so the user's code can still terminate them.
    Signals are held during a fork, or one that came at once would still find the old handler.
    """
    hold, release = (
        partial(signal.pthread_sigmask, how, STOP_SIGNALS)
        for how in (signal.SIG_BLOCK, signal.SIG_UNBLOCK)
    )

    def restore_defaults() -> None:
        for number in STOP_SIGNALS:
            if isinstance(signal.getsignal(number), _Signalled):
                signal.signal(number, signal.SIG_DFL)
        release()

    signalled = _Signalled()
    for number in STOP_SIGNALS:
        signal.signal(number, signalled)
    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=restore_defaults)
    release()
    return signalled


def _keep(server: int) -> NoReturn:
    def end_with_driver() -> None:
        os.read(0, 1)
        kill_descendants()

    threading.Thread(target=end_with_driver, daemon=True).start()
    while (ended := os.wait())[0] != server:
        pass
    with suppress(ChildProcessError):
        while True:
            kill_descendants()
            os.wait()
    code = os.waitstatus_to_exitcode(ended[1])
    os._exit(code if code >= 0 else 128 - code)  # A shell reports a signal in the same way.


def kill_descendants(pid: int | None = None) -> None:
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
