"""Reads a run's logs, whose last line may be torn by a crash, or still being written."""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


def whole_lines(file: Path, start: int = 0) -> Iterator[bytes]:
    """Yields the lines that begin at or after the byte `start`. A missing file has none."""
    if not file.exists():
        return
    with file.open("rb") as stream:
        if start:
            stream.seek(start - 1)
            stream.readline()
        for line, following in itertools.pairwise(itertools.chain(stream, [b""])):
            if (following and line.endswith(b"\n")) or _is_json(line):
                yield line
            if not line.endswith(b"\n"):  # What follows is the rest of it, written just now.
                return


def records(file: Path) -> Iterator[Any]:
    return map(json.loads, filter(bytes.strip, whole_lines(file)))


def cut_back(file: Path, keeps: Callable[[bytes], bool] = bool) -> None:
    """Ends a log before its torn line, or the first that is not to be kept, so that it can grow."""
    size, line = 0, b"\n"
    for line in itertools.takewhile(keeps, whole_lines(file)):
        size += len(line)
    with file.open("ab") as stream:
        stream.truncate(size)
        if not line.endswith(b"\n"):
            stream.write(b"\n")


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
