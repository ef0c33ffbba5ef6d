"""Lanes: threads on which the driver follows one side's work while it directs another's."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

LONGEST_WAIT = 0.5  # Seconds that work on a lane may wait between two `leave_if_closed`.

_closed = ContextVar[threading.Event | None]("closed", default=None)


class Lane:
    """Starts work in the order given. With no threads, it is done, or raises, as it is given."""

    def __init__(self, threads: int = 1) -> None:
        self._closed, self._unfinished = threading.Event(), list[Future[Any]]()
        self._threads = None
        if threads:
            self._threads = ThreadPoolExecutor(threads, "lane", _closed.set, (self._closed,))

    def submit(self, work: Callable[[], T]) -> "Future[T]":
        if not self._threads:
            return finished(work())
        future = self._threads.submit(work)
        self._unfinished = [each for each in self._unfinished if not each.done()]
        self._unfinished.append(future)
        return future

    def cancel(self) -> list["Future[Any]"]:
        """Drops what has not begun, and returns what has."""
        self._closed.set()
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
        return [each for each in self._unfinished if each.running()]


def close_lanes(*lanes: Lane) -> None:
    """Abandons their work. What waits for a reward may outlast this, and ends with its process."""
    wait([running for lane in lanes for running in lane.cancel()], 4 * LONGEST_WAIT)


def leave_if_closed() -> None:
    """Ends the work of a lane that has been closed, before it waits on ranks that are gone."""
    if (closed := _closed.get()) and closed.is_set():
        raise CancelledError


def finished(value: T) -> "Future[T]":
    future = Future[T]()
    future.set_result(value)
    return future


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
