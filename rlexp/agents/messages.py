"""An agent's messages, without the differences that say nothing."""

import itertools
import json
from dataclasses import dataclass
from typing import Any

from rlexp.chat.reasoning import split_inline
from rlexp.datasets.messages import Conversation, Message
from rlexp.datasets.tools import parsed


@dataclass(frozen=True)
class Gist:
    """What stays of a message when a client sends it back: no reasoning, ids or JSON spelling."""

    role: str
    text: str
    calls: list[tuple[str, Any]]

    @classmethod
    def of(cls, message: Message) -> "Gist":
        role, text = message["role"], message["content"]
        calls = [call["function"] for call in message.get("tool_calls", ())]
        said = split_inline(text)[1] if role == "assistant" else text
        return cls(role, said.strip(), [(each["name"], _arguments(each)) for each in calls])


def normalised(messages: Conversation) -> Conversation:
    """Numbers the tool calls, and puts each turn's results in the order of its calls.

    A client may make its ids up at random, and list results as they came. Neither may reach a
    prompt, or a run would not repeat.
    """
    numbers, ordered = itertools.count(), list[Message]()
    calls: list[tuple[str | None, Message]] = []  # of the latest turn, with the client's ids
    for are_results, run in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        if are_results:
            ordered += _answering(calls, list(run))
            continue
        for message in run:
            written = message.get("tool_calls") or ()
            own = [_numbered(call, next(numbers)) for call in written]
            calls = [(call.get("id"), new) for call, new in zip(written, own, strict=True)]
            ordered.append(message | {"tool_calls": own} if own else message)
    return ordered


def in_openai_form(messages: Conversation) -> Conversation:
    """Gives a row's tool calls ids, and arguments as text, so that any client takes them."""

    def spelled(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        each | {"tool_calls": list(map(spelled, each["tool_calls"]))}
        if each.get("tool_calls")
        else each
        for each in normalised(messages)
    ]


def _numbered(call: Message, number: int) -> Message:
    function = {"name": call["function"]["name"], "arguments": _arguments(call["function"])}
    return {"type": "function", "id": f"{number:09}", "function": function}  # Mistral wants 9.


def _answering(calls: list[tuple[str | None, Message]], results: Conversation) -> Conversation:
    """Pairs results with calls by their ids or, where those do not say, by their order."""
    made, by_id = [call for _, call in calls], {name: call for name, call in calls if name}
    if len(by_id) == len(made) and all(each.get("tool_call_id") in by_id for each in results):
        results = sorted(results, key=lambda each: by_id[each["tool_call_id"]]["id"])
        made = [by_id[each["tool_call_id"]] for each in results]
    unknown = itertools.repeat({"id": "0" * 9, "function": {"name": "unknown"}})
    return [
        {"role": "tool", "name": call["function"]["name"], "content": result["content"]}
        | {"tool_call_id": call["id"]}
        for result, call in zip(results, itertools.chain(made, unknown), strict=False)
    ]


def _arguments(function: Message) -> Any:
    return parsed(parsed(function["arguments"])) or {}  # A client may encode them twice.
