"""Stops OpenMP's threads from spinning while other processes want the cores.

Between two operations they spin, which is fastest on an idle machine. Beside a busy process, one
spins its time slice away while its partner has no core, and a step takes three times as long.
Fewer threads would cure that, but would round differently. How they wait changes no bit.

libgomp reads its wait policy only once, but it all but stops spinning whenever it manages more
threads than there are cores (see GOMP_SPINCOUNT in its manual). So idle teams are the switch.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_INTERVAL = 0.25  # seconds
# Seconds that the process's threads wait for a core in each second, to stop and to resume spinning.
_CROWDED, _CLEAR = 0.3, 0.15
_USUAL = 0.01  # what each thread waits on an idle machine, and does not count
_MOST_TEAMS = 4  # A process with few of many cores would need hundreds of threads.
_THREADS = Path("/proc/self/task")


class ContentionWatch:
    """Watches this process from a thread of its own, until it is closed. It needs Linux."""

    def __init__(self, device: str) -> None:
        self._closed, self._team_size = threading.Event(), torch.get_num_threads()
        self._thread = threading.Thread(target=self._watch, name="contention", daemon=True)
        if device == "cpu" and self._team_size > 1 and _THREADS.exists():
            # A team adds all its threads but the first to libgomp's count.
            spare = max(0, len(os.sched_getaffinity(0)) - self._team_size)
            self._teams = spare // (self._team_size - 1) + 1
            if self._teams <= _MOST_TEAMS:
                self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def _watch(self) -> None:
        while not self._closed.is_set():
            if self._waiting() > _CROWDED:
                with _idle_teams(self._teams):
                    while not self._closed.is_set() and self._waiting() > _CLEAR:
                        pass

    def _waiting(self) -> float:
        start, before = time.monotonic(), _seconds_queued()
        self._closed.wait(_INTERVAL)
        waited = (_seconds_queued() - before) / (time.monotonic() - start)
        return waited - _USUAL * self._team_size


@contextmanager
def _idle_teams(count: int) -> Iterator[None]:
    """Keeps `count` idle OpenMP teams alive.

    Each thread that runs a parallel operation gets a team, which lasts as long as it does.
    """

    def hold() -> None:
        torch.ones(2**17)
        released.wait()

    released = threading.Event()
    holders = [threading.Thread(target=hold, daemon=True) for _ in range(count)]
    for holder in holders:
        holder.start()
    yield
    released.set()
    for holder in holders:
        holder.join()


def _seconds_queued() -> float:
    """Returns how long all of this process's threads have been ready to run, and had no core."""
    nanoseconds = 0
    for thread in _THREADS.iterdir():
        with suppress(OSError):  # It has just ended.
            nanoseconds += int((thread / "schedstat").read_text().split()[1])
    return nanoseconds / 1e9
