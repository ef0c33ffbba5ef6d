"""The inside of a grading process. It forks into a server, and a keeper that cleans up after it.

The keeper adopts whatever the reward's code starts, even in a session of its own, and kills it all
once the server or the driver has ended.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil

from rlexp.rewards.calling import ContractError, Functions
from rlexp.rewards.process import SIGNALLED, RewardError
from rlexp.signals import STOP_SIGNALS
from rlexp.streams import surviving_console
from rlexp.user_code import describe_error
from rlexp.user_files import pin_imports

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36  # from prctl.h


def serve(descriptor: int) -> None:
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)
    if server := os.fork():
        os.close(descriptor)
        _keep(server)
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    pipe = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    with surviving_console(), suppress(EOFError, ConnectionError):
        _answer(pipe, _note_stop_signals())


def _answer(pipe: Connection, signalled: threading.Event) -> None:
    recipe = pipe.recv()
    pin_imports(recipe.sources)
    functions = _outcome(Functions, recipe)
    pipe.send(functions if isinstance(functions, RewardError) else None)
    while True:
        request = pipe.recv()
        scores = None if signalled.is_set() else _outcome(functions.score, *request)
        # The signal also went to the function's subprocesses, whose deaths would pass for grades.
        pipe.send(SIGNALLED if signalled.is_set() else scores)


def _outcome(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except ContractError as error:
        return RewardError(str(error))
    except Exception as error:  # noqa: BLE001 - It is the user's code, and the run reports it.
        return RewardError(describe_error(error))


def _note_stop_signals() -> threading.Event:
    """Returns an event that stop signals set instead of ending this process.

    Forked children get the default handlers back, so the reward can still terminate them.
    """
    signalled = threading.Event()

    def handle_with(handler: Any) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, handler)

    handle_with(lambda *_: signalled.set())
    os.register_at_fork(after_in_child=lambda: handle_with(signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return signalled


def _keep(server: int) -> NoReturn:
    def end_with_driver() -> None:
        os.read(0, 1)
        _kill_descendants()

    threading.Thread(target=end_with_driver, daemon=True).start()
    while (ended := os.wait())[0] != server:
        pass
    with suppress(ChildProcessError):
        while True:
            _kill_descendants()
            os.wait()
    code = os.waitstatus_to_exitcode(ended[1])
    os._exit(code if code >= 0 else 128 - code)  # A shell reports a signal in the same way.


def _kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
