"""Parses a row as a problem, a preference pair, a single reply or a demonstration."""

import os
from collections.abc import Sequence
from dataclasses import replace

from rlexp.config.schema import DatasetConfig
from rlexp.datasets.columns import Columns
from rlexp.datasets.foreign_rows import standardised
from rlexp.datasets.items import Item, Prompt
from rlexp.datasets.messages import (
    Conversation,
    Message,
    as_messages,
    as_text,
    filled,
    is_blank,
    is_trained,
    text_cell,
    text_or_conversation,
)
from rlexp.datasets.prompts import KWARGS_COLUMNS, Prompts
from rlexp.datasets.rows import Row, UnusableRowError
from rlexp.errors import UsageError

VERDICT_COLUMNS = ("label", "kto_tag")  # In unpaired preference data, false marks a bad reply.


class Forms:
    def __init__(self, config: DatasetConfig, *, prompt_is_optional: bool = False) -> None:
        self._config, self.columns = config, Columns(config)
        self._prompts = Prompts(config, self.columns, is_optional=prompt_is_optional)
        self._first_pairs: dict[tuple[str, bool], Row] = {}  # by file, and whether it has a prompt

    def problem(self, row: Row, *, needs_answer: bool) -> Item:
        stored, row, find = row, standardised(row), self.columns.find
        start, answers = self._prompts.stated(row), list[str]()
        if isinstance(start, list) and start and start[-1]["role"] == "assistant":
            if find(row, "prompt") not in (None, find(row, "messages")):
                raise row.error("the prompt ends in an assistant turn, which cannot be continued.")
            start, answers = start[:-1], [start[-1]["content"]]
        prompt, read = self._prompts.build(row, start)
        try:
            if not answers or find(row, "answer"):
                answers = _answers(row, self.columns.require(row, "answer"))
            filled(answers[0])
        except (UsageError, UnusableRowError):
            if needs_answer:
                raise
            answers = []
        unused = self._unused(row, ("answer",), read) + self._prompts.lost(row, as_messages(start))
        answer, others = answers[0] if answers else None, tuple(answers[1:])
        return Item(stored, prompt, answer, other_answers=others, unused=unused)

    def pair(self, row: Row) -> Item:
        stored, row = row, standardised(row)
        chosen, rejected = (
            text_or_conversation(row, self.columns.require(row, role))
            for role in ("chosen", "rejected")
        )
        if not chosen or not rejected:
            raise UnusableRowError("empty")
        if chosen == rejected:
            raise UnusableRowError("chosen equals rejected")
        start: str | Conversation
        verbatim = has_own_start = False
        if isinstance(chosen, list) and isinstance(rejected, list) and chosen[0] == rejected[0]:
            shared = _shared_length(chosen, rejected)
            start = self._lead_in(row, chosen[0]) + chosen[:shared]
            chosen, rejected, has_own_start = chosen[shared:], rejected[shared:], True
        elif isinstance(chosen, str) and isinstance(rejected, str) and self._lacks_prompt(row):
            start, verbatim = _shared_start(chosen, rejected), True
            chosen, rejected = chosen[len(start) :], rejected[len(start) :]
        else:
            start = self._prompts.stated(row)
        prompt, read = self._prompts.build(row, start)
        replies = _reply(chosen), _reply(rejected)
        if replies[0] == replies[1]:
            raise UnusableRowError("chosen equals rejected")
        lost = self._prompts.lost(row, as_messages(start), suspect=has_own_start)
        return Item(
            stored,
            replace(prompt, verbatim=True) if verbatim else prompt,
            replies=(replies[0]["content"], replies[1]["content"]),
            reply_messages=replies if len(replies[0]) + len(replies[1]) > 4 else (),
            unused=self._unused(row, ("chosen", "rejected"), read) + lost,
        )

    def reply(self, row: Row, *, also_read: str) -> Item:
        """Parses a prompt with one reply. Of a conversation, that is the last message."""
        stored, row = row, standardised(row)
        start, turns = self._start_and_turns(row)
        start = as_messages(start) + turns[:-1] if turns[:-1] else start
        if (reply := turns[-1])["role"] != "assistant":
            raise UnusableRowError("not ending in an assistant reply")
        prompt, read = self._prompts.build(row, start)
        lost = self._prompts.lost(
            row, as_messages(start) + turns[-1:], suspect=isinstance(start, list)
        )
        return Item(
            stored,
            prompt,
            replies=(_reply([reply])["content"],),
            reply_messages=(reply,) if len(reply) > 2 else (),
            unused=self._unused(row, ("completion",), [*read, also_read]) + lost,
        )

    def demonstration(self, row: Row) -> Item:
        stored, row = row, standardised(row)
        verdicts = _verdicts(row, but=self._config.answer_key)
        if False in verdicts.values():
            raise UnusableRowError("labelled as a bad reply")
        if (column := self.columns.find(row, "text")) and not self._prompts.is_stated(row):
            text = [{"role": "assistant", "content": filled(text_cell(row, column))}]
            unused = self.columns.unused(row, ("text",), *verdicts)
            return Item(stored, Prompt([], verbatim=True), turns=text, unused=unused)
        start, turns = self._start_and_turns(row)
        prompt, read = self._prompts.build(row, start)
        lost = self._prompts.lost(row, as_messages(start) + turns, suspect=isinstance(start, list))
        if "history" in read:  # LLaMA-Factory trains on the earlier replies too.
            first = [message["role"] for message in prompt.messages].index("assistant")
            turns = prompt.messages[first:] + turns
            prompt = replace(prompt, messages=prompt.messages[:first])
        unused = self._unused(row, ("completion",), [*read, *verdicts]) + lost
        return Item(stored, prompt, turns=turns, unused=unused)

    def _start_and_turns(self, row: Row) -> tuple[str | Conversation, Conversation]:
        find, config = self.columns.find, self._config
        if find(row, "messages") and not (config.prompt_key or config.answer_key):
            messages = self._prompts.conversation(row)
            unanswered = messages and messages[-1]["role"] != "assistant"
            if unanswered and (column := find(row, "completion")):
                messages += _turns(row, column)
            return _split_at_assistant(messages)
        start = self._prompts.stated(row)
        if isinstance(start, list) and not find(row, "completion"):
            return _split_at_assistant(start)
        turns = _turns(row, self.columns.require(row, "completion"))
        if not turns or turns[0]["role"] == "assistant":
            return start, _answered(turns)
        stated, first = as_messages(start), turns[0]
        ends_in_question = bool(stated) and stated[-1]["role"] == "user"
        if first in stated or (ends_in_question and first["role"] != "tool"):
            # The completion column holds the conversation from its start.
            return _split_at_assistant(self._lead_in(row, first) + turns)
        asked, turns = _split_at_assistant(turns, opens=False)
        return stated + asked, turns

    def _unused(self, row: Row, roles: Sequence[str], read: Sequence[str]) -> tuple[str, ...]:
        also = (*read, *self._prompts.placeholders, *KWARGS_COLUMNS)
        return self.columns.unused(row, ("prompt", "messages", *roles), *also)

    def _lacks_prompt(self, row: Row) -> bool:
        """Says whether a pair has no prompt. A file in which only some have one is refused."""
        stated = self._prompts.is_stated(row)
        self._first_pairs.setdefault((row.source, stated), row)
        if other := self._first_pairs.get((row.source, not stated)):
            lacking, whole = (other, row) if stated else (row, other)
            raise lacking.error(
                f"the row has no prompt, though {whole.unit} {whole.number} has one. Give it one, "
                "or move the pairs whose common start is their prompt to a file of their own."
            )
        return not stated

    def _lead_in(self, row: Row, first: Message) -> Conversation:
        """Returns the prompt column's messages that come before `first`, a reply column's first."""
        if not self.columns.find(row, "prompt"):
            return []
        stated = as_messages(self._prompts.stated(row))
        if first["role"] == "assistant":
            return stated
        return stated[: stated.index(first)] if first in stated else []


