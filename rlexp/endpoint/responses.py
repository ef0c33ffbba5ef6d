"""The Responses API: reads its items as messages, and writes a reply as items and as events."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from rlexp.datasets.messages import Conversation, Message
from rlexp.endpoint.requests import (
    Body,
    ChatRequest,
    Choice,
    Json,
    Positive,
    RequestError,
    check_format,
    function_tool,
    identifier,
    text_of,
    unsupported,
)


class _Item(BaseModel):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Json] | None = None
    call_id: str | None = None
    name: str = ""
    arguments: str = ""
    output: str | list[Json] | None = None


class Response(Body):
    input: str | list[_Item] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Positive | None = None
    text: Json | None = None
    reasoning: Json | None = None
    include: list[str] | None = None
    truncation: Literal["disabled"] | None = None
    background: Literal[False] | None = None

    def conversation(self, stored: Mapping[str, Conversation]) -> Conversation:
        """Returns the messages without the instructions, which a later request does not inherit."""
        if (earlier := self.previous_response_id) and earlier not in stored:
            text = f"There is no response {earlier!r:.80} under this key."
            raise RequestError(text, "previous_response_id", "previous_response_not_found")
        items = self.input or []
        if isinstance(items, str):
            items = [_Item(role="user", content=items)]
        return [*stored.get(earlier or "", ()), *_messages(items)]

    def as_request(self, conversation: Conversation) -> ChatRequest:
        text, reasoning = self.text or {}, self.reasoning or {}
        check_format("text.format", text.get("format"))
        if "message.output_text.logprobs" in (self.include or ()):
            unsupported("include", "log-probabilities are not returned")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (messages := system + conversation):
            raise RequestError("input is empty.", "input")
        tools = [
            function_tool(index, tool.get("type"), _function_of(tool))
            for index, tool in enumerate(self.tools or ())
        ]
        settings = {"reasoning_effort": reasoning.get("effort"), "verbosity": text.get("verbosity")}
        return self.request(messages, tools, self.max_output_tokens, settings)

    def reply(self, choices: Sequence[Choice], model: str) -> Json:
        (choice,) = choices
        return {
            "id": response_id(choice),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": _status(choice),
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if choice.is_cut_off else None,
            "output": list(_items(choice)),
            "usage": {
                "input_tokens": choice.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": choice.tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": choice.prompt_tokens + choice.tokens,
            },
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "max_output_tokens": self.max_output_tokens,
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
        }

    def events(self, choices: Sequence[Choice], model: str) -> Iterator[Json | str]:
        whole = self.reply(choices, model)
        begun: Json = whole | {"status": "in_progress", "output": [], "usage": None}
        events: list[tuple[str, Json]] = [
            (kind, {"response": begun}) for kind in ("created", "in_progress")
        ]
        for index, item in enumerate(whole["output"]):
            events += ((kind, {"output_index": index} | each) for kind, each in _item_events(item))
        events.append((whole["status"], {"response": whole}))
        for number, (kind, fields) in enumerate(events):
            yield {"type": f"response.{kind}", "sequence_number": number} | fields


def response_id(choice: Choice) -> str:
    return f"resp_{choice.id}"


def _function_of(tool: Json) -> Json:
    return {key: value for key, value in tool.items() if key != "type" and value is not None}


def _messages(items: Sequence[_Item]) -> Conversation:
    """Joins the items of each turn of the model's: its reasoning, its text, and then its calls."""
    messages: Conversation = []

    def turn(*unless_it_has: str) -> Message:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, unless_it_has)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        text = text_of(item.content, f"input[{index}].content")
        if item.type == "function_call_output":
            result = text_of(item.output, f"input[{index}].output")
            messages.append({"role": "tool", "content": result, "tool_call_id": item.call_id})
        elif item.type == "function_call":
            function = {"name": item.name, "arguments": item.arguments}
            call = {"type": "function", "id": item.call_id, "function": function}
            turn().setdefault("tool_calls", []).append(call)
        elif item.type == "reasoning":
            turn("content", "tool_calls")["reasoning_content"] = text
        elif item.role == "assistant":
            turn("content")["content"] = text
        elif item.role:
            messages.append({"role": item.role, "content": text})
        else:
            raise RequestError(f"input[{index}] has no role.", f"input[{index}].role")
    return messages


def _status(choice: Choice) -> str:
    return "incomplete" if choice.is_cut_off else "completed"


def _items(choice: Choice) -> Iterator[Json]:
    message, calls = choice.message, choice.message.get("tool_calls", ())
    if thought := message.get("reasoning_content"):
        part = {"type": "reasoning_text", "text": thought}
        name = identifier("rs_", choice.id)
        yield {"type": "reasoning", "id": name, "summary": [], "content": [part]}
    if message["content"] or not calls:
        part = {"type": "output_text", "text": message["content"], "annotations": []}
        item = {"type": "message", "id": identifier("msg_", choice.id), "role": "assistant"}
        yield item | {"status": _status(choice), "content": [part]}
    for call in calls:
        item = {"type": "function_call", "id": identifier("fc_", call["id"]), "call_id": call["id"]}
        yield item | call["function"] | {"status": "completed"}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    place: dict[str, Any] = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {k: item[k] for k in ("name", "arguments")}
    else:
        (part,), place = item["content"], place | {"content_index": 0}
        yield "output_item.added", {"item": item | {"content": [], "status": "in_progress"}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}
