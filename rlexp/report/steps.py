"""Reads single steps from a run's logs, whose lines are in the order of their steps."""

import bisect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlexp.errors import UsageError
from rlexp.files.json_lines import whole_lines

_STEP = re.compile(rb'"step": ?(\d+)')


def lines_of_step(file: Path, step: int) -> Iterator[bytes]:
    """Finds a step's lines by bisection, as a long run's samples take gigabytes."""

    def step_from(offset: int) -> int:
        steps = map(_step_of, whole_lines(file, offset))
        return next((each for each in steps if each is not None), step)

    size = file.stat().st_size if file.exists() else 0
    for line in whole_lines(file, bisect.bisect_left(range(size), step, key=step_from)):
        if (found := _step_of(line)) == step:
            yield line
        elif found is not None:
            return


class StepReader:
    """Goes through a log once. Each call must ask for a later step than the last."""

    def __init__(self, file: Path) -> None:
        self._file, self._lines = file, enumerate(whole_lines(file), start=1)
        self._ahead = self._next()

    def at(self, step: int) -> list[dict[str, Any]]:
        found = []
        while self._ahead and self._ahead["step"] <= step:
            if self._ahead["step"] == step:
                found.append(self._ahead)
            self._ahead = self._next()
        return found

    def _next(self) -> dict[str, Any] | None:
        for number, line in (each for each in self._lines if each[1].strip()):
            try:
                record = json.loads(line)
                return record | {"step": int(record["step"])}
            except (ValueError, KeyError, TypeError):
                raise UsageError(f"{self._file}, line {number}: this is damaged.") from None
        return None


def _step_of(line: bytes) -> int | None:
    match = _STEP.search(line)
    return int(match[1]) if match else None
