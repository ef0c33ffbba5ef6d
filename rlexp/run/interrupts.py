"""Ctrl-C and SIGTERM during training: the first waits for the step to end, the second does not."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rlexp.errors import WorkerLostError

_NOTICE = b"\nStopping after this step, with a checkpoint. Ctrl-C again stops at once.\n"


@contextmanager
def deferred_interrupts(*, enabled: bool) -> Iterator[threading.Event]:
    """Yields an event that is set once a stop has been asked for."""
    asked = threading.Event()

    def handle(*_: Any) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()
        os.write(2, _NOTICE)  # the handler may have cut into another write to the console

    with ExitStack() as stack:
        if enabled and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, handle))
        try:
            yield asked
        except WorkerLostError:
            if asked.is_set():  # a scheduler signals the workers too, and they must not restart
                raise KeyboardInterrupt from None
            raise
