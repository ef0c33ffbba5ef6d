"""Tools as plain text, for a model whose chat template has no way to write them."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace

from rlexp.data.items import Prompt
from rlexp.data.messages import Conversation, Message
from rlexp.data.tools import parsed

_INSTRUCTION = (
    "You can use these tools:\n{tools}\nTo use one, write "
    '<tool_call>{{"name": NAME, "arguments": ARGUMENTS}}</tool_call>'
)


def with_text_tools(prompt: Prompt) -> Prompt:
    """Lists the tools in the system message, and makes plain messages of calls and results."""
    tools = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in prompt.tools)
    text, messages = _INSTRUCTION.format(tools=tools), as_plain(prompt.messages)
    if messages[0]["role"] == "system":
        text = f"{messages.pop(0)['content']}\n\n{text}"
    return replace(prompt, messages=[{"role": "system", "content": text}, *messages], tools=())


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
