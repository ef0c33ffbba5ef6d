"""Decides when each turn enters the built-in generator's cache."""

import itertools
from collections.abc import Iterable, Sequence

from rlexp.generation.session import TurnRequest
from rlexp.modeling.decoder import Decoder

_GROWTH = 256  # An open-ended context gets room in multiples of so many tokens.


class AdmissionQueue:
    """A context holds a slot from its first turn to its end. All slots are equally long.

    The longest go first, so that there are ever more slots. Neighbours with one prompt enter
    together and share its prefill, unless they alone are more than the cache holds.

    An open-ended context loses its slot between two turns if another turn needs it, since agents
    that each held one and waited for a second would wait for ever.
    """

    def __init__(
        self, decoder: Decoder, cache_tokens: int, max_sequences: int, new_tokens: int
    ) -> None:
        """`new_tokens` is the most that any other context adds to its first prompt."""
        self._decoder, self._new_tokens = decoder, new_tokens
        self._cache_tokens, self._max_sequences = cache_tokens, max_sequences
        self._held: dict[int, int] = {}  # the tokens that each context may come to have
        self._idle: dict[int, None] = {}  # open-ended ones between turns, the longest idle first
        self._resumed: list[TurnRequest] = []
        self._waiting: list[list[TurnRequest]] = []
        self._slots = self._columns = 0

    def add(self, turns: Sequence[TurnRequest]) -> None:
        self._resumed += filter(self._has_room, turns)
        others = itertools.filterfalse(self._has_room, turns)
        self._waiting += [list(same) for _, same in itertools.groupby(others, lambda t: t.prompt)]
        self._waiting.sort(key=lambda group: self._extent(group[0]), reverse=True)

    def finish(self, turns: Sequence[TurnRequest]) -> None:
        self._idle |= {turn.context: None for turn in turns if turn.is_open_ended}
        self.release(turn.context for turn in turns if turn.is_last)

    def release(self, contexts: Iterable[int]) -> None:
        """Frees the slots of those contexts that have one."""
        released = [context for context in contexts if self._held.pop(context, None)]
        self._leave_idle(released)
        self._decoder.drop(released)

    def admit(self) -> list[TurnRequest]:
        """Returns the turns that start now. It resizes the cache if they need another shape."""
        resumed, self._resumed, entered = self._resumed, [], list[TurnRequest]()
        self._leave_idle(turn.context for turn in resumed)
        columns = max(self._held.values(), default=0) if self._waiting else 0
        while self._waiting:
            group = self._waiting[0]
            wider = max(columns, *map(self._extent, group))
            size = min(len(group), self._capacity(wider))
            extents = {turn.context: self._extent(turn) for turn in group[:size]}
            if not self._make_room(extents, self._capacity(wider)):
                break
            entered, columns = entered + group[:size], wider
            self._held |= extents
            self._leave_idle(extents)
            self._waiting[:1] = [group[size:]] if group[size:] else []
        if entered and (len(self._held) > self._slots or columns > self._columns):
            slots = len(self._held) + sum(map(len, self._waiting))
            if entered[0].is_open_ended:  # They come one by one, and each resize copies the cache.
                slots = 1 << (slots - 1).bit_length()
            self._slots, self._columns = min(slots, self._capacity(columns)), columns
            self._decoder.resize(self._slots, self._columns)
        return resumed + entered

    def _has_room(self, turn: TurnRequest) -> bool:
        if turn.is_open_ended:
            return self._extent(turn) <= self._held.get(turn.context, 0)
        return turn.context in self._held

    def _make_room(self, entering: dict[int, int], capacity: int) -> bool:
        """Evicts as many idle contexts as these need, or returns False if there are too few."""
        excess = max(len(self._held.keys() | entering) - capacity, 0)
        idle = (context for context in self._idle if context not in entering)
        if has_room := len(evicted := list(itertools.islice(idle, excess))) == excess:
            self.release(evicted)
        return has_room

    def _leave_idle(self, contexts: Iterable[int]) -> None:
        for context in contexts:
            self._idle.pop(context, None)

    def _capacity(self, columns: int) -> int:
        return max(1, min(self._cache_tokens // columns, self._max_sequences))

    def _extent(self, turn: TurnRequest) -> int:
        if turn.is_open_ended:
            return -(-(len(turn.prompt) + turn.max_tokens) // _GROWTH) * _GROWTH
        return len(turn.prompt) + self._new_tokens
