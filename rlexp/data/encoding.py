"""Turns items into token ids that fit a length limit, one function for each kind of training."""

import bisect
from dataclasses import dataclass

from rlexp.data.chat import ChatFormat
from rlexp.data.forms import Item, Prompt, UnusableRowError
from rlexp.types import Continuation, Example, Tokens


@dataclass(frozen=True)
class Reader:
    """A model, as far as tokenising for it goes."""

    chat: ChatFormat
    max_length: int


@dataclass(frozen=True)
class Problem:
    item: Item
    ids: Tokens
    truncated: bool = False


@dataclass(frozen=True)
class Pair:
    """The same text, tokenised for the policy and for the reference."""

    policy: Example
    reference: Example
    truncated: bool


@dataclass(frozen=True)
class Demonstration:
    examples: tuple[Example, ...]
    truncated: bool


def encode_problem(item: Item, policy: Reader, max_new_tokens: int) -> Problem:
    ids = policy.chat.prompt_ids(item.prompt)
    if len(ids) + max_new_tokens > policy.max_length:
        raise UnusableRowError("too long")
    return Problem(item, ids)


def encode_pair(item: Item, policy: Reader, reference: Reader) -> Pair:
    prompts = {reader: reader.chat.prompt_ids(item.prompt) for reader in (policy, reference)}
    rooms = {reader: reader.max_length - len(ids) for reader, ids in prompts.items()}
    replies = [_fit_reply(item.prompt, text, rooms) for text in item.replies]

    def example(reader: Reader) -> Example:
        ids = [_reply_ids(reader, item.prompt, text, ended=ended) for text, ended in replies]
        if ids[0] == ids[1]:
            raise UnusableRowError("chosen equals rejected once tokenised and truncated")
        return Example(prompts[reader], tuple(map(Continuation, ids)))

    return Pair(example(policy), example(reference), not all(ended for _, ended in replies))


def encode_demonstration(item: Item, policy: Reader) -> Demonstration:
    whole = tuple(policy.chat.demonstration(item.prompt, item.turns or []))
    fitted = []
    for example in whole:
        (turns,), room = example.continuations, policy.max_length - len(example.prompt)
        if room > 0 and turns.ids:
            fitted.append(
                Example(example.prompt, (Continuation(turns.ids[:room], turns.mask[:room]),))
            )
    if not fitted:
        raise UnusableRowError("too long")
    return Demonstration(tuple(fitted), tuple(fitted) != whole)


def _fit_reply(prompt: Prompt, text: str, rooms: dict[Reader, int]) -> tuple[str, bool]:
    """Cuts the text, not the tokens, so that every reader scores the same words.

    Also says whether the reply is whole. One that is not gets no end token.
    """

    def overflows(length: int, *, ended: bool = False) -> bool:
        return any(
            len(_reply_ids(reader, prompt, text[:length], ended=ended)) > room
            for reader, room in rooms.items()
        )

    if not overflows(len(text), ended=True):
        return text, True
    # Token counts only roughly grow with length, but bisection ends on a length that it saw fit.
    cut = text[: bisect.bisect_left(range(1, len(text) + 1), True, key=overflows)]
    if not cut.strip():
        raise UnusableRowError("too long")
    return cut, False


def _reply_ids(reader: Reader, prompt: Prompt, text: str, *, ended: bool) -> Tokens:
    return reader.chat.reply_ids(prompt, {"role": "assistant", "content": text}, ended=ended)
