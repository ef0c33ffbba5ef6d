"""Ends the private Ray's helpers and removes its folder if the driver is killed outright.

Ray's ranks die with the driver, but its agents would try to report that for another minute.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def reaping(processes: Iterable[psutil.Process], folder: str) -> Iterator[None]:
    command = [sys.executable, "-P", __file__, folder, *(str(p.pid) for p in processes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as reaper:
        try:
            yield
        finally:
            reaper.kill()


def _reap(folder: str, *pids: str) -> None:
    # Taken now, so that psutil can tell if an id has since gone to another process.
    processes = [process for process in psutil.process_iter() if str(process.pid) in pids]
    sys.stdin.read()  # it ends when the driver does
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap(*sys.argv[1:])
