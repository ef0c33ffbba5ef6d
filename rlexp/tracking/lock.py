"""One writer for each folder. The system drops the lock however its holder ends."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout, lock_descriptor

from rlexp import console
from rlexp.errors import UsageError

_LOCK = ".lock"
_WAIT = 0.5  # A report may be testing the lock just now.


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _LOCK).touch()  # A folder that cannot be written to must not pass for lockless.
    with ExitStack() as stack:
        try:
            # A soft lock would outlast a run that was killed.
            stack.enter_context(FileLock(folder / _LOCK, _WAIT, fallback_to_soft=False))
        except Timeout:
            raise busy_error(folder) from None
        except (OSError, NotImplementedError):
            console.warn(f"The file system of {folder} has no locks, so start no second run there.")
        yield


def is_locked(folder: Path) -> bool | None:
    """Says whether a folder has a writer, or None if that cannot be known. It writes nothing."""
    file = folder / _LOCK
    try:
        with file.open("r+" if os.access(file, os.W_OK) else "r") as opened:  # NFS needs the +.
            return not lock_descriptor(opened.fileno(), blocking=False)
    except OSError:
        return None


def busy_error(folder: Path) -> UsageError:
    return UsageError(f"Another rlexp is writing to {folder}. Stop it, or choose another folder.")
