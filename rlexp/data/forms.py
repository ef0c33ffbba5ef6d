"""Understands a row as a problem, a preference pair or a demonstration. Still text, not tokens."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rlexp.data.columns import Columns
from rlexp.data.messages import Conversation, Message, text_cell, text_or_conversation
from rlexp.data.rows import Row
from rlexp.data.template import Template

if TYPE_CHECKING:  # The grading process imports this module, and starts sooner without pydantic.
    from rlexp.config.schema import DatasetConfig


class UnusableRowError(Exception):
    """A well-formed row that cannot be trained on. It is counted under its message."""


@dataclass(frozen=True, slots=True)
class Prompt:
    messages: Conversation
    conversational: bool = False  # whether the row itself held messages
    verbatim: bool = False  # the start of a text, which no chat template may wrap

    @property
    def question(self) -> str:
        return self.messages[-1]["content"]


@dataclass(frozen=True, slots=True)
class Item:
    row: Row
    prompt: Prompt
    answer: str | None = None  # a problem's
    replies: tuple[str, ...] = ()  # a pair's: chosen, rejected
    turns: Conversation | None = None  # a demonstration's, from the first assistant turn on


class Forms:
    def __init__(self, config: "DatasetConfig") -> None:
        self._config = config
        self._template = Template(config.template) if config.template else None
        self.columns = Columns(config)

    def problem(self, row: Row, *, needs_answer: bool) -> Item:
        start, answer = self._stated_prompt(row), None
        if isinstance(start, list) and start and start[-1]["role"] == "assistant":
            if self.columns.find(row, "prompt") not in (None, self.columns.find(row, "messages")):
                raise row.error("the prompt ends in an assistant turn, which cannot be continued.")
            start, answer = start[:-1], start[-1]["content"]
        prompt = self._prompt(row, start)
        if not needs_answer:
            return Item(row, prompt)
        if answer is None or self.columns.find(row, "answer"):
            answer = text_cell(row, self.columns.require(row, "answer"))
        return Item(row, prompt, answer=_filled(answer))

    def pair(self, row: Row) -> Item:
        chosen, rejected = (
            text_or_conversation(row, self.columns.require(row, role))
            for role in ("chosen", "rejected")
        )
        if not chosen or not rejected:
            raise UnusableRowError("empty")
        if chosen == rejected:
            raise UnusableRowError("chosen equals rejected")
        if isinstance(chosen, list) and isinstance(rejected, list) and chosen[0] == rejected[0]:
            shared = _shared_length(chosen, rejected)
            prompt = self._prompt(row, self._lead_in(row, chosen[0]) + chosen[:shared])
            chosen, rejected = chosen[shared:], rejected[shared:]
        elif isinstance(chosen, str) and isinstance(rejected, str) and not self._has_prompt(row):
            start = _shared_start(chosen, rejected)
            prompt = replace(self._prompt(row, start), verbatim=True)
            chosen, rejected = chosen[len(start) :], rejected[len(start) :]
        else:
            prompt = self._prompt(row, self._stated_prompt(row))
        replies = _reply(chosen), _reply(rejected)
        if replies[0] == replies[1]:
            raise UnusableRowError("chosen equals rejected")
        return Item(row, prompt, replies=replies)

    def demonstration(self, row: Row) -> Item:
        find, config = self.columns.find, self._config
        if find(row, "messages") and not (config.prompt_key or config.answer_key):
            messages = self._conversation(row)
            unanswered = messages and messages[-1]["role"] != "assistant"
            if unanswered and (column := find(row, "completion")):
                messages += _turns(row, column)
            return self._split_at_assistant(row, messages)
        if (column := find(row, "text")) and not self._has_prompt(row):
            text = [{"role": "assistant", "content": _filled(text_cell(row, column))}]
            return Item(row, Prompt([], verbatim=True), turns=text)
        start = self._stated_prompt(row)
        if isinstance(start, list) and not find(row, "completion"):
            return self._split_at_assistant(row, start)
        turns = _turns(row, self.columns.require(row, "completion"))
        if turns and turns[0]["role"] != "assistant":  # it repeats the prompt
            return self._split_at_assistant(row, turns)
        return Item(row, self._prompt(row, start), turns=_answered(turns))

    def _split_at_assistant(self, row: Row, messages: Conversation) -> Item:
        roles = [message["role"] for message in _answered(messages)]
        asked = roles.index("user") if "user" in roles else 0  # a greeting may come before
        if "assistant" not in roles[asked:]:
            raise UnusableRowError("no assistant turn")
        first = roles.index("assistant", asked)
        return Item(row, self._prompt(row, messages[:first]), turns=messages[first:])

    def _has_prompt(self, row: Row) -> bool:
        find = self.columns.find
        return bool(self._template or find(row, "prompt") or find(row, "messages"))

    def _lead_in(self, row: Row, first: Message) -> Conversation:
        """What the prompt column holds before the message that both sides of a pair start with."""
        if not self.columns.find(row, "prompt"):
            return []
        stated = _as_messages(self._stated_prompt(row))
        if first["role"] == "assistant":
            return stated
        return stated[: stated.index(first)] if first in stated else []

    def _stated_prompt(self, row: Row) -> str | Conversation:
        if self._template and "prompt" not in self._template.names:
            return ""  # made from other columns alone
        if not self.columns.find(row, "prompt") and self.columns.find(row, "messages"):
            return self._conversation(row)
        return text_or_conversation(row, self.columns.require(row, "prompt"))

    def _conversation(self, row: Row) -> Conversation:
        column = self.columns.require(row, "messages")
        messages = text_or_conversation(row, column) or []
        if isinstance(messages, str):
            raise row.error(f"the column {column!r} must hold a list of messages.")
        return messages

    def _prompt(self, row: Row, start: str | Conversation) -> Prompt:
        messages = _as_messages(start)
        if not messages:
            raise UnusableRowError("empty")
        if self._template:
            if "prompt" in self._template.names:
                _filled(messages[-1]["content"])
            filled = self._template.fill(row, messages[-1]["content"])
            messages[-1] = messages[-1] | {"content": filled}
        _filled(messages[-1]["content"])
        if messages[0]["role"] != "system":
            column = self.columns.find(row, "system")
            if system := (column and text_cell(row, column)) or self._config.system_prompt:
                messages.insert(0, {"role": "system", "content": system})
        return Prompt(messages, conversational=not isinstance(start, str))


def _as_messages(cell: str | Conversation, role: str = "user") -> Conversation:
    return [{"role": role, "content": cell}] if isinstance(cell, str) else list(cell)


def _turns(row: Row, column: str) -> Conversation:
    return _as_messages(text_or_conversation(row, column), "assistant")


def _filled(text: str) -> str:
    if not text.strip():
        raise UnusableRowError("empty")
    return text


def _answered(turns: Conversation) -> Conversation:
    spoken = [turn for turn in turns if turn["role"] == "assistant"]
    if not any(turn["content"].strip() or turn.get("tool_calls") for turn in spoken):
        raise UnusableRowError("empty" if spoken or not turns else "no assistant turn")
    return turns


def _reply(response: str | Conversation) -> str:
    if isinstance(response, str):
        return _filled(response)
    if [message["role"] for message in response] != ["assistant"]:
        raise UnusableRowError("not one assistant reply on each side")
    if response[0].get("tool_calls"):
        raise UnusableRowError("a tool call as a response")
    return _filled(response[0]["content"])


def _shared_length(first: Conversation, second: Conversation) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _shared_start(first: str, second: str) -> str:
    """Ends before a space where there is one, so that no word is cut in two."""
    shared = os.path.commonprefix([first, second])
    words = shared.rstrip() if shared[-1:].isspace() else "".join(shared.rsplit(maxsplit=1)[:-1])
    return words or shared
