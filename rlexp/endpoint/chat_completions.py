"""The Chat Completions API: reads its requests, and writes its replies and their streams."""

import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from rlexp.datasets.messages import Message
from rlexp.endpoint.requests import (
    Body,
    ChatRequest,
    Choice,
    Json,
    Positive,
    check_format,
    function_tool,
    text_of,
    unsupported,
)

MOST_CHOICES = 128


class _Called(BaseModel):
    name: str
    arguments: str | Json = ""


class _Call(BaseModel):
    id: str | None = None
    function: _Called


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    function_call: None = None  # It is the form from before tools.

    def plain(self, param: str) -> Message:
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [{"type": "function"} | c.model_dump() for c in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
        }
        message = {"role": self.role, "content": text_of(self.content, f"{param}.content")}
        return message | {name: value for name, value in optional.items() if value}


class ChatCompletion(Body):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    n: Annotated[int, Field(gt=0, le=MOST_CHOICES)] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    min_p: float | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    response_format: Json | None = None
    logprobs: bool | None = None
    logit_bias: Json | None = None
    modalities: list[Literal["text"]] | None = None

    def as_request(self) -> ChatRequest:
        check_format("response_format", self.response_format)
        if self.logprobs:
            unsupported("logprobs", "log-probabilities are not returned")
        if self.logit_bias:
            unsupported("logit_bias", "the model's own distribution is sampled")
        messages = [each.plain(f"messages[{index}]") for index, each in enumerate(self.messages)]
        listed = enumerate(self.tools or ())
        tools = [function_tool(i, tool.get("type"), tool.get("function")) for i, tool in listed]
        settings = {
            "frequency_penalty": self.frequency_penalty or None,
            "presence_penalty": self.presence_penalty or None,
            "repetition_penalty": None if self.repetition_penalty == 1 else self.repetition_penalty,
            "min_p": self.min_p or None,
            "reasoning_effort": self.reasoning_effort,
            "verbosity": self.verbosity,
        }
        limit = self.max_completion_tokens or self.max_tokens
        return self.request(messages, tools, limit, settings, self.n or 1)

    def reply(self, choices: Sequence[Choice], model: str) -> Json:
        listed = [
            {"index": index, "message": _message(each), "logprobs": None}
            | {"finish_reason": _finish_reason(each)}
            for index, each in enumerate(choices)
        ]
        head = _head("chat.completion", choices, model)
        return head | {"choices": listed, "usage": _usage(choices)}

    def events(self, choices: Sequence[Choice], model: str) -> Iterator[Json | str]:
        head = _head("chat.completion.chunk", choices, model)
        for index, choice in enumerate(choices):
            deltas = [(delta, None) for delta in _deltas(choice.message)]
            for delta, reason in (*deltas, ({}, _finish_reason(choice))):
                yield head | {
                    "choices": [{"index": index, "delta": delta, "finish_reason": reason}]
                }
        if (self.stream_options or {}).get("include_usage"):
            yield head | {"choices": [], "usage": _usage(choices)}
        yield "[DONE]"


def _head(kind: str, choices: Sequence[Choice], model: str) -> Json:
    name = f"chatcmpl-{choices[0].id}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": model}


def _message(choice: Choice) -> Message:
    message = choice.message
    return message | {"content": None} if _calls(choice) and not message["content"] else message


def _deltas(message: Message) -> Iterator[Json]:
    yield {"role": "assistant", "content": ""}
    yield from ({key: message[key]} for key in ("reasoning_content", "content") if message.get(key))
    for index, call in enumerate(message.get("tool_calls", ())):
        yield {"tool_calls": [{"index": index} | call]}


def _calls(choice: Choice) -> bool:
    return "tool_calls" in choice.message


def _finish_reason(choice: Choice) -> str:
    return "length" if choice.is_cut_off else "tool_calls" if _calls(choice) else "stop"


def _usage(choices: Sequence[Choice]) -> Json:
    prompt, sampled = choices[0].prompt_tokens, sum(each.tokens for each in choices)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
