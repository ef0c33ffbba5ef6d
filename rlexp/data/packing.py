"""Lays examples out as one flat row of tokens in which nothing is computed twice."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from rlexp.types import Example, Tokens

_ROOT = -1  # the row before every first token


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of a pack, and the earlier ones that they see."""

    rows: range
    context: tuple[Sequence[int], ...]
    shift: int = 0  # how many of the pack's earlier rows are on other context-parallel ranks

    @property
    def local_rows(self) -> range:
        return range(self.rows.start - self.shift, self.rows.stop - self.shift)

    @property
    def visible(self) -> list[int]:
        """The rows of the whole sequence so far. A row's index here is its position."""
        return list(itertools.chain(*self.context, self.rows))

    @property
    def first_position(self) -> int:
        return sum(map(len, self.context))

    @property
    def end_position(self) -> int:
        return self.first_position + len(self.rows)


@dataclass(frozen=True)
class Pack:
    """A tree in a row: sequences share their rows for as long as they have the same tokens."""

    ids: list[int]
    positions: list[int]
    segments: list[Segment]
    prompt_rows: list[list[int]]  # per example
    predicting_rows: list[int]  # per continuation token: the row whose logits predict it
    targets: list[int]  # per continuation token: its id


def pack(examples: Sequence[Example]) -> Pack:
    result = Pack([], [], [], [], [], [])
    following: dict[tuple[int, int], int] = {}  # a row and a token, to that token's row after it

    def extend(start: Sequence[int], tokens: Tokens) -> list[int]:
        """The rows of a sequence that goes on from `start` with `tokens`."""
        rows = [_ROOT, *start]
        for token in tokens:
            if (rows[-1], token) not in following:
                break
            rows.append(following[rows[-1], token])
        rest = tokens[len(rows) - 1 - len(start) :]
        segment = Segment(range(len(result.ids), len(result.ids) + len(rest)), (rows[1:],))
        if rest:
            result.ids.extend(rest)
            result.positions.extend(range(segment.first_position, segment.end_position))
            result.segments.append(segment)
            steps = zip([rows[-1], *segment.rows[:-1]], rest, strict=True)
            following.update(zip(steps, segment.rows, strict=True))
        return segment.visible

    for example in examples:
        prompt = extend((), example.prompt)
        result.prompt_rows.append(prompt)
        for continuation in example.continuations:
            # The one place where tokens are shifted. The last token predicts nothing.
            result.predicting_rows.extend(extend(prompt, continuation.ids[:-1])[len(prompt) - 1 :])
            result.targets.extend(continuation.ids)
    return result
