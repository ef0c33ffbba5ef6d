"""Decides when each turn enters the built-in generator's cache."""

import itertools
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from rlexp.generation.session import TurnRequest
from rlexp.modeling.decoder import Decoder

_GROWTH = 256  # An open-ended context gets room in multiples of so many tokens: whole pages.
_PADDING = 8  # A step pads its sequences to the longest, up to so many times the cache's tokens.


class _Claim(NamedTuple):
    tokens: int  # that a context may come to have, in whole pages
    shared: int  # those of them that its group has in common
    group: int


def _claimed(claims: Collection[_Claim]) -> int:
    shared = {each.group: each.shared for each in claims}
    return sum(shared.values()) + sum(each.tokens - each.shared for each in claims)


class AdmissionQueue:
    """A context holds room for all its tokens, from its first turn to its end.

    The longest go first, so that a rollout ends with short ones. Neighbours with one prompt enter
    together and share its prefill and its room, unless they alone are more than the cache holds.

    An open-ended context loses its room between two turns if another turn needs it, since agents
    that each held some and waited for more would wait for ever.
    """

    def __init__(
        self, decoder: Decoder, cache_tokens: int, max_sequences: int, new_tokens: int
    ) -> None:
        """`new_tokens` is the most that any other context adds to its first prompt."""
        self._decoder, self._new_tokens = decoder, new_tokens
        self._cache_tokens, self._max_sequences = cache_tokens, max_sequences
        self._held: dict[int, _Claim] = {}  # by context
        self._idle: dict[int, None] = {}  # open-ended ones between turns, the longest idle first
        self._resumed: list[TurnRequest] = []
        self._waiting: list[list[TurnRequest]] = []

    def add(self, turns: Sequence[TurnRequest]) -> None:
        self._resumed += filter(self._has_room, turns)
        others = itertools.filterfalse(self._has_room, turns)
        self._waiting += [list(same) for _, same in itertools.groupby(others, lambda t: t.prompt)]
        self._waiting.sort(key=lambda group: self._extent(group[0]), reverse=True)

    def finish(self, turns: Sequence[TurnRequest]) -> None:
        self._idle |= {turn.context: None for turn in turns if turn.is_open_ended}
        self.release(turn.context for turn in turns if turn.is_last)

    def release(self, contexts: Iterable[int]) -> None:
        """Frees the room of those contexts that have some."""
        released = [context for context in contexts if self._held.pop(context, None)]
        self._leave_idle(released)
        self._decoder.drop(released)

    def admit(self) -> list[TurnRequest]:
        """Returns the turns that start now, and reserves their room in the cache."""
        resumed, self._resumed, entered = self._resumed, [], list[TurnRequest]()
        self._leave_idle(turn.context for turn in resumed)
        while self._waiting and self._make_room(claims := self._claims(self._waiting[0])):
            group, size = self._waiting[0], len(claims)
            entered += group[:size]
            self._held |= claims
            self._leave_idle(claims)
            self._waiting[:1] = [group[size:]] if group[size:] else []
        if entered:
            self._decoder.reserve(_claimed(self._held.values()), max(self._held.values()).tokens)
        return resumed + entered

    def _claims(self, group: Sequence[TurnRequest]) -> dict[int, _Claim]:
        """Returns the claims of as many of a group's turns as an empty cache holds."""
        page, first = self._decoder.page, group[0]
        # An open-ended context may have its pages already, from an earlier turn.
        shared = len(first.prompt) // page * page if page and not first.is_open_ended else 0
        claims = [_Claim(self._extent(turn), shared, first.context) for turn in group]
        size = bisect_left(range(1, len(group) + 1), True, key=lambda n: not self._fits(claims[:n]))
        return {turn.context: claim for turn, claim in zip(group, claims[:size], strict=False)}

    def _fits(self, claims: Collection[_Claim]) -> bool:
        return len(claims) == 1 or (
            len(claims) <= self._max_sequences
            and _claimed(claims) <= self._cache_tokens
            and len(claims) * max(claims).tokens <= _PADDING * self._cache_tokens
        )

    def _has_room(self, turn: TurnRequest) -> bool:
        claim = self._held.get(turn.context)
        return claim is not None and (not turn.is_open_ended or self._extent(turn) <= claim.tokens)

    def _make_room(self, entering: dict[int, _Claim]) -> bool:
        """Evicts as many idle contexts as these need, or returns False if there are too few."""
        claims, evicted = self._held | entering, []
        idle = (context for context in self._idle if context not in entering)
        while not self._fits(claims.values()):
            if (context := next(idle, None)) is None:
                return False
            evicted.append(context)
            del claims[context]
        self.release(evicted)
        return True

    def _leave_idle(self, contexts: Iterable[int]) -> None:
        for context in contexts:
            self._idle.pop(context, None)

    def _extent(self, turn: TurnRequest) -> int:
        if turn.is_open_ended:
            tokens, unit = len(turn.prompt) + turn.max_tokens, _GROWTH
        else:
            tokens, unit = len(turn.prompt) + self._new_tokens, self._decoder.page or 1
        return -(-tokens // unit) * unit
