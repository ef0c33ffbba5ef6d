"""The process in which a pool runs one job. It starts with the stop signals blocked."""

import faulthandler
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress

from rlexp.process.imports import paused_gc
from rlexp.process.signals import STOP_SIGNALS, heeded_signals
from rlexp.process.streams import surviving_console


def _main(descriptor: int) -> None:
    faulthandler.enable()
    for number in heeded_signals():
        signal.signal(number, signal.default_int_handler)
    threading.Thread(target=_stop_when_orphaned, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with open(descriptor, "rb") as file, paused_gc():
        sys.path[:] = pickle.load(file)
        member = pickle.load(file)
    with surviving_console(), suppress(KeyboardInterrupt):  # The pool says how to go on.
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            member.execute()
        finally:
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)


def _stop_when_orphaned(pipe: int) -> None:
    """Saves and ends the job if the sweep's process is killed, which closes the pipe."""
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
