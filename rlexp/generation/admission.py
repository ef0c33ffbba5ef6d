"""Decides when each turn enters the built-in generator's cache."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from rlexp.generation.session import TurnRequest


class AdmissionQueue:
    """An episode holds a slot from its first turn to its end. All slots are equally long.

    The longest go first, so that there are ever more slots. Neighbours with one prompt enter
    together and share its prefill, unless they alone are more than the cache holds.
    """

    def __init__(self, cache_tokens: int, max_sequences: int, new_tokens: int) -> None:
        """`new_tokens` is the most that an episode adds to its first prompt."""
        self._new_tokens = new_tokens
        self._cache_tokens, self._max_sequences = cache_tokens, max_sequences
        self._held: dict[int, int] = {}  # the tokens that each episode may come to have
        self._resumed: list[TurnRequest] = []
        self._waiting: list[list[TurnRequest]] = []
        self._slots = self._columns = 0

    def add(self, turns: Sequence[TurnRequest]) -> None:
        self._resumed += [turn for turn in turns if turn.episode in self._held]
        first = (turn for turn in turns if turn.episode not in self._held)
        self._waiting += [list(same) for _, same in itertools.groupby(first, lambda t: t.prompt)]
        self._waiting.sort(key=lambda group: self._extent(group[0]), reverse=True)

    def release(self, episodes: Iterable[int]) -> list[int]:
        """Frees the slots of those episodes that have one, and returns them."""
        return [episode for episode in episodes if self._held.pop(episode, None)]

    def admit(self, resize: Callable[[int, int], None]) -> list[TurnRequest]:
        """Returns the turns that start now. It calls `resize` if they need another shape."""
        admitted, self._resumed, before = self._resumed, [], len(self._held)
        columns = max(self._held.values(), default=0) if self._waiting else 0
        while self._waiting:
            group = self._waiting[0]
            wider = max(columns, self._extent(group[0]))
            size = min(len(group), self._capacity(wider))
            if len(self._held) + size > self._capacity(wider):
                break
            admitted, columns = admitted + group[:size], wider
            self._held |= {turn.episode: self._extent(turn) for turn in group[:size]}
            self._waiting[:1] = [group[size:]] if group[size:] else []
        if len(self._held) > before and (len(self._held) > self._slots or columns > self._columns):
            known = len(self._held) + sum(map(len, self._waiting))
            self._slots, self._columns = min(known, self._capacity(columns)), columns
            resize(self._slots, self._columns)
        return admitted

    def _capacity(self, columns: int) -> int:
        return max(1, min(self._cache_tokens // columns, self._max_sequences))

    def _extent(self, first: TurnRequest) -> int:
        return len(first.prompt) + self._new_tokens
