"""Reads tools' schemas and tool calls into OpenAI's form, which chat templates expect."""

import json
from contextlib import suppress
from typing import Any

from rlexp.datasets.rows import Row, check_depth

Tool = dict[str, Any]  # {"type": "function", "function": {"name": ..., "parameters": ...}}
ToolCall = dict[str, Any]  # {"type": "function", "function": {"name": ..., "arguments": ...}}
# OpenAI's, Llama's, LangChain's and Anthropic's
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def parsed(value: Any) -> Any:
    """Parses a string as JSON. A blank one gives None, and anything else comes back unchanged."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value.strip() or "null")
    return value


def tools_of(row: Row, value: Any) -> list[Tool] | None:
    """Returns a cell's tool schemas, or None if it holds something else."""
    if (tools := _entries(row, parsed(value) or [])) is None:
        return None
    for function in (tool["function"] for tool in tools if "parameters" in tool["function"]):
        function["parameters"] = parsed(function["parameters"])
    return tools


def calls_of(row: Row, column: str, value: Any) -> list[ToolCall]:
    """Returns a cell's tool calls. String arguments stay strings, as some templates need."""
    if (calls := _entries(row, value)) is None:
        raise row.error(
            f'each tool call in the column {column!r} must be JSON such as {{"name": "add", '
            f'"arguments": {{"a": 1}}}}, and one is {value!r:.80}.'
        )
    for function in (call["function"] for call in calls if "arguments" not in call["function"]):
        key = next((key for key in ARGUMENT_KEYS if key in function), "")
        if not key and (strays := sorted(function.keys() - {"name", "index"})):
            raise row.error(
                f"the call to {function['name']} in the column {column!r} has {strays} and no "
                '"arguments". Put its arguments there.'
            )
        function["arguments"] = function.pop(key, {})
    return calls


def _entries(row: Row, value: Any) -> list[dict[str, Any]] | None:
    """Returns schemas or calls in OpenAI's form, or None if any of them has no name."""
    entries = [parsed(each) for each in (value if isinstance(value, list) else [value])]
    if not all(map(_is_named, entries)):
        return None
    check_depth(row, entries)
    return [_wrapped(_without_nulls(each) if row.columnar else each) for each in entries]


def _is_named(entry: Any) -> bool:
    function = (entry.get("function") or entry) if isinstance(entry, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _wrapped(entry: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a schema or call in OpenAI's form, which the caller may change."""
    if entry.get("function"):
        return entry | {"function": dict(entry["function"])}
    outer = {"type": "function"} | {key: entry[key] for key in ("id",) if key in entry}
    return outer | {"function": {key: value for key, value in entry.items() if key not in outer}}


def _without_nulls(value: Any) -> Any:
    """Undoes Arrow's changes: it adds nulls for other rows' keys, and turns maps into pairs."""
    if isinstance(value, list) and value and all(isinstance(each, tuple) for each in value):
        value = dict(value)
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
