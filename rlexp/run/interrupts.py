"""Ctrl-C and other stop signals during training. Each further one is more urgent than the last.

1. The step in progress is finished and saved.
2. It is abandoned as soon as the weights are those of a finished step, and that step is saved.
   SIGTERM becomes this by itself, since a scheduler follows it with SIGKILL.
3. One more Ctrl-C ends the run without saving.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import Any

from rlexp.errors import WorkerLostError
from rlexp.process.signals import handling, heeded_signals, requeuing_signals

_GRACE_SECONDS = 10  # Slurm and Kubernetes allow 30 by default, and the save needs the rest.
_ECHO_SECONDS = 0.2  # A shell, `make` or `timeout` passes on a signal that has arrived already.


class Stops:
    def __init__(self) -> None:
        self.asked = threading.Event()
        self.urgent = self.quitting = False
        self.received: set[int] = set()
        self._can_abandon: Callable[[], bool] = lambda: False
        self._deadline, self._last = SimpleQueue[bool](), -_ECHO_SECONDS

    @contextmanager
    def abandonable(self, condition: Callable[[], bool]) -> Iterator[None]:
        """Lets an urgent stop raise KeyboardInterrupt inside, while the condition holds."""
        self._can_abandon = condition
        try:
            yield
        finally:
            self._can_abandon = lambda: False

    def handle(self, number: int, _: Any) -> None:
        self.received.add(number)
        if time.monotonic() - self._last < _ECHO_SECONDS:
            return
        self._last = time.monotonic()
        if not self.asked.is_set():
            self.asked.set()
            _notify("Stopping after this step, with a checkpoint. Ctrl-C again does not wait.")
        elif not self.urgent:
            self.urgent = True
            _notify("Saving the last finished step. Ctrl-C again ends the run without it.")
        elif number == signal.SIGINT:
            self.quitting = True
        if number == signal.SIGTERM:
            self._deadline.put(True)
        if self.quitting or (self.urgent and self._can_abandon()):
            raise KeyboardInterrupt

    @contextmanager
    def keeping_deadline(self) -> Iterator[None]:
        main, ended = threading.get_ident(), threading.Event()

        def repeat_sigterm() -> None:
            if self._deadline.get() and not ended.wait(_GRACE_SECONDS):
                signal.pthread_kill(main, signal.SIGTERM)

        (thread := threading.Thread(target=repeat_sigterm, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            self._deadline.put(False)
            thread.join()


@contextmanager
def deferred_stops(*, enabled: bool) -> Iterator[Stops]:
    stops = Stops()
    with ExitStack() as stack:
        if enabled and threading.current_thread() is threading.main_thread():
            stack.callback(_pass_on, requeuing := requeuing_signals(), stops)
            stack.enter_context(handling(heeded_signals() + requeuing, stops.handle))
            stack.enter_context(stops.keeping_deadline())
        try:
            yield stops
        except WorkerLostError:
            if stops.asked.is_set():  # A joined cluster is ending too, so nothing may restart.
                raise KeyboardInterrupt from None
            raise


def _pass_on(numbers: Sequence[int], stops: Stops) -> None:
    """Raises the signals again that were meant for a launcher.

    A launcher's handler exits at once, so it gets its signal only after the step is saved.
    """
    for number in stops.received.intersection(numbers):
        signal.raise_signal(number)


def _notify(text: str) -> None:
    """Bypasses `sys.stderr`, since the handler may have cut into a write to it."""
    with suppress(OSError):
        os.write(2, f"\n{text}\n".encode())
