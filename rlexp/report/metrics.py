"""Reads a run's metrics into arrays."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.json

from rlexp.errors import UsageError
from rlexp.files.json_lines import whole_lines

ERROR = "train/token_mult_prob_error"
_NOT_FINITE, _MARK = re.compile(rb": ?(?:null|NaN|-?Infinity)(?=[,}])"), -1.5e308


@dataclass(frozen=True)
class Series:
    steps: np.ndarray
    values: np.ndarray

    @classmethod
    def empty(cls) -> "Series":
        return cls(np.empty(0, int), np.empty(0))

    def __len__(self) -> int:
        return len(self.steps)

    def at(self, step: int) -> float | None:
        return self._by_step.get(step)

    @cached_property
    def _by_step(self) -> dict[int, float]:
        return dict(zip(self.steps.tolist(), self.values.astype(float).tolist(), strict=True))

    def between(self, first: int, last: float) -> "Series":
        kept = (first <= self.steps) & (self.steps <= last)
        return Series(self.steps[kept], self.values[kept])

    def recent(self) -> np.ndarray:
        """Returns the last quarter of the values."""
        return self.values[-max(len(self) // 4, 1) :]

    def beside(self, other: "Series") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the steps that both series have, and each one's values at those steps."""
        steps, ours, theirs = np.intersect1d(self.steps, other.steps, return_indices=True)
        return steps, self.values[ours], other.values[theirs]


def read_metrics(file: Path) -> dict[str, Series]:
    text = b"".join(whole_lines(file)).removeprefix(b"\xef\xbb\xbf")
    if not text.strip():
        return {}
    try:
        # In the file null is a value that is not finite, and to Arrow it is an absent one.
        source = BytesIO(_NOT_FINITE.sub(b":%r" % _MARK, text))
        table = pyarrow.json.read_json(source, pyarrow.json.ReadOptions(block_size=2**26))
        steps = table["step"].cast(pa.int64()).combine_chunks().to_numpy()
        return {name: _series(steps, table[name]) for name in table.column_names if name != "step"}
    except (pa.ArrowException, KeyError) as error:
        lines = enumerate(text.splitlines(), start=1)
        number = next((n for n, line in lines if line.strip() and not _is_step(line)), None)
        cause = f", line {number}: this is not a step's metrics." if number else f": {error}"
        raise UsageError(f"{file}{cause}") from None


def _series(steps: np.ndarray, column: pa.ChunkedArray) -> Series:
    values = column.drop_null().cast(pa.float64()).to_numpy()
    values = np.where(values == _MARK, np.nan, values)
    return Series(steps[column.is_valid().to_numpy()] if column.null_count else steps, values)


def _is_step(line: bytes) -> bool:
    try:
        record = json.loads(line)
        numbers = all(value is None or isinstance(value, int | float) for value in record.values())
        return numbers and isinstance(record["step"], int)
    except (ValueError, KeyError, AttributeError):
        return False
