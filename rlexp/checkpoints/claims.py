"""Claims on files that are in use, so that another process does not clean them away.

They are shared locks, which the system drops however their holder ends. On a file system with no
locks, nothing is ever claimed.
"""

import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


class Claim:
    """Lasts until `release` or until the last reference goes, since plans carry it around."""

    def __init__(self, path: Path) -> None:
        self._path, stack = path, ExitStack()
        self.release = weakref.finalize(self, stack.close)
        with suppress(OSError):
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_SH)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Claim, (self._path,)


@contextmanager
def unclaimed(file: Path) -> Iterator[bool]:
    """Says whether a file is free. If so, no claim on it begins until the block ends."""
    with ExitStack() as stack:
        is_free = True
        try:
            fcntl.flock(stack.enter_context(file.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_free = not isinstance(error, BlockingIOError)
        yield is_free
