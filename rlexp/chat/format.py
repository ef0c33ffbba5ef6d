"""Text to token ids and back, under one model's tokenizer and chat template."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from tokenizers.decoders import DecodeStream

from rlexp.batching.picture_ids import as_placeholders
from rlexp.chat.pictures import PictureFormat, with_counted_runs
from rlexp.chat.reasoning import field_of
from rlexp.chat.renderer import Renderer
from rlexp.chat.template import ChatTemplate
from rlexp.chat.tool_calls import CallForm, ToolCall
from rlexp.chat.turns import Notes, PlainFormat, Turn
from rlexp.datasets.items import Prompt
from rlexp.datasets.messages import Conversation, Message, is_blank, is_trained
from rlexp.errors import UsageError
from rlexp.types import Continuation, Example, Tokens

_HEADER = 16  # tokens, which hold all that a template writes to open a thought
_EMPTY_REPLY = (
    'An empty reply teaches the model to say nothing. "weight": 0 keeps it out of the loss.'
)


@dataclass(frozen=True)
class Reading:
    """A sampled turn in its parts."""

    thought: str
    reply: str
    calls: list[ToolCall]

    @property
    def message(self) -> Message:
        made = [{"name": c.name, "arguments": c.arguments} for c in self.calls if not c.fault]
        calls = [{"type": "function", "function": each} for each in made]
        parts = {"reasoning_content": self.thought, "tool_calls": calls}
        return {"role": "assistant", "content": self.reply} | {k: v for k, v in parts.items() if v}


class ChatFormat:
    def __init__(
        self,
        tokenizer: Any,
        end_ids: frozenset[int],
        *,
        use_template: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
        now: datetime | None = None,
        embedding_rows: int | None = None,
        template_file: str | None = None,
        pictures: PictureFormat | str = "it reads only text",
    ) -> None:
        """`now` fixes the date for a template that writes today's, as Llama 3.2's does.

        `pictures` is the model's format for those, or else the reason why it takes none.
        """
        self.pictures = None if isinstance(pictures, str) else pictures
        self.blindness = pictures if isinstance(pictures, str) else ""
        self.tokenizer, self._embedding_rows = tokenizer, embedding_rows
        if (end := tokenizer.eos_token_id) is None:
            end = min(end_ids, default=None)
        self.has_template = use_template and bool(tokenizer.chat_template)
        by_choice = not use_template or self.has_template
        self.plain_end = end
        self._plain = PlainFormat(tokenizer.name_or_path, end, self._end_text(end), by_choice)
        kwargs = dict(template_kwargs or {}) | ({"strftime_now": now.strftime} if now else {})
        self.template: ChatTemplate | None = None
        if self.has_template:
            owner = f"in {template_file}" if template_file else f"of {tokenizer.name_or_path}"
            renderer = Renderer(tokenizer, kwargs, f"the chat template {owner}", self.pictures)
            self.template = ChatTemplate(renderer, tokenizer.get_added_vocab(), end_ids, end)
        own_ends = self.template.stop_ids if self.template else {None}
        ends = {*end_ids, *(end if each is None else each for each in own_ends)}
        self.stop_ids = frozenset(each for each in ends if each is not None)
        self.vocab_size = max(tokenizer.get_vocab().values()) + 1
        added = tokenizer.added_tokens_decoder.items()
        self._specials = {number: token.content for number, token in added if token.special}
        self._last_before: tuple[str, Tokens] = "", ()
        self.thought_tags = (
            self.template.thoughts.tags if self.template and self.template.thoughts else []
        )
        self._hidden_ids = {
            n for n, text in self._specials.items() if text not in self.thought_tags
        }

    @property
    def reply_end_ids(self) -> frozenset[int]:
        """The stop tokens, without one that ends only a tool call."""
        if self.template and self.template.call_ending != self.template.ending:
            return self.stop_ids - {self.template.call_ending.token}
        return self.stop_ids

    @property
    def banned_ids(self) -> Tokens:
        """The tokens that the model must not sample, since they would call for a picture."""
        return self.pictures.processor.reserved if self.pictures else ()

    def model_ids(self, ids: Tokens) -> Tokens:
        """Returns ids as transformers has them, with the placeholder for each picture's own."""
        return as_placeholders(ids, self.pictures.processor.placeholder) if self.pictures else ids

    def shortened(self, ids: Tokens) -> Tokens:
        """Returns ids for people to read, with one placeholder for each run of features."""
        pairs = itertools.pairwise((0, *ids))
        return self.model_ids(tuple(each for before, each in pairs if max(before, each) >= 0))

    @property
    def writes_date(self) -> bool:
        if not self.template:
            return False
        hello = Prompt([{"role": "user", "content": "Hello"}])
        days = ({"strftime_now": day.strftime} for day in (datetime.min, datetime.max))
        texts = {self.template.renderer.render(replace(hello, template_kwargs=d)) for d in days}
        return len(texts) > 1

    def prompt(self, prompt: Prompt) -> tuple[Tokens, Notes]:
        text, notes = self.prompt_text(prompt)
        return self.start_ids(prompt, text), notes

    def prompt_text(self, prompt: Prompt) -> tuple[str, Notes]:
        return self._format(prompt).prompt(prompt)

    def prompt_ids(self, prompt: Prompt) -> Tokens:
        return self.prompt(prompt)[0]

    def turn(self, prompt: Prompt, reply: Message) -> Turn:
        turn = self._format(prompt).turn(prompt, reply)
        return replace(turn, notes=turn.notes | {_EMPTY_REPLY}) if is_blank(reply) else turn

    def start_ids(self, prompt: Prompt, text: str) -> Tokens:
        """Tokenises a sequence's start. Untemplated text gets a BOS if the tokenizer adds one."""
        ids, bos = self._checked(self._encode(text)), self.tokenizer.bos_token_id
        if self.is_templated(prompt) or ids[:1] == (bos,):
            return ids
        return self._checked((bos, *ids)) if self.tokenizer.encode("a")[:1] == [bos] else ids

    def turn_ids(self, prompt: Prompt, turn: Turn, *, ended: bool = True) -> Tokens:
        """Returns the ids that the model must generate after `turn.before`, stop token included."""
        ids = self.encode_after(turn.before, turn.text)
        if not turn.before and ids[:1] == self.start_ids(prompt, ""):  # a text with its own BOS
            ids = ids[1:]
        if ended and turn.end is not None and ids[-1:] != (turn.end,):
            ids += self._checked((turn.end,))
        return ids

    def reply_ids(self, prompt: Prompt, reply: Message) -> Tokens:
        return self.turn_ids(prompt, self.turn(prompt, reply))

    def trained_turns(self, prompt: Prompt, turns: Conversation) -> list[Turn]:
        return [
            self.turn(replace(prompt, messages=prompt.messages + turns[:index]), turn)
            for index, turn in enumerate(turns)
            if is_trained(turn)
        ]

    def sequences(self, prompt: Prompt, turns: Sequence[Turn]) -> Iterator[Example]:
        """Joins a conversation's turns, with the loss on each.

        That is one sequence, unless the template rewrites earlier turns (Qwen3 drops their
        reasoning). Then a new one starts, so that each turn follows what it would in use.
        """
        text, ids, mask = "", (), ()  # type: str, Tokens, tuple[bool, ...]
        for turn in turns:
            if ids and not turn.before.startswith(text):
                yield _masked_example(ids, mask)
                ids, mask = (), ()
            rest = turn.before[len(text) :]
            gap = self.encode_after(text, rest) if ids else self.start_ids(prompt, turn.before)
            reply = self.turn_ids(prompt, turn)
            ids, mask = ids + gap + reply, mask + (False,) * len(gap) + (True,) * len(reply)
            text = turn.before + turn.text + self._end_text(turn.end)
        yield _masked_example(ids, mask)

    def decode(self, ids: Tokens) -> str:
        """Returns a completion's text, with no special token but those that mark a thought."""
        return self._text(ids, hidden=self._hidden_ids)

    def read(
        self, prompt: Prompt, before: Tokens, ids: Tokens, form: CallForm | None = None
    ) -> Reading:
        """Parts a sampled turn, which came after the tokens `before`. Calls are read in `form`."""
        markers = self.template.thoughts if self.template and self.is_templated(prompt) else None
        if not (markers or form):
            message = self.parse(prompt, before, ids) or {"content": self.decode(ids)}
            return Reading(field_of(message), message["content"], [])
        thought, rest, calls = "", self._text(ids), list[ToolCall]()
        if markers:
            thought, rest = markers.split(
                self.tokenizer.decode(list(self.model_ids(before[-_HEADER:]))), rest
            )
        if form:
            rest, calls = form.parse(rest, prompt.tools)
        if markers:
            rest = markers.reply(rest, follows_other=bool(thought or calls))
        for token in self._specials.keys() & set(ids):
            rest = rest.replace(self._specials[token], "")
        return Reading(thought, rest.strip(), calls)

    def parse(self, prompt: Prompt, prompt_ids: Tokens, ids: Tokens) -> Message | None:
        """Splits a completion into content, reasoning and tool calls, if the tokenizer can."""
        if not (self.is_templated(prompt) and getattr(self.tokenizer, "response_template", None)):
            return None
        try:
            context = {
                "prefix": list(self.model_ids(prompt_ids)),
                "tools": list(prompt.tools) or None,
            }
            message = self.tokenizer.parse_response(list(ids), **context)
        except (ValueError, TypeError):  # The model wrote a malformed call, which stays text.
            return None
        end = self._end_text(ids[-1]) if ids and ids[-1] in self.stop_ids else ""
        content = (message.get("content") or "").removesuffix(end)
        return {"role": "assistant"} | message | {"content": content}

    def spell(self, ids: Tokens) -> tuple[str, ...]:
        """Returns the text that each token adds. A multi-token character goes to its last token.

        A run of a picture's features is spelled as its first placeholder and their count.
        """
        if min(ids, default=0) < 0:
            return with_counted_runs(ids, self.spell(self.model_ids(ids)))
        if not self.tokenizer.is_fast:
            return tuple(self.tokenizer.decode([token]) for token in ids)
        stream = DecodeStream(skip_special_tokens=False)
        return tuple(stream.step(self.tokenizer.backend_tokenizer, token) or "" for token in ids)

    def is_templated(self, prompt: Prompt) -> bool:
        return self.has_template and not (prompt.verbatim or prompt.plain)

    def _format(self, prompt: Prompt) -> ChatTemplate | PlainFormat:
        if prompt.pictures:
            if not self.pictures:
                name = self.tokenizer.name_or_path
                raise UsageError(f"{name} cannot be shown a picture: {self.blindness}.")
            self.pictures.note(prompt.pictures)
        return self.template if self.template and self.is_templated(prompt) else self._plain

    def _text(self, ids: Tokens, hidden: Collection[int] = ()) -> str:
        """Decodes a turn, without its stop token and the `hidden` ones."""
        body = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        shown = [token for token in self.shortened(body) if token not in hidden]
        text = self.tokenizer.decode(shown, clean_up_tokenization_spaces=False)
        ending = self.template and self.template.ending
        return text.removesuffix(ending.lead) if ending and ending.token is None else text

    def _end_text(self, end: int | None) -> str:
        return "" if end is None else self.tokenizer.convert_ids_to_tokens(end) or ""

    def _encode(self, text: str) -> Tokens:
        return self.pictures.encode(text, self._tokenise) if self.pictures else self._tokenise(text)

    def _tokenise(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def encode_after(self, before: str, text: str) -> Tokens:
        """Tokenises `text` in context, unless a token would then straddle the boundary."""
        # No token reaches across a special one, so what precedes the last stop has no say.
        stops = (before.rfind(self._specials[n]) for n in self.stop_ids & self._specials.keys())
        before = before[max([0, *stops]) :]
        if before != (known := self._last_before)[0]:  # It is the same for most rows.
            self._last_before = known = before, self._encode(before)
        start, whole = known[1], self._encode(before + text)
        in_context = whole[: len(start)] == start
        return self._checked(whole[len(start) :] if in_context else self._encode(text))

    def _checked(self, ids: Tokens) -> Tokens:
        """Refuses an id past the embedding, which tensor parallelism would embed as zeros."""
        if self._embedding_rows and (last := max(ids, default=0)) >= self._embedding_rows:
            raise UsageError(
                f"the token {self.tokenizer.convert_ids_to_tokens(last)!r} has the id {last}, and "
                f"the embedding of {self.tokenizer.name_or_path} has only {self._embedding_rows} "
                "rows. Call resize_token_embeddings(len(tokenizer)) on the model, and save it."
            )
        return ids


def _masked_example(ids: Tokens, mask: tuple[bool, ...]) -> Example:
    first = max(mask.index(True), 1)  # nothing predicts a text's first token
    return Example(ids[:first], (Continuation(ids[first:], mask[first:]),))
