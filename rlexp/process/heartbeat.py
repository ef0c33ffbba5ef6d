"""A rank's signs of progress, by which the driver tells long work from a hang.

Long loops call `beat`. No timer does, since a timer would go on in a rank that is stuck.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class _Listener:
    notify: Callable[[], None] = lambda: None
    interval: float = 1
    due: float = 0


_listener = _Listener()


def listen(notify: Callable[[], None], interval: float) -> None:
    """Has this process's beats call `notify`, at most once in `interval` seconds."""
    _listener.notify, _listener.interval, _listener.due = notify, interval, 0


def beat() -> None:
    if (now := time.monotonic()) >= _listener.due:
        _listener.due = now + _listener.interval
        _listener.notify()
