"""The signals that ask a run to stop. Only the driver acts on them."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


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


def requeuing_signals() -> list[signal.Signals]:
    """Returns the scheduler's warnings on which submitit would requeue this job and exit."""
    modules = {n: getattr(signal.getsignal(n), "__module__", "") for n in STOP_SIGNALS[3:]}
    return [number for number, module in modules.items() if module.startswith("submitit.")]


def heeded_signals() -> list[signal.Signals]:
    """Leaves out SIGHUP under `nohup`, and a scheduler's warnings where a launcher takes them."""
    fatal = (signal.SIG_DFL, signal.default_int_handler)
    return [n for n in STOP_SIGNALS if n in STOP_SIGNALS[:2] or signal.getsignal(n) in fatal]
