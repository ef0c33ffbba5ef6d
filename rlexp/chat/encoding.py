"""Turns items into token ids that fit a length limit, one function for each kind of training."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rlexp.chat.episode_format import EpisodeFormat
from rlexp.chat.format import ChatFormat
from rlexp.chat.reasoning import CLOSE, field_of
from rlexp.chat.turns import Notes, Turn
from rlexp.datasets.items import Item, Prompt
from rlexp.datasets.messages import Message
from rlexp.datasets.rows import UnusableRowError
from rlexp.types import Continuation, Example, Tokens


@dataclass(frozen=True)
class Reader:
    """What is needed to tokenise for one model: its chat format and its length limit."""

    chat: ChatFormat
    max_length: int

    @cached_property
    def episodes(self) -> EpisodeFormat:
        return EpisodeFormat(self.chat)


@dataclass(frozen=True)
class Problem:
    item: Item
    ids: Tokens
    truncated: bool = False
    notes: Notes = frozenset()

    @property
    def examples(self) -> tuple[Example, ...]:
        return (Example(self.ids, ()),)


@dataclass(frozen=True)
class Replies:
    """A prompt with its replies, such as a pair's, tokenised for the policy and the reference."""

    policy: Example
    reference: Example
    truncated: bool
    notes: Notes = frozenset()
    rooms: tuple[int, int] = (0, 0)  # the tokens that each of the two takes after the prompt

    @property
    def examples(self) -> tuple[Example, ...]:
        return (self.policy,)

    def with_replies_of(self, other: "Replies") -> "Replies | None":
        """Puts another row's replies after this prompt, cut to fit.

        Returns None if the cut would leave the two models with different texts.
        """
        sides = other.policy.continuations, other.reference.continuations
        cut = [
            tuple(Continuation(c.ids[:room]) for c in side)
            for side, room in zip(sides, self.rooms, strict=True)
        ]
        is_cut = any(
            len(c.ids) > room for side, room in zip(sides, self.rooms, strict=True) for c in side
        )
        if is_cut and cut[0] != cut[1]:
            return None
        return Replies(
            Example(self.policy.prompt, cut[0]), Example(self.reference.prompt, cut[1]), is_cut
        )


@dataclass(frozen=True)
class Demonstration:
    examples: tuple[Example, ...]
    truncated: bool
    notes: Notes = frozenset()


def encode_problem(item: Item, policy: Reader, max_new_tokens: int) -> Problem:
    if item.prompt.has_environment:
        ids, notes = policy.episodes.prompt(item.prompt)
    else:
        shown, about_tools = policy.episodes.shown_item(item)
        ids, notes = policy.chat.prompt(shown.prompt)
        notes |= about_tools
    if len(ids) + max_new_tokens > policy.max_length:
        raise UnusableRowError("too long")
    return Problem(item, ids, notes=notes)


def encode_replies(item: Item, policy: Reader, reference: Reader) -> Replies:
    replies = _replies(item)
    sides = {reader: _Sides.of(reader, item) for reader in (policy, reference)}
    fitted = [_fit_reply(sides, index, reply) for index, reply in enumerate(replies)]

    def example(reader: Reader) -> Example:
        ids = [by_reader[reader] for by_reader, _ in fitted]
        if len(set(ids)) < len(ids):
            raise UnusableRowError("chosen equals rejected once tokenised and truncated")
        return Example(sides[reader].start, tuple(map(Continuation, ids)))

    notes = frozenset[str]().union(*(turn.notes for each in sides.values() for turn in each.turns))
    is_cut, rooms = any(cut for _, cut in fitted), (sides[policy].room, sides[reference].room)
    return Replies(example(policy), example(reference), is_cut, notes, rooms)


def encode_demonstration(item: Item, policy: Reader) -> Demonstration:
    item, about_tools = policy.episodes.shown_item(item)
    trained = policy.chat.trained_turns(item.prompt, item.turns or [])
    whole = tuple(policy.chat.sequences(item.prompt, trained))
    fitted = []
    for example in whole:
        (turns,), room = example.continuations, policy.max_length - len(example.prompt)
        if 0 < room < len(turns.ids) and min(turns.ids) < 0:  # A picture is whole or left out.
            room = max((i + 1 for i, on in enumerate(turns.mask[:room]) if on), default=0)
        if room > 0 and turns.ids:
            fitted.append(
                Example(example.prompt, (Continuation(turns.ids[:room], turns.mask[:room]),))
            )
    if not fitted:
        raise UnusableRowError("too long")
    notes = about_tools.union(*(turn.notes for turn in trained))
    return Demonstration(tuple(fitted), tuple(fitted) != whole, notes)


@dataclass(frozen=True)
class _Sides:
    """A row's replies and their shared prompt, as formatted for one model."""

    reader: Reader
    prompt: Prompt
    before: str
    start: Tokens
    turns: list[Turn]

    @classmethod
    def of(cls, reader: Reader, item: Item) -> "_Sides":
        item, about_tools = reader.episodes.shown_item(item)
        prompt = item.prompt
        turns = [reader.chat.turn(prompt, reply) for reply in _replies(item)]
        turns = [replace(turn, notes=turn.notes | about_tools) for turn in turns]
        # Where only one side reasons, a template may start the two differently.
        before = min((turn.before for turn in turns), key=len)
        return cls(reader, prompt, before, reader.chat.start_ids(prompt, before), turns)

    def ids(self, turn: Turn, *, ended: bool) -> Tokens:
        moved = replace(turn, before=self.before, text=turn.before[len(self.before) :] + turn.text)
        return self.reader.chat.turn_ids(self.prompt, moved, ended=ended)

    @property
    def room(self) -> int:
        return self.reader.max_length - len(self.start)

    def fits(self, ids: Tokens) -> bool:
        return len(ids) <= self.room


def _replies(item: Item) -> Sequence[Message]:
    return item.reply_messages or [{"role": "assistant", "content": r} for r in item.replies]


def _fit_reply(
    sides: Mapping[Reader, _Sides], index: int, reply: Message
) -> tuple[dict[Reader, Tokens], bool]:
    """Tokenises a reply for each model. An overlong one is cut as text, so all score the same.

    Also says whether the reply was cut. One that was gets no end token.
    """
    whole = {reader: each.ids(each.turns[index], ended=True) for reader, each in sides.items()}
    if all(sides[reader].fits(ids) for reader, ids in whole.items()):
        return whole, False
    # A template would close a thought or a call that is cut short, so those are cut as rendered.
    as_rendered = field_of(reply) or reply.get("tool_calls") or CLOSE in reply["content"]
    texts = {each.turns[index].text if as_rendered else reply["content"] for each in sides.values()}
    if len(texts) > 1:
        raise UnusableRowError("too long")
    (text,) = texts

    def cut_ids(each: _Sides, length: int) -> Tokens:
        if as_rendered:
            return each.ids(replace(each.turns[index], text=text[:length]), ended=False)
        turn = each.reader.chat.turn(each.prompt, reply | {"content": text[:length]})
        return each.ids(turn, ended=False)

    def overflows(length: int) -> bool:
        return not all(each.fits(cut_ids(each, length)) for each in sides.values())

    # Token counts only roughly grow with length, but bisection ends on a length that it saw fit.
    length = bisect.bisect_left(range(1, len(text) + 1), True, key=overflows)
    if not text[:length].strip():
        raise UnusableRowError("too long")
    return {reader: cut_ids(each, length) for reader, each in sides.items()}, True
