"""Reads a cell as text or as a conversation."""

import ast
import json
import math
import re
from typing import Any

from rlexp.data.rows import Row, check_depth

Message = dict[str, Any]  # `role` and `content`, and whatever else a chat template may read
Conversation = list[Message]

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
# How a table holds a conversation: as JSON, or as pandas prints a list.
_WRITTEN_CONVERSATION = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_SURROGATE = re.compile("[\ud800-\udfff]")


def text_cell(row: Row, column: str) -> str:
    return _text(row, column, row.columns[column])


def text_or_conversation(row: Row, column: str) -> str | Conversation:
    value = row.columns[column]
    if isinstance(value, str) and _WRITTEN_CONVERSATION.match(value):
        check_depth(row, value := _parse(row, column, value))
    if isinstance(value, dict):
        value = [value]
    if isinstance(value, list):
        return [_message(row, column, entry) for entry in value]
    return _text(row, column, value)


def _text(row: Row, column: str, value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict | bytes):
        raise row.error(f"the column {column!r} holds a {type(value).__name__} where text belongs.")
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    if not text.isascii() and _SURROGATE.search(text):
        raise row.error(f"the column {column!r} holds half of a surrogate pair, which is not text.")
    return text


def _parse(row: Row, column: str, written: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(written.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise row.error(f"the column {column!r} starts as a list of messages, but is not valid JSON.")


def _message(row: Row, column: str, entry: Any) -> Message:
    if isinstance(entry, dict) and entry.keys() >= {"from", "value"}:  # ShareGPT's spelling
        entry = {"role": entry["from"], "content": entry["value"]}
    if (
        not isinstance(entry, dict)
        or "role" not in entry
        or not entry.keys() & {"content", "tool_calls"}
    ):
        raise row.error(f"each message in the column {column!r} needs a role and a content.")
    role = str(entry["role"]).strip().lower()
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise row.error(f"the role {entry['role']!r} is not one of {', '.join(_KNOWN_ROLES)}.")
    content = entry.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise row.error(f"a message in the column {column!r} has a part that is not text.")
        content = "".join(_text(row, column, part.get("text")) for part in content)
    # Parquet gives every message every key, and templates test for a key's presence.
    extras = {key: value for key, value in entry.items() if value is not None}
    return extras | {"role": role, "content": _text(row, column, content)}
