"""Text to token ids and back, under one model's tokenizer and chat template."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream

from rlexp.data.forms import Prompt
from rlexp.data.messages import Conversation, Message
from rlexp.errors import UsageError
from rlexp.types import Continuation, Example, Tokens


class ChatFormat:
    def __init__(
        self,
        tokenizer: Any,
        end_ids: frozenset[int],
        *,
        use_template: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
        now: datetime | None = None,
    ) -> None:
        """`now` stops the clock for a template that writes today's date, as Llama 3.2's does."""
        self._tokenizer, self._template_kwargs = tokenizer, dict(template_kwargs or {})
        if now:
            self._template_kwargs["strftime_now"] = now.strftime
        self.has_template = use_template and bool(tokenizer.chat_template)
        self._end_of_text = tokenizer.eos_token_id
        if self._end_of_text is None:
            self._end_of_text = min(end_ids, default=None)
        self._end_of_turn = self._find_end_of_turn() if self.has_template else self._end_of_text
        self.stop_ids = frozenset(i for i in (*end_ids, self._end_of_turn) if i is not None)
        self.vocab_size = max(tokenizer.get_vocab().values()) + 1

    @property
    def writes_date(self) -> bool:
        chat, days = [{"role": "user", "content": "Hello"}], (datetime.min, datetime.max)
        texts = {
            self._render(chat, reply_follows=True, strftime_now=day.strftime)
            for day in (days if self.has_template else ())
        }
        return len(texts) > 1

    def prompt_ids(self, prompt: Prompt) -> Tokens:
        return self._encode_start(prompt, self._prompt_text(prompt))

    def reply_ids(self, prompt: Prompt, reply: Message, *, ended: bool = True) -> Tokens:
        """What the model would have to generate after `prompt_ids`, up to its stop token."""
        before = self._prompt_text(prompt)
        ids = self._encode_after(before, self._reply_text(prompt, before, reply))
        end = self._end_id(prompt)
        if not before and ids[:1] == self.prompt_ids(prompt):  # a whole text with its own BOS
            ids = ids[1:]
        return (*ids, end) if ended and end is not None and ids[-1:] != (end,) else ids

    def demonstration(self, prompt: Prompt, turns: Conversation) -> Iterator[Example]:
        """A conversation with the loss on its assistant turns.

        That is one sequence, unless the template rewrites earlier turns (Qwen3 drops their
        reasoning). Then a new one starts, so that each turn follows what it would in use.
        """
        text, ids, mask = "", (), ()  # type: str, Tokens, tuple[bool, ...]
        for index, turn in enumerate(turns):
            if turn["role"] != "assistant":
                continue
            history = replace(prompt, messages=prompt.messages + turns[:index])
            before = self._prompt_text(history)
            if ids and not before.startswith(text):
                yield _masked_example(ids, mask)
                ids, mask = (), ()
            gap = self._encode_after(text, before[len(text) :]) if ids else self.prompt_ids(history)
            reply = self.reply_ids(history, turn)
            ids, mask = ids + gap + reply, mask + (False,) * len(gap) + (True,) * len(reply)
            text = before + self._reply_text(history, before, turn) + self._end_text(history)
        yield _masked_example(ids, mask)

    def decode(self, ids: Tokens) -> str:
        """A completion's text, without its stop token."""
        body = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        return self._tokenizer.decode(list(body), skip_special_tokens=True)

    def spell(self, ids: Tokens) -> tuple[str, ...]:
        """The text that each token adds. A character of several tokens goes to the last."""
        if not self._tokenizer.is_fast:
            return tuple(self._tokenizer.decode([token]) for token in ids)
        stream = DecodeStream(skip_special_tokens=False)
        return tuple(stream.step(self._tokenizer.backend_tokenizer, token) or "" for token in ids)

    def _templated(self, prompt: Prompt) -> bool:
        return self.has_template and not prompt.verbatim

    def _end_id(self, prompt: Prompt) -> int | None:
        return self._end_of_turn if self._templated(prompt) else self._end_of_text

    def _end_text(self, prompt: Prompt) -> str:
        end = self._end_id(prompt)
        return "" if end is None else self._tokenizer.convert_ids_to_tokens(end)

    def _prompt_text(self, prompt: Prompt) -> str:
        if self._templated(prompt):
            return self._render(prompt.messages, reply_follows=True)
        # A prompt stored as a string runs straight into its reply, as in TRL.
        after = {
            "user": "\n\n" * prompt.conversational,
            "assistant": self._end_text(prompt) + "\n\n",
        }
        return "".join(m["content"] + after.get(m["role"], "\n\n") for m in prompt.messages)

    def _reply_text(self, prompt: Prompt, before: str, reply: Message) -> str:
        """The template may trim a reply, put a space before it, or spell out its tool calls."""
        if self._templated(prompt) and (end := self._end_text(prompt)):
            whole = self._render([*prompt.messages, reply], reply_follows=False)
            if whole.startswith(before) and end in whole[len(before) :]:
                return whole[len(before) :].rpartition(end)[0]
        return reply["content"]

    def _render(self, messages: Conversation, *, reply_follows: bool, **more: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=reply_follows,
                **self._template_kwargs | more,
            )
        except (TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise UsageError(
                f"the chat template of {self._tokenizer.name_or_path} refuses a conversation of "
                f"{roles}: {error}"
            ) from None

    def _encode(self, text: str) -> Tokens:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))

    def _encode_start(self, prompt: Prompt, text: str) -> Tokens:
        """A template writes its own BOS. Plain text gets one if the tokenizer would add it."""
        ids, bos = self._encode(text), self._tokenizer.bos_token_id
        if self._templated(prompt) or ids[:1] == (bos,):
            return ids
        return (bos, *ids) if self._tokenizer.encode("a")[:1] == [bos] else ids

    def _encode_after(self, before: str, text: str) -> Tokens:
        """Tokenises `text` in context, unless a token would then straddle the boundary."""
        start, whole = self._encode(before), self._encode(before + text)
        return whole[len(start) :] if whole[: len(start)] == start else self._encode(text)

    def _find_end_of_turn(self) -> int | None:
        """The added token that the template puts right after an assistant's words."""
        exchange = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "Marker"},
        ]
        after = self._render(exchange, reply_follows=False).rpartition("Marker")[2].lstrip()
        added = self._tokenizer.added_tokens_decoder
        ends = (i for i, token in added.items() if after.startswith(token.content))
        return max(ends, key=lambda i: len(added[i].content), default=self._end_of_text)


def _masked_example(ids: Tokens, mask: tuple[bool, ...]) -> Example:
    first = max(mask.index(True), 1)  # nothing predicts a text's first token
    return Example(ids[:first], (Continuation(ids[first:], mask[first:]),))
