"""Reads the tool calls in a sampled turn, with transformers' response parser.

Few tokenizers carry a response template, so the main families' are here. The one that fits a chat
template is the one that reads back a call which that template has written.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlexp.data.chat_templates.reasoning import CLOSE, OPEN
from rlexp.data.messages import Message
from rlexp.data.tools import Tool, parsed

_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_THOUGHT = {"open": OPEN, "close": CLOSE}
_MALFORMED = "The tool call is malformed. It needs a tool's name, and arguments as a JSON object."


def _template(calls: dict[str, Any], thought: dict[str, Any], **content: Any) -> dict[str, Any]:
    fields = {
        "reasoning_content": thought | {"content": "text"},
        "tool_calls": {"repeats": True, "content": "json"} | calls,
        "content": {"content": "text"} | content,
    }
    return {"start_anchor": "\0", "fields": fields}  # No prefix is given, so none is cut.


# Qwen 2.5 and 3: <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>
HERMES = _template(
    {"open_pattern": r"\s*<tool_call>", "close_pattern": r"</tool_call>\s*"}, _THOUGHT
)
# Qwen 3.5 and Coder: <tool_call><function=add><parameter=a>1</parameter></function></tool_call>
_QWEN_XML = _template(
    {
        "open_pattern": r"\s*<tool_call>\s*(?:<function=(?P<name>[^>\n]*)>)?",
        "close_pattern": r"</tool_call>\s*",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
        },
        "transform": _NAMED,
    },
    _THOUGHT,
)
# Llama 3: the whole turn is {"name": "add", "parameters": {"a": 1}}
_LLAMA = _template(
    {"open_pattern": r'\A\s*(?:<\|python_tag\|>\s*|(?=\{\s*"(?:name|type)"\s*:))'}, _THOUGHT
)
# gpt-oss: to=functions.add<|channel|>commentary json<|message|>{"a": 1}
_HARMONY = _template(
    {"open_pattern": r"to=functions\.(?P<name>[\w.-]+).{0,60}?<\|message\|>", "transform": _NAMED},
    {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
    open="<|channel|>final<|message|>",
)
# Gemma 4: <|tool_call>call:add{a:1,b:<|"|>x<|"|>}<tool_call|>
_GEMMA = _template(
    {
        "open_pattern": r"<\|tool_call>(?:call:(?P<name>[\w.-]+))?",
        "close_pattern": r"<tool_call\|>\s*",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        "transform": _NAMED,
    },
    {"open": "<|channel>thought\n", "close": "<channel|>"},
)
KNOWN_TEMPLATES = (HERMES, _QWEN_XML, _LLAMA, _HARMONY, _GEMMA)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    fault: str = ""  # what the model is told, if the call could not be read


@dataclass(frozen=True)
class CallParser:
    tokenizer: Any
    template: dict[str, Any] | None  # None is the tokenizer's own

    def parse(
        self, before: str, text: str, end: str, tools: Sequence[Tool]
    ) -> tuple[Message, list[Call]]:
        """Reads a turn's `text`, which came after `before` and was ended by the token `end`."""
        whole, prefix = text + end, before
        if self.template:  # Some chat templates open the thought for the model.
            whole, prefix = OPEN + text if before.rstrip().endswith(OPEN) else text, ""
        try:
            found = self.tokenizer.parse_response(whole, self.template, prefix=prefix, tools=tools)
        except (ValueError, TypeError, KeyError, RecursionError):
            return {"role": "assistant", "content": text}, [Call("unknown", fault=_MALFORMED)]
        calls = list(map(_call, found.pop("tool_calls", None) or ()))
        message = {"role": "assistant"} | found | {"content": found.get("content") or ""}
        if read := [{"name": c.name, "arguments": c.arguments} for c in calls if not c.fault]:
            message["tool_calls"] = [{"type": "function", "function": each} for each in read]
        return message, calls


def _call(found: Any) -> Call:
    function = found.get("function") if isinstance(found, dict) else None
    if isinstance(named := function if isinstance(function, dict) else found, dict):
        name = named.get("name")
        arguments = parsed(named.get("arguments", named.get("parameters", {})))
        if isinstance(name, str) and re.fullmatch(r"[\w.-]+", name):
            is_read = isinstance(arguments, dict)
            return Call(name, arguments) if is_read else Call(name, fault=_MALFORMED)
    return Call("unknown", fault=_MALFORMED)
