"""Adds up the time that one thread spends on something, for any other to read."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        # The seconds of finished stretches, and the running one's start. They change as one.
        self._state: tuple[float, float | None] = 0, None

    @property
    def seconds(self) -> float:
        total, start = self._state
        return total if start is None else total + time.perf_counter() - start

    @contextmanager
    def running(self) -> Iterator[None]:
        self._state = self.seconds, time.perf_counter()
        try:
            yield
        finally:
            self._state = self.seconds, None
