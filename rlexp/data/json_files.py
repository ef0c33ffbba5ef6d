"""Reads JSON and JSON Lines, whichever of the two a file turns out to hold."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rlexp.data.rows import Row, WrittenFloat, check_depth, check_size, line_error
from rlexp.nesting import MAX_DEPTH, TOO_DEEP

_SPACE = re.compile("[ \t\n\ufeff]*")  # concatenated files leave byte-order marks inside


def read_json(text: str, source: str, split: str) -> Iterator[Row]:
    values = _Values(text, source)
    if values.skip("["):
        yield from _array(values)
    elif not values.at_end():
        first, size = values.take()
        if values.at_end() and (rows := _wrapped_rows(first.columns, split)):
            for number, columns in enumerate(rows, start=1):
                row = Row(columns, source, number, "row")
                yield _checked(row, len(str(columns)))
            return
        yield _checked(first, size)
        while not values.at_end():
            yield _checked(*values.take())
    if not values.at_end():
        raise values.error("there is more text after the closing ].")


def _array(values: "_Values") -> Iterator[Row]:
    while not values.skip("]"):
        yield _checked(*values.take())
        if values.skip("]"):
            return
        if not values.skip(","):
            raise values.error("this is not valid JSON (expecting , or ] after a row).")


def _wrapped_rows(document: Any, split: str) -> list[Any] | None:
    """The rows of a file such as {"data": [...]} or {"train": [...], "test": [...]}."""
    if isinstance(document, dict):
        for key in (split, "data", "rows", "examples"):
            if isinstance(document.get(key), list):
                return document[key]
    return None


def _checked(row: Row, size: int) -> Row:
    check_size(row, size)
    if not isinstance(row.columns, dict):
        raise row.error('a row must be an object, such as {"prompt": "...", "answer": "..."}.')
    return row


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(result, key=keys.count)!r} appears twice")
    return result


class _Values:
    """Walks through a text value by value, keeping count of the line."""

    def __init__(self, text: str, source: str) -> None:
        self._text, self._source = text, source
        self._offset, self._line = 0, 1
        self._decoder = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_object)
        self._move(0)

    def at_end(self) -> bool:
        return self._offset == len(self._text)

    def skip(self, symbol: str) -> bool:
        if found := self._text.startswith(symbol, self._offset):
            self._move(self._offset + 1)
        return found

    def take(self) -> tuple[Row, int]:
        """The next value, and its size in characters."""
        try:
            value, end = self._decoder.raw_decode(self._text, self._offset)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise self.error(f"this is not valid JSON ({error.msg}: {where}).") from None
        except RecursionError:
            raise self.error(f"the row {TOO_DEEP}.") from None
        except ValueError as error:
            raise self.error(f"{error}.") from None
        taken = Row(value, self._source, self._line), end - self._offset
        count, span = self._text.count, (self._offset, end)
        if count("[", *span) + count("{", *span) > MAX_DEPTH:  # Counting is far quicker.
            check_depth(taken[0], value)
        self._move(end)
        return taken

    def error(self, cause: str) -> Exception:
        return line_error(self._source, self._line, cause)

    def _move(self, offset: int) -> None:
        space = _SPACE.match(self._text, offset)
        assert space is not None
        self._line += self._text.count("\n", self._offset, space.end())
        self._offset = space.end()
