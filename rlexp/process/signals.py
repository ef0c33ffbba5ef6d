"""The signals that ask a run to stop. No other module installs a handler or blocks a signal.

Slurm and Kubernetes signal every process of a job. Only the driver acts on a stop, since it needs
the others in order to save.
"""

import atexit
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

Handler = Callable[[int, Any], object]


def heeded_signals() -> list[signal.Signals]:
    """Leaves out SIGHUP under `nohup`, and a scheduler's warnings where a launcher takes them."""
    fatal = (signal.SIG_DFL, signal.default_int_handler)
    return [n for n in STOP_SIGNALS if n in STOP_SIGNALS[:2] or signal.getsignal(n) in fatal]


def requeuing_signals() -> list[signal.Signals]:
    """Returns the scheduler's warnings on which submitit would requeue this job and exit."""
    modules = {n: getattr(signal.getsignal(n), "__module__", "") for n in STOP_SIGNALS[3:]}
    return [number for number, module in modules.items() if module.startswith("submitit.")]


def interrupt_on_stops() -> None:
    """Makes every stop raise KeyboardInterrupt, so that the program cleans up as after Ctrl-C."""
    for number in heeded_signals():
        signal.signal(number, signal.default_int_handler)


def quiet_interrupt_at_exit() -> None:
    """Lets Ctrl-C end the process outright, where libraries' exit hooks would print tracebacks."""
    atexit.register(signal.signal, signal.SIGINT, signal.SIG_DFL)


@contextmanager
def handling(numbers: Iterable[int], handler: Handler | None) -> Iterator[None]:
    """Installs a handler, and then puts the earlier ones back. None only does the latter.

    Outside the main thread it does nothing, since Python allows no handler there.
    """
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.getsignal(number))
            if handler:
                signal.signal(number, handler)
        yield


@contextmanager
def alarm(seconds: float, handler: Handler) -> Iterator[None]:
    """Calls the handler in the main thread, if the block takes longer than `seconds`."""
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def stops_blocked() -> Iterator[None]:
    """Holds stops back. A process that starts inside inherits that, whatever handlers it sets."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def stops_let_in() -> Iterator[None]:
    """Lifts the block that a process started with. Afterwards, stops are ignored for good."""
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        yield
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)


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


def when_parent_ends(action: Callable[[], object]) -> None:
    """Calls `action` on a thread, once the parent closes this process's stdin or writes to it.

    A parent that is killed outright sends no signal, but its end of the pipe closes.
    """
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def wait() -> None:
        os.read(pipe, 1)
        action()

    threading.Thread(target=wait, daemon=True).start()
