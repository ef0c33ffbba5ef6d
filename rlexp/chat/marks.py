"""Stand-ins for a conversation's texts, which show what a chat template does with each part.

A mark is one private-use character. So no template holds one, and no trimming cuts one short.
"""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass

from rlexp.chat.reasoning import CLOSE, OPEN, field_of, split_inline
from rlexp.datasets.messages import REASONING_KEYS, Conversation, Message
from rlexp.datasets.tools import Tool, ToolCall

TOOL, ASKED, SAID, AGAIN, CALLED, ARGUMENT = map(chr, range(0xE000, 0xE006))
_FIRST_FREE = 0xF0000


@dataclass(frozen=True)
class Marked:
    """A message, and the marks in it. A part that it lacks has none."""

    message: Message
    content: str
    reasoning: str
    calls: str  # two marks for each call: its name, and its argument


def marked(messages: Conversation) -> list[Marked]:
    marks = map(chr, itertools.count(_FIRST_FREE))
    return [_marked(message, marks) for message in messages]


def shape_of(messages: Conversation) -> tuple[object, ...]:
    """Returns a key that is equal for two conversations with the same marked form."""
    return tuple(
        (
            m["role"],
            bool(m["content"].strip()),
            *m,
            *_thought_form(m),
            len(m.get("tool_calls") or ()),
        )
        for m in messages
    )


def marked_tool() -> Tool:
    properties = {"key": {"type": "string", "description": "Text."}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    function = {"name": TOOL, "description": "Text.", "parameters": parameters}
    return {"type": "function", "function": function}


def marked_call(name: str = CALLED, argument: str = ARGUMENT) -> ToolCall:
    function = {"name": name, "arguments": {"key": argument}}
    return {"type": "function", "id": "123456789", "function": function}  # Mistral wants 9.


def shows(text: str, marks: str) -> bool:
    return all(after(text, mark) is not None for mark in marks)


def after(text: str, mark: str) -> str | None:
    """Returns what follows the mark, which a template may have written as JSON."""
    spellings = (each for each in (mark, json.dumps(mark)[1:-1]) if each in text)
    return next((text.rpartition(each)[2] for each in spellings), None)


def _thought_form(message: Message) -> tuple[bool, ...]:
    if message["role"] != "assistant":
        return ()
    thought, answer = split_inline(message["content"])
    return bool(field_of(message)), bool(thought), OPEN in thought, bool(answer.strip())


def _marked(message: Message, marks: Iterator[str]) -> Marked:
    content = next(marks) if message["content"].strip() or message["role"] != "assistant" else ""
    changes: Message = {"content": content}
    reasoning = calls = ""
    if message["role"] == "assistant":
        thought, answer = split_inline(message["content"])
        if field_of(message):
            reasoning = next(marks)
            changes |= {key: reasoning for key in REASONING_KEYS if key in message}
        elif thought:
            reasoning, content = next(marks), content if answer.strip() else ""
            opening = f"{OPEN}\n" if OPEN in thought else ""
            changes["content"] = f"{opening}{reasoning}\n{CLOSE}\n\n{content}"
    if written := message.get("tool_calls"):
        calls = "".join(itertools.islice(marks, 2 * len(written)))
        changes["tool_calls"] = [
            call | {"function": marked_call(*calls[2 * index :][:2])["function"]}
            for index, call in enumerate(written)
        ]
    return Marked(message | changes, content, reasoning, calls)
