"""Reads a cell as text or as a conversation."""

import ast
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from rlexp.datasets.picture_marks import IMAGE_PARTS, SLOT, mark
from rlexp.datasets.rows import Row, UnusableRowError, check_depth
from rlexp.datasets.tools import calls_of, parsed
from rlexp.files.pictures import Picture

# Each has the value that means "train on it". They are those of OpenAI, ms-swift, Axolotl, slime,
# LLaMA-Factory and torchtune.
WEIGHT_KEYS = (
    dict.fromkeys(("weight", "loss", "train", "training"), 1)
    | dict.fromkeys(("loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), 1)
    | {"masked": 0}
)
_SPAN_KEYS = ("train_detail", "training_detail")  # With these Axolotl trains on parts of a turn.


def has_weight(turn: Mapping[str, Any]) -> bool:
    return len(turn) == 2 or all(turn.get(key, on) == on for key, on in WEIGHT_KEYS.items())


def asks_for_loss(turn: Mapping[str, Any]) -> bool:
    return any(turn.get(key) == on for key, on in WEIGHT_KEYS.items())


def telling_weights(turn: Mapping[str, Any], *, is_reply: bool) -> dict[str, Any]:
    """Returns a turn's weights that differ from the default, which trains on replies only."""
    usual = {key: on if is_reply else 1 - on for key, on in WEIGHT_KEYS.items()}
    weights = {key: turn[key] for key in usual if turn.get(key) not in (None, usual[key])}
    return weights | {key: turn[key] for key in _SPAN_KEYS if turn.get(key)}


def check_weights(row: Row, column: str, turn: Mapping[str, Any]) -> None:
    for key, value in turn.items():
        if key in WEIGHT_KEYS and value not in (0, 1):
            advice = "that must be 1 or 0"
        elif key in _SPAN_KEYS and value:
            advice = "give it a weight of 1 or 0 instead"
        else:
            continue
        raise row.error(
            f"a message in the column {column!r} has the {key} {value!r:.80}. A turn is trained on "
            f"whole or not at all, so {advice}."
        )


Message = dict[str, Any]  # `role` and `content`, and whatever else a chat template may read
Conversation = list[Message]

_ROLES = (
    {"human": "user"}
    | dict.fromkeys(("gpt", "model", "bot", "function_call"), "assistant")
    | dict.fromkeys(("observation", "function", "ipython"), "tool")
)
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
CALL_KEYS = ("tool_calls", "function_calls")  # The second is OLMo's, and holds code.
# ShareGPT's files hold much about a message beside these, such as its rendered Markdown.
_SHAREGPT_KEYS = (*REASONING_KEYS, *CALL_KEYS, "function_call", "tool_plan", "thought", "refusal")
_TEXT_PARTS, _THOUGHT_PARTS = ("text", "input_text", "output_text"), ("thinking", "reasoning")
# How a table holds a conversation: as JSON, or as pandas prints a list.
_WRITTEN_CONVERSATION = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")


def text_cell(row: Row, column: str) -> str:
    return as_text(row, column, row.cell(column))


def text_or_conversation(row: Row, column: str) -> str | Conversation:
    value = row.cell(column)
    if isinstance(value, str) and _WRITTEN_CONVERSATION.match(value):
        check_depth(row, value := _parse(row, column, value))
    if isinstance(value, dict):
        value = [value]
    if isinstance(value, list):
        return [_message(row, column, entry) for entry in value]
    return as_text(row, column, value)


def as_text(row: Row, column: str, value: Any) -> str:
    if type(value) is str and value.isascii():
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Picture):  # as where a template names its column
        return mark(value)
    if isinstance(value, list | dict | bytes):
        keys = list(value) if isinstance(value, dict) else []
        hint = f" Name a part of it with a dot, as in {column}.{keys[0]}." if keys else ""
        kind = type(value).__name__
        raise row.error(f"the column {column!r} holds a {kind} where text belongs.{hint}")
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    if _SURROGATE.search(text):
        raise row.error(f"the column {column!r} holds half of a surrogate pair, which is not text.")
    return text


def as_messages(cell: str | Conversation, role: str = "user") -> Conversation:
    return [{"role": role, "content": cell}] if isinstance(cell, str) else list(cell)


def filled(text: str) -> str:
    if not text.strip():
        raise UnusableRowError("empty")
    return text


def is_blank(message: Message) -> bool:
    return not (message["content"].strip() or any(map(message.get, CALL_KEYS + REASONING_KEYS)))


def is_trained(turn: Message) -> bool:
    return turn["role"] == "assistant" and has_weight(turn)


def _parse(row: Row, column: str, written: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(written.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise row.error(f"the column {column!r} starts as a list of messages, but is not valid JSON.")


def _message(row: Row, column: str, entry: Any) -> Message:
    if _is_simple(entry):  # This is the fast path, which nearly all messages take.
        as_text(row, column, entry["content"])
        return entry
    if isinstance(entry, dict) and entry.keys() >= {"from", "value"}:  # ShareGPT's spelling
        known = {key: entry[key] for key in _SHAREGPT_KEYS if key in entry}
        is_reply = _ROLES.get(name := str(entry["from"]).strip().lower(), name) == "assistant"
        weights = telling_weights(entry, is_reply=is_reply)
        entry = {"role": entry["from"], "content": entry["value"]} | known | weights
    if (
        not isinstance(entry, dict)
        or "role" not in entry
        or not entry.keys() & {"content", "function_call", *CALL_KEYS}
    ):
        raise row.error(f"each message in the column {column!r} needs a role and a content.")
    written = str(entry["role"]).strip().lower()
    if (role := _ROLES.get(written, written)) not in _KNOWN_ROLES:
        raise row.error(f"the role {entry['role']!r} is not one of {', '.join(_KNOWN_ROLES)}.")
    # Parquet gives every message every key, and templates test for a key's presence.
    message = {key: value for key, value in entry.items() if value is not None} | {"role": role}
    if written == "function_call" and "content" in message:
        # LLaMA-Factory's value holds the calls, perhaps after a thought.
        thought, tag, calls = str(message.get("content")).rpartition("</think>")
        message |= {"content": thought + tag, "tool_calls": calls if tag else entry["content"]}
    if message.get("refusal") and not message.get("content"):
        message["content"] = message.pop("refusal")
    message |= _content(row, column, role, message.get("content"))
    if len(message) > 2:
        check_weights(row, column, message)
        message = _with_one_thought(row, column, message)
        if calls := parsed(message.get("tool_calls") or message.pop("function_call", None)):
            message["tool_calls"] = calls_of(row, column, calls)
        elif isinstance(message.get("tool_calls"), str):
            del message["tool_calls"]
    return message


def _is_simple(entry: Any) -> bool:
    if not isinstance(entry, dict) or len(entry) != 2:
        return False
    return entry.get("role") in _KNOWN_ROLES and isinstance(entry.get("content"), str)


def _content(row: Row, column: str, role: str, content: Any) -> Message:
    """Returns the content as one text, and the reasoning and calls that its parts hold."""
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        return {"content": json.dumps(content, ensure_ascii=False, default=str)}
    if not isinstance(content, list):
        return {"content": as_text(row, column, content)}
    texts: Message = {"content": ""}
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in IMAGE_PARTS:
            texts["content"] += mark(own) if isinstance(own := part.get("image"), Picture) else SLOT
            continue
        if kind not in (*_TEXT_PARTS, *_THOUGHT_PARTS, "tool_call"):
            raise row.error(
                f"a message in the column {column!r} has a part that is neither text nor a picture."
            )
        if telling_weights(part, is_reply=True):
            raise row.error(f"a part in the column {column!r} has a weight. Only a turn can.")
        values = [part[k] for k in ("text", "value", "content", kind) if part.get(k) is not None]
        if not values and "text" not in part:
            raise row.error(f"a part in the column {column!r} has no text or value: {list(part)}.")
        if kind == "tool_call":
            texts["tool_calls"] = [*texts.get("tool_calls", ()), *values[:1]]
            continue
        key = "content" if kind in _TEXT_PARTS else REASONING_KEYS[0]
        texts[key] = texts.get(key, "") + as_text(row, column, values[0] if values else None)
    return texts


def _are_parts(content: Any) -> bool:
    kinds = (*_TEXT_PARTS, *IMAGE_PARTS, "audio", "video")
    return isinstance(content, list) and any(
        isinstance(part, dict) and part.get("type") in kinds for part in content
    )


def _with_one_thought(row: Row, column: str, message: Message) -> Message:
    """Keeps one copy of reasoning that is both in a field and in the content's <think> tags."""
    texts = (as_text(row, f"{column}.{key}", message.get(key)).strip() for key in REASONING_KEYS)
    fields, inline = set(filter(None, texts)), _LEADING_THOUGHT.match(message["content"])
    if not (fields and inline and message["role"] == "assistant"):
        return message
    if not inline[1].strip():
        return message | {"content": message["content"][inline.end() :]}
    if fields != {inline[1].strip()}:
        raise row.error(
            f"a reply in the column {column!r} has one thought in a field and another between "
            "<think> tags. Keep one of them."
        )
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}
