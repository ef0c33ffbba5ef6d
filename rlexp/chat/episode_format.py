"""The tokens around an episode's sampled turns: its prompt, and each observation.

A template may rewrite history, as Qwen3's drops earlier reasoning. So an episode is never rendered
whole. An observation is rendered after a stand-in turn, and its ids are appended to those sampled.
"""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rlexp.chat.dialect import ANSWER, QUESTION, calling
from rlexp.chat.format import ChatFormat, Reading
from rlexp.chat.marks import (
    AGAIN,
    ARGUMENT,
    CALLED,
    SAID,
    TOOL,
    marked_call,
    marked_tool,
    shows,
)
from rlexp.chat.reasoning import CLOSE, OPEN
from rlexp.chat.text_tools import (
    TEXT_TOOLS,
    as_plain,
    uses_tools,
    with_listed_tools,
    with_text_tools,
)
from rlexp.chat.tool_calls import HERMES, KNOWN_FORMS, CallForm, TokenizersForm, ToolCall
from rlexp.chat.turns import Notes
from rlexp.datasets.items import Item, Prompt
from rlexp.datasets.messages import Conversation, Message
from rlexp.errors import UsageError
from rlexp.types import Tokens

_EXAMPLE = ToolCall("tool_name", {"key": "some value"})
_SEAM = "\ufdd0"  # a noncharacter, at which text is tokenised in two pieces


@dataclass(frozen=True)
class _OwnCalls:
    """How a chat template writes tool calls, where rlexp can read them back."""

    form: CallForm
    example: str  # a call, if the template leaves it to the system message to list the tools


