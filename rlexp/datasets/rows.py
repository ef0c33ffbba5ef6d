"""A row of a dataset as it was stored, and where it came from."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rlexp.errors import UsageError
from rlexp.files.nesting import TOO_DEEP, is_too_deep

MAX_ROW_CHARACTERS = 1_000_000


class UnusableRowError(Exception):
    """A well-formed row that cannot be trained on. It is counted under its message."""


@dataclass(frozen=True, slots=True)
class Row:
    columns: dict[str, Any]
    source: str
    number: int
    unit: str = "line"  # or "row", in a format that has no lines
    columnar: bool = False  # from Arrow, which fills in None for keys that only other rows have

    @property
    def place(self) -> str:
        return f"{self.source}, {self.unit} {self.number}"

    def cell(self, name: str) -> Any:
        """Returns a column's value. A dotted name, such as answers.0, reads a nested one."""
        if name in self.columns:
            return self.columns[name]
        value: Any = self.columns
        for key in name.split("."):
            if isinstance(value, str):  # A table holds a nested column as JSON.
                with suppress(ValueError, RecursionError):
                    value = json.loads(value, parse_float=WrittenFloat)
            if isinstance(value, list):
                value = {str(index): each for index, each in enumerate(value)}
            if not isinstance(value, dict) or key not in value:
                raise KeyError(name)
            value = value[key]
        return value

    def has(self, name: str) -> bool:
        try:
            self.cell(name)
        except KeyError:
            return False
        return True

    def error(self, cause: str) -> UsageError:
        return UsageError(f"{self.place}: {cause}")


class WrittenFloat(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 stays 1.50."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = str(text)

    def __str__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return WrittenFloat, (self._text,)


def line_error(source: str, line: int, cause: str) -> UsageError:
    return Row({}, source, line).error(cause)


def check_depth(row: Row, value: Any) -> None:
    if is_too_deep(value):
        raise row.error(f"the row {TOO_DEEP}.")


def check_size(row: Row, characters: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise row.error(
            f"the row has {characters:,} characters, and the limit is {MAX_ROW_CHARACTERS:,}."
        )
