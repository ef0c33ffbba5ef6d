"""How a chat template wants its messages spelled, which is found by trying each way on it."""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from rlexp.chat.marks import AGAIN, ARGUMENT, ASKED, CALLED, SAID, marked_call, shows
from rlexp.chat.reasoning import field_of
from rlexp.datasets.messages import REASONING_KEYS, Conversation, Message
from rlexp.datasets.tools import ToolCall, parsed
from rlexp.errors import UsageError

Attempt = Callable[[Conversation], str]  # renders whole turns, or gives "" if the template refuses
QUESTION, ANSWER = {"role": "user", "content": ASKED}, {"role": "assistant", "content": SAID}


@dataclass(frozen=True)
class Dialect:
    parts: bool = False  # Content is a list of parts, as in templates for images.
    system: bool = True  # If not, a system message opens the first user message.
    developer: bool = True  # If not, a developer's message is a system message.
    string_arguments: bool = False
    null_content: bool = False  # That is the content of a message that only calls tools.

    def spell(self, messages: Conversation) -> Conversation:
        if not self.developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if self.folds(messages):
            text = f"{messages[0]['content']}\n\n{messages[1]['content']}".lstrip("\n")
            messages = [messages[1] | {"content": text}, *messages[2:]]
        return list(map(self._spell, messages))

    def folds(self, messages: Conversation) -> bool:
        unknown = () if self.system else ("system",) if self.developer else ("system", "developer")
        return (
            len(messages) > 1 and messages[0]["role"] in unknown and messages[1]["role"] == "user"
        )

    def _spell(self, message: Message) -> Message:
        spelled = {key: value for key, value in message.items() if key != "tool_calls"}
        if thought := field_of(message):  # Each template reads one of these.
            spelled |= dict.fromkeys(REASONING_KEYS, thought)
        if calls := message.get("tool_calls"):
            spelled["tool_calls"] = list(map(self._spell_call, calls))
        if calls and self.null_content and not message["content"].strip():
            spelled["content"] = None
        elif self.parts:
            spelled["content"] = [{"type": "text", "text": message["content"]}]
        return spelled

    def _spell_call(self, call: ToolCall) -> ToolCall:
        function = call.get("function", call)
        written = function.get("arguments")
        arguments = {} if (found := parsed(written)) is None else found
        if not isinstance(arguments, dict):
            raise UsageError(
                f"the arguments of the call to {function['name']} are not a JSON object: "
                f"{written!r:.80}."
            )
        if self.string_arguments:
            is_text = isinstance(written, str) and written.strip()
            arguments = written if is_text else json.dumps(arguments, ensure_ascii=False)
        return {"type": "function", **call, "function": function | {"arguments": arguments}}


def find_dialect(attempt: Attempt, attempt_with_tools: Attempt) -> Dialect:
    def works(dialect: Dialect, messages: Conversation, marks: str) -> bool:
        return shows(attempt(dialect.spell(messages)), marks)

    ways = Dialect(), Dialect(parts=True)
    found = next((way for way in ways if works(way, [QUESTION, ANSWER], ASKED + SAID)), ways[0])
    for role in ("system", "developer"):
        shown = works(found, [{"role": role, "content": AGAIN}, QUESTION], AGAIN)
        found = replace(found, **{role: shown})
    for null, string in itertools.product((False, True), repeat=2):
        way = replace(found, null_content=null, string_arguments=string)
        text = attempt_with_tools(way.spell([QUESTION, calling(1)]))
        if shows(text, CALLED + ARGUMENT) and "{'key'" not in text:  # That would not be JSON.
            return way
    return found


def calling(count: int) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [marked_call()] * count}
