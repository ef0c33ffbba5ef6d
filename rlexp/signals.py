"""The signals that ask a run to stop. Only the driver acts on them."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def stops_blocked() -> Iterator[None]:
    """Processes that start in here inherit the block, even if they install handlers of their own.

    Slurm and Kubernetes signal every process of a job, and the driver needs the others to save.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def heeded_signals() -> list[signal.Signals]:
    """Leaves out SIGHUP under `nohup`."""
    detached = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (detached and number == signal.SIGHUP)]
