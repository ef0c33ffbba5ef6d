"""The result of work that ranks may still be doing."""

from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


class Future(Generic[T]):
    """A pending result. It needs no thread, since the driver waits only inside `result`."""

    def __init__(self, wait: Callable[[], T], is_done: Callable[[], bool]) -> None:
        self._wait, self._is_done = cache(wait), is_done

    @staticmethod
    def of(value: U) -> "Future[U]":
        """Returns a future that is done already."""
        return Future(lambda: value, lambda: True)

    def result(self) -> T:
        """Waits for the work, and raises what made it fail."""
        return self._wait()

    def done(self) -> bool:
        return self._is_done()

    def then(self, finish: Callable[[T], U]) -> "Future[U]":
        """Returns a future of `finish(result)`, which runs on the driver when it is asked for."""
        return Future(lambda: finish(self.result()), self._is_done)
