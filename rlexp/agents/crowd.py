"""Tells whether agents are computing, so that a generator on the same cores can give way.

A forward pass that shares its cores takes several times as long, and the calls that those agents
are about to make would each start a prefill of their own.
"""

import time
from contextlib import suppress

import psutil

_ALLOWANCE = 0.3  # seconds on a core after each reply. A longer computation is not waited for.
_IN_TRANSIT = 0.02  # seconds in which a request or a reply may be on its way


class Crowd:
    def __init__(self) -> None:
        self._allowed: dict[int, float] = {}  # processor time by process id, the latest news last
        self._last_news = 0.0

    def note(self, pid: int) -> None:
        """Notes that an agent has just started or been answered."""
        self._last_news = time.monotonic()
        self.forget(pid)
        with suppress(psutil.Error):
            self._allowed[pid] = sum(psutil.Process(pid).cpu_times()[:2]) + _ALLOWANCE

    def forget(self, pid: int) -> None:
        self._allowed.pop(pid, None)

    def is_busy(self) -> bool:
        is_recent = time.monotonic() - self._last_news < _IN_TRANSIT
        return is_recent or any(map(self._is_computing, reversed(self._allowed)))

    def _is_computing(self, pid: int) -> bool:
        with suppress(psutil.Error), (process := psutil.Process(pid)).oneshot():
            is_running = process.status() == psutil.STATUS_RUNNING
            return is_running and sum(process.cpu_times()[:2]) < self._allowed[pid]
        return False