def _answers(row: Row, column: str) -> list[str]:
    if not isinstance(value := row.cell(column), list):
        return [as_text(row, column, value)]
    return [text for each in value if (text := as_text(row, column, each)).strip()] or [""]


def _verdicts(row: Row, but: str | None) -> dict[str, bool]:
    if row.columns.keys().isdisjoint(VERDICT_COLUMNS):
        return {}
    spelled = {c: str(row.columns[c]).lower() for c in VERDICT_COLUMNS if c in row.columns}
    return {
        c: text == "true" for c, text in spelled.items() if c != but and text in ("true", "false")
    }


def _turns(row: Row, column: str) -> Conversation:
    return as_messages(text_or_conversation(row, column), "assistant")


def _split_at_assistant(
    messages: Conversation, *, opens: bool = True
) -> tuple[Conversation, Conversation]:
    """Splits a conversation before its first assistant reply.

    If the messages open the conversation, a greeting before the first question is not a reply.
    """
    roles = [message["role"] for message in messages]
    asked = roles.index("user") if opens and "user" in roles else 0
    if "assistant" not in roles[asked:]:
        raise UnusableRowError("no assistant turn" if messages else "empty")
    first = roles.index("assistant", asked)
    return messages[:first], _answered(messages[first:])


def _answered(turns: Conversation) -> Conversation:
    spoken = [turn for turn in turns if turn["role"] == "assistant"]
    if all(map(is_blank, spoken)):
        raise UnusableRowError("empty" if spoken or not turns else "no assistant turn")
    if not any(map(is_trained, spoken)):
        raise UnusableRowError("every reply has a weight of 0")
    return turns


def _reply(response: str | Conversation) -> Message:
    messages = as_messages(response, "assistant")
    if [message["role"] for message in messages] != ["assistant"]:
        raise UnusableRowError("not one assistant reply on each side")
    if is_blank(messages[0]):
        raise UnusableRowError("empty")
    return messages[0]


def _shared_length(first: Conversation, second: Conversation) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _shared_start(first: str, second: str) -> str:
    """Returns the common prefix of two texts, cut back to a word boundary if it has one."""
    shared = os.path.commonprefix([first, second])
    words = shared.rstrip() if shared[-1:].isspace() else "".join(shared.rsplit(maxsplit=1)[:-1])
    return words or shared
