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
from contextlib import suppress
from pathlib import Path

import torch

_INTERVAL = 0.25  # seconds
# Seconds that the process's threads wait for a core in each second, to stop and to resume spinning.
_CROWDED, _CLEAR = 0.3, 0.15
_THREADS = Path("/proc/self/task")


class ContentionWatch:
    """Watches this process from a thread of its own, until it is closed. It needs Linux."""

    def __init__(self) -> None:
        self._closed = threading.Event()
        if (threads := torch.get_num_threads()) > 1 and _THREADS.exists():
            # A team adds all its threads but the first to libgomp's count.
            teams = max(0, len(os.sched_getaffinity(0)) - threads) // (threads - 1) + 1
            threading.Thread(target=self._watch, args=[teams], daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self, teams: int) -> None:
        clear = threading.Event()
        clear.set()
        while not self._closed.is_set():
            if (waiting := self._waiting()) < _CLEAR:
                clear.set()
            elif waiting > _CROWDED and clear.is_set():
                clear = threading.Event()
                for _ in range(teams):
                    threading.Thread(target=_hold_team, args=[clear], daemon=True).start()
        clear.set()

    def _waiting(self) -> float:
        start, before = time.monotonic(), _seconds_queued()
        self._closed.wait(_INTERVAL)
        return (_seconds_queued() - before) / (time.monotonic() - start)


def _hold_team(until: threading.Event) -> None:
    """Each thread that runs a parallel operation gets a team, which lasts as long as it does."""
    torch.ones(2**17)
    until.wait()


def _seconds_queued() -> float:
    """Returns how long all of this process's threads have been ready to run, and had no core."""
    nanoseconds = 0
    for thread in _THREADS.iterdir():
        with suppress(OSError):  # It has just ended.
            nanoseconds += int((thread / "schedstat").read_text().split()[1])
    return nanoseconds / 1e9
