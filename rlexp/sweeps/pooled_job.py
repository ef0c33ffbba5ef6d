"""The process in which a pool runs one job. It starts with the stop signals blocked."""

import faulthandler
import os
import pickle
import signal
import sys
from contextlib import suppress

from rlexp.process.imports import paused_gc
from rlexp.process.signals import interrupt_on_stops, stops_let_in, when_parent_ends
from rlexp.process.streams import surviving_console


def _main(descriptor: int) -> None:
    faulthandler.enable()
    interrupt_on_stops()
    when_parent_ends(lambda: os.kill(os.getpid(), signal.SIGTERM))  # It saves, and ends.
    with open(descriptor, "rb") as file, paused_gc():
        sys.path[:] = pickle.load(file)
        member = pickle.load(file)
    with surviving_console(), suppress(KeyboardInterrupt), stops_let_in():
        member.execute()  # After a stop, the pool says how to go on.


if __name__ == "__main__":
    _main(int(sys.argv[1]))
