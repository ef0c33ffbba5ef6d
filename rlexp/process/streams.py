"""Lets a process outlive its console: a pipe whose reader has left, or a closed terminal."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any


class _Surviving:
    """A text stream that writes to /dev/null once nobody can read it."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.pipe_broke = stream, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._surviving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._surviving():
            self._stream.flush()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            self.pipe_broke = error.errno == errno.EPIPE
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def surviving_console() -> Iterator[None]:
    """Keeps any `print`, a library's or the user's too, from raising for want of a reader."""
    out, err = (
        stream if stream is None or isinstance(stream, _Surviving) else _Surviving(stream)
        for stream in (sys.stdout, sys.stderr)
    )
    with redirect_stdout(out), redirect_stderr(err):
        yield


def reader_left() -> bool:
    """Says whether stdout is a pipe that was closed, which by custom asks a command to end."""
    return isinstance(sys.stdout, _Surviving) and sys.stdout.pipe_broke
