"""Reads JSON and JSON Lines, whichever of the two a file turns out to hold."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rlexp.datasets.rows import Row, WrittenFloat, check_depth, check_size, line_error
from rlexp.errors import UsageError
from rlexp.files.nesting import MAX_DEPTH, TOO_DEEP

_START = re.compile("[^ \t\n\ufeff]")  # Concatenated files leave byte-order marks inside.
_LAST_COMMA = re.compile(r",\s*\]\s*\Z")  # People leave one after a list's last row.


def read_json(text: str, source: str, split: str) -> Iterator[Row]:
    if comma := _LAST_COMMA.search(text, len(text) - 1000):
        text = text[: comma.start()] + text[comma.start() + 1 :]
    decoder = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_object)
    line, start, found, first = 1, 0, _START.search(text), True
    while found:
        line, start = line + text.count("\n", start, found.start()), found.start()
        value, end = _decode(decoder, text, start, source, line)
        found = _START.search(text, end)
        if first and not found and (rows := _listed_rows(value, split)) is not None:
            yield from _numbered(rows, source)
            return
        row, first = Row(value, source, line), False
        if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:  # a cheap filter
            check_depth(row, value)
        yield _checked(row, end - start)


def _decode(
    decoder: json.JSONDecoder, text: str, start: int, source: str, line: int
) -> tuple[Any, int]:
    try:
        return decoder.raw_decode(text, start)
    except json.JSONDecodeError as error:
        cause = f"this is not valid JSON ({error.msg}: line {error.lineno}, column {error.colno})."
        raise line_error(source, error.lineno if text[start] == "[" else line, cause) from None
    except RecursionError:
        raise line_error(source, line, f"the row {TOO_DEEP}.") from None
    except ValueError as error:
        if text[start] == "[":
            raise UsageError(f"{source}: {error}.") from None
        raise line_error(source, line, f"{error}.") from None


def _listed_rows(document: Any, split: str) -> list[Any] | None:
    """Returns the rows of a list, or of an object such as {"data": [...]} or {"train": [...]}."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    lists = (document.get(key) for key in (split, "data", "rows", "examples"))
    return next((rows for rows in lists if isinstance(rows, list)), None) or None


def _numbered(rows: list[Any], source: str) -> Iterator[Row]:
    for number, columns in enumerate(rows, start=1):
        row, text = Row(columns, source, number, "row"), str(columns)
        if text.count("[") + text.count("{") > MAX_DEPTH:
            check_depth(row, columns)
        yield _checked(row, len(text))


def _checked(row: Row, size: int) -> Row:
    if not isinstance(row.columns, dict):
        raise row.error('a row must be an object, such as {"prompt": "...", "answer": "..."}.')
    check_size(row, size)
    return row


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = [key for key, _ in pairs]
        twice = max(result, key=keys.count)
        raise ValueError(f"the key {twice!r} appears twice, once as {result[twice]!r:.60}")
    return result
