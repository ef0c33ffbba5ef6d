"""Tools as plain text, for a model whose chat template has no way to write them."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rlexp.chat.dialect import Dialect
from rlexp.datasets.items import Prompt
from rlexp.datasets.messages import Conversation, Message
from rlexp.datasets.picture_marks import SLOT
from rlexp.datasets.tools import parsed

TEXT_TOOLS = (
    "The chat template has no form of tool calls that rlexp can read, so tools are listed in the "
    "system message and called in <tool_call> tags. Checkpoints get a template that does the same. "
    "A model that has not seen this form needs examples, or SFT."
)
_LIST, _HOW = "You can use these tools:\n", "\nTo use one, write "
_TAGGED = '<tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call>'


def with_listed_tools(prompt: Prompt, example: str) -> Prompt:
    """Moves the tools into the system message, with an example of a call."""
    if not prompt.tools:
        return prompt
    tools = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in prompt.tools)
    text, messages = _LIST + tools + _HOW + example, list(prompt.messages)
    if messages and messages[0]["role"] == "system":
        text = f"{messages.pop(0)['content']}\n\n{text}"
    return replace(prompt, messages=[{"role": "system", "content": text}, *messages], tools=())


def with_text_tools(prompt: Prompt) -> Prompt:
    """Lists the tools in the system message, and makes plain messages of calls and results."""
    return with_listed_tools(replace(prompt, messages=as_plain(prompt.messages)), _TAGGED)


def text_tools_template(template: str, dialect: Dialect) -> str:
    """Returns a chat template that does `with_text_tools`, and then what `template` does."""
    constants = {"listing": _LIST, "how": _HOW + _TAGGED, "parts": dialect.parts}
    constants |= {"has_system": dialect.system, "picture": SLOT}
    preamble = Path(__file__).with_name("text_tools.jinja").read_text(encoding="utf-8")
    return f"{{%- set text_tools = {json.dumps(constants)} -%}}\n{preamble}{template}"


def uses_tools(prompt: Prompt, replies: Sequence[Message] = ()) -> bool:
    messages = (*prompt.messages, *replies)
    return bool(prompt.tools) or any(m["role"] == "tool" or m.get("tool_calls") for m in messages)


def as_plain(messages: Sequence[Message]) -> Conversation:
    """Writes calls into their messages' text, and makes results a user's message."""
    plain: Conversation = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>{each['content']}</tool_response>" for each in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_written_calls, run)
    return plain


def _with_written_calls(message: Message) -> Message:
    written = [message["content"]] if message["content"] else []
    for function in (call["function"] for call in message.get("tool_calls") or ()):
        call = {"name": function["name"], "arguments": parsed(function["arguments"])}
        written.append(f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>")
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(written)}