class EpisodeFormat:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat, self._tokenizer = chat, chat.tokenizer
        added = self._tokenizer.get_added_vocab()
        self._markers = sorted((t for t in added if len(t.strip()) > 1), key=len, reverse=True)
        tokens = self._tokenizer.added_tokens_decoder.values()
        special = {token.content for token in tokens if token.special} - {*chat.thought_tags}
        self._special_markers = [each for each in self._markers if each in special]

    @property
    def writes_calls(self) -> bool:
        """Whether the chat template has a form of tool calls that can be read back."""
        return self._chat.has_template and self._own_calls is not None

    def prompt(self, prompt: Prompt, more: str = "") -> tuple[Tokens, Notes]:
        """Tokenises a prompt, with the environment's text at the end of its last message."""
        return self._start(extended(prompt.showing([more]), self._inert(more)))

    def conversation(self, prompt: Prompt) -> tuple[Tokens, Notes]:
        """Tokenises messages and tools that an agent has put together, from whatever it read.

        Up to the first reply they may show the model its own tags, but no special token.
        """
        roles = [message["role"] for message in prompt.messages]
        count = next((i for i, role in enumerate(roles) if role in ("assistant", "tool")), None)
        opening, tools = self._unforged([prompt.messages[:count], prompt.tools])
        later = map(self._as_observed, prompt.messages[len(opening) :])
        return self._start(replace(prompt, messages=[*opening, *later], tools=tools))

    def call_opening(self, prompt: Prompt, name: str = "") -> Tokens:
        """Returns the ids with which a turn starts that calls a tool, or the one that is named."""
        shown = self.shown(replace(prompt, messages=[QUESTION, calling(1)], tools=[marked_tool()]))
        asked = replace(shown, messages=shown.messages[:-1])
        turn, header = self._chat.turn(asked, shown.messages[-1]), self._chat.prompt_text(asked)[0]
        text = (turn.before + turn.text).removeprefix(header)
        if not (turn.before + turn.text).startswith(header):  # The header opens a thought.
            text = f"{CLOSE}\n\n" * header.rstrip().endswith(OPEN) + turn.text
        before, after = re.split(_spellings(CALLED), text, maxsplit=1)
        # A name's next character keeps the model from going on to a longer name.
        return self._chat.encode_after(
            "\n", before + (name and name + re.sub(r"(?s)[\w<].*", "", after))
        )

    def _start(self, prompt: Prompt) -> tuple[Tokens, Notes]:
        text, notes = self._chat.prompt_text(self.shown(prompt))
        first, *rest = text.split(_SEAM)
        as_text = {TEXT_TOOLS} if prompt.tools and not self._native_form(prompt) else set()
        return self._chat.start_ids(prompt, first) + self._apart(rest), notes | as_text

    def shown(self, prompt: Prompt) -> Prompt:
        """Returns a prompt as the chat template gets it."""
        if not (own := self._native_form(prompt)):
            return with_text_tools(prompt) if uses_tools(prompt) else prompt
        return with_listed_tools(prompt, own.example) if own.example else prompt

    def shown_item(self, item: Item) -> tuple[Item, Notes]:
        """Spells a row's tools and calls as an episode does, where the template has no way to."""
        prompt, turns = item.prompt, item.turns or []
        if not uses_tools(prompt, [*turns, *item.reply_messages]):
            return item, frozenset()
        if self._native_form(prompt):
            return replace(item, prompt=self.shown(prompt)), frozenset()
        if self._written_call or not self._chat.is_templated(prompt):
            return item, frozenset()
        plain = replace(
            item,
            prompt=with_text_tools(prompt),
            turns=item.turns and as_plain(turns),
            reply_messages=tuple(as_plain(item.reply_messages)),
        )
        return plain, frozenset([TEXT_TOOLS])

    def read(self, prompt: Prompt, before: Tokens, ids: Tokens) -> Reading:
        """Parts a finished turn into its thought, its reply and its calls."""
        own = self._native_form(prompt)
        return self._chat.read(prompt, before, ids, own.form if own else HERMES)

    def observation(self, prompt: Prompt, last_id: int, messages: Conversation) -> Tokens:
        """Returns the ids between two turns, which hold tools' results or a user's reply."""
        prompt = prompt.showing(each["content"] for each in messages)
        closer, text = self._after_turn(prompt, messages)
        # Any stop token closes a reply. A call may need its own, which also opens the results.
        needs_own = False
        if (template := self._chat.template) and template.call_ending != template.ending:
            needs_own = closer == self._token(template.call_ending.token)
        if closer == self._token(last_id) or (last_id in self._chat.stop_ids and not needs_own):
            before = closer
        else:
            before, text = "\n", closer + text
        first, *rest = text.split(_SEAM)
        return self._chat.encode_after(before, first) + self._apart(rest)

    def _after_turn(self, prompt: Prompt, messages: Conversation) -> tuple[str, str]:
        """Returns the token with which the template closes a turn, and what it writes after it."""
        results = list(itertools.takewhile(lambda each: each["role"] == "tool", messages))
        is_native = results and self._native_form(prompt)
        turn, named = _stand_in(results) if is_native else (ANSWER, results)
        new = map(self._as_observed, [*named, *messages[len(results) :]])
        shown = self.shown(replace(prompt, messages=[QUESTION, turn, *new], conversational=True))
        text, mark = self._chat.prompt_text(shown)[0], ARGUMENT if is_native else SAID
        # The first mark is the stand-in's, whatever the messages after it hold.
        found = re.search(_spellings(mark), text)
        if not found:
            raise UsageError("The chat template leaves out earlier turns, so it has no episodes.")
        rest, template = text[found.end() :], self._chat.template
        if not (template and self._chat.is_templated(prompt)):
            closer = self._token(self._chat.plain_end)
            return closer, rest.partition(closer)[2] if closer else rest
        ending = template.call_ending if is_native else template.ending
        if (closer := self._token(ending.token)) and closer in rest:
            return closer, rest.partition(closer)[2]
        rest = rest.removeprefix(ending.lead)
        # gpt-oss closes an earlier reply with another token than it ends a last one with.
        closer = next((each for each in self._markers if closer and rest.startswith(each)), "")
        return closer, rest.removeprefix(closer)

    def _native_form(self, prompt: Prompt) -> _OwnCalls | None:
        return self._own_calls if self._chat.is_templated(prompt) else None

    @cached_property
    def _written_call(self) -> str:
        """The text of a turn that makes `_EXAMPLE`, or "" if the template cannot write one."""
        call = marked_call(_EXAMPLE.name, _EXAMPLE.arguments["key"])
        try:
            turn = {"role": "assistant", "content": "", "tool_calls": [call]}
            return self._chat.turn(Prompt([QUESTION], tools=[marked_tool()]), turn).text
        except UsageError:
            return ""

    @cached_property
    def _own_calls(self) -> _OwnCalls | None:
        """Finds the first form that reads back a call which the template has written."""
        has_own = getattr(self._tokenizer, "response_template", None)
        forms = [*KNOWN_FORMS, *([TokenizersForm(self._tokenizer)] if has_own else [])]
        form = next((f for f in forms if f.parse(self._written_call, [])[1] == [_EXAMPLE]), None)
        turn, results = _stand_in([{"role": "tool", "content": AGAIN, "name": _EXAMPLE.name}])
        try:
            whole, _ = self._chat.prompt_text(
                Prompt([QUESTION, turn, *results], tools=[marked_tool()])
            )
        except UsageError:
            return None
        if not (form and shows(whole, ARGUMENT + AGAIN)):
            return None
        example = self._written_call.rpartition(CLOSE)[2].strip()
        return _OwnCalls(form, "" if shows(whole, TOOL) else example)

    def _as_observed(self, message: Message) -> Message:
        if message["role"] == "assistant":  # It has the tags of thoughts and calls by right.
            return self._unforged(message)
        return self._unforged(message) | {"content": self._inert(message["content"])}

    def _unforged(self, value: Any) -> Any:
        """Makes text of the special tokens in all of a value's strings."""
        if isinstance(value, dict):
            return {self._unforged(key): self._unforged(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._unforged, value))
        return self._inert(value, self._special_markers) if isinstance(value, str) else value

    def _inert(self, text: str, markers: Sequence[str] | None = None) -> str:
        """Puts a seam inside each of the tokenizer's markers, so that it is spelled as text."""
        text = text.replace(_SEAM, "\ufffd").encode(errors="replace").decode()
        markers = self._markers if markers is None else markers
        if present := [re.escape(marker.strip()) for marker in markers if marker.strip() in text]:
            return re.sub(f"(?=(?:{'|'.join(present)}))(.)", rf"\1{_SEAM}", text)
        return text

    def _apart(self, pieces: Sequence[str]) -> Tokens:
        # After a line break, a SentencePiece tokenizer adds no space of its own.
        return tuple(token for each in pieces for token in self._chat.encode_after("\n", each))

    def _token(self, number: int | None) -> str:
        return "" if number is None else self._tokenizer.convert_ids_to_tokens(number)


def extended(prompt: Prompt, more: str) -> Prompt:
    """Appends text to a prompt's last message, as TRL does with what `reset` returns."""
    last = prompt.messages[-1] | {"content": prompt.messages[-1]["content"] + more}
    return replace(prompt.showing([more]), messages=[*prompt.messages[:-1], last])


def _spellings(mark: str) -> str:
    """Returns a pattern for a mark, which a template may have written as JSON."""
    return f"{mark}|{re.escape(json.dumps(mark)[1:-1])}"


def _stand_in(results: Conversation) -> tuple[Message, Conversation]:
    """Returns a turn whose last call is marked, and the results with the ids of its calls."""
    values = ["value"] * (len(results) - 1) + [ARGUMENT]
    named = [each | {"tool_call_id": f"{index:09}"} for index, each in enumerate(results)]
    calls = [
        marked_call(each["name"], value) | {"id": each["tool_call_id"]}
        for each, value in zip(named, values, strict=True)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}, named
