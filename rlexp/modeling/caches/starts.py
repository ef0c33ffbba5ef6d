"""Finds the cached sequence from which a new prompt can take its start."""

import bisect
from collections.abc import Mapping, Sequence

import numpy as np

from rlexp.batching.packing import shared_length
from rlexp.types import Tokens

_FEWEST = 32  # tokens that are worth a pass of their own for the rest


class FedTokens:
    """The tokens that the cache holds of each sequence, as bytes, which sort quickly."""

    def __init__(self) -> None:
        self._fed: dict[int, bytearray] = {}

    def update(self, whole: Mapping[int, Tokens], one_more: Mapping[int, int]) -> None:
        self._fed |= {sequence: _as_bytes(ids) for sequence, ids in whole.items()}
        for sequence, token in one_more.items():
            self._fed[sequence] += _as_bytes((token,))

    def forget(self, sequence: int) -> None:
        self._fed.pop(sequence, None)

    def lenders(self, prompts: Sequence[Tokens]) -> list[tuple[int, int] | None]:
        """Returns, for each prompt, the sequence that has most of its start, and how many tokens.

        One that shares more with another of the prompts gets None, as a pack computes that once.
        """
        if not self._fed:
            return [None] * len(prompts)
        held = sorted((fed, sequence) for sequence, fed in self._fed.items())
        wanted = [(_as_bytes(ids), index) for index, ids in enumerate(prompts)]
        peers, found = sorted(wanted), list[tuple[int, int] | None]()
        for (ids, index), prompt in zip(wanted, prompts, strict=True):
            length, sequence = _closest(held, ids)
            among_peers, _ = _closest([peer for peer in peers if peer[1] != index], ids)
            is_worth_it = length >= max(_FEWEST, among_peers)
            # The last token is fed anew, for its logits.
            found.append((sequence, min(length, len(prompt) - 1)) if is_worth_it else None)
        return found


def _closest(ordered: Sequence[tuple[bytearray, int]], ids: bytearray) -> tuple[int, int]:
    """Returns the longest start that any has in common with `ids`, and that one's number."""
    place, tokens = bisect.bisect(ordered, (ids, 0)), np.frombuffer(ids, np.int64)
    neighbours = ordered[max(place - 1, 0) : place + 1]
    shared = ((shared_length(np.frombuffer(b, np.int64), tokens), n) for b, n in neighbours)
    return max(shared, default=(0, 0))


def _as_bytes(ids: Tokens) -> bytearray:
    return bytearray(np.array(ids, np.int64).data)
