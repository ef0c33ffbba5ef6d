"""One writer for each folder. The system drops the lock however its holder ends."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlexp.errors import UsageError

_LOCK = ".lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _LOCK).open("a") as file:
        for _ in range(10):  # a report may be testing the lock just now
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.05)
            except OSError:  # some network file systems have no locks
                break
        else:
            raise busy_error(folder)
        yield


def is_locked(folder: Path) -> bool | None:
    """None where that cannot be known."""
    try:
        with (folder / _LOCK).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def busy_error(folder: Path) -> UsageError:
    return UsageError(f"Another rlexp is writing to {folder}. Stop it, or choose another folder.")
