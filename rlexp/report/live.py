"""Keeps a running sweep's page up to date."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlexp import console
from rlexp.errors import first_line
from rlexp.process.signals import stops_blocked
from rlexp.report.build import PAGE, make_report, write_page
from rlexp.tracking.folder import CONFIG, STATUS
from rlexp.tracking.sweep_record import SweepRecord

_LEAST_SECONDS = 10
_IDLE_RATIO = 50  # Writing takes at most this part of the time, since the jobs need the cores.


@contextmanager
def kept_up_to_date(sweep: Path) -> Iterator[None]:
    page, ended = _LivePage(sweep), threading.Event()
    thread = threading.Thread(target=page.follow, args=[ended], daemon=True)
    with stops_blocked():  # The main thread must be the one that is signalled.
        thread.start()
    console.say(f"Report, kept up to date: {sweep.resolve() / PAGE}")
    whole = False
    try:
        yield
        whole = True
    finally:
        ended.set()
        thread.join()
        if not whole:  # Else the full report follows.
            page.write(live=False)


class _LivePage:
    def __init__(self, sweep: Path) -> None:
        self._sweep, self._warned = sweep, False
        self._shown: list[int] = []

    def follow(self, ended: threading.Event) -> None:
        pause: float = _LEAST_SECONDS
        while not ended.wait(pause):
            began = time.monotonic()
            self.write(live=True)
            pause = max(_LEAST_SECONDS, _IDLE_RATIO * (time.monotonic() - began))

    def write(self, *, live: bool) -> None:
        try:
            runs = (self._sweep / job.folder for job in SweepRecord.read(self._sweep).jobs)
            begun = [run for run in runs if (run / STATUS).exists() and (run / CONFIG).exists()]
            changed = [(run / STATUS).stat().st_mtime_ns for run in begun]
            if begun and (changed != self._shown or not live):
                write_page(make_report([self._sweep]), self._sweep, live=live)
                self._shown = changed
        except Exception as error:  # noqa: BLE001 - The jobs matter more than their page.
            if not self._warned:
                self._warned = True
                console.warn(f"{PAGE} could not be updated: {first_line(error)}")
