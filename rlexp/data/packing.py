"""Lays examples out as one flat row of tokens in which nothing is computed twice."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass

from rlexp.types import Example, Tokens


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of a pack, and the earlier ones that they see."""

    rows: range
    context: tuple[range, ...]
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
    """A tree in a row: the start that all prompts share, each prompt's rest, its continuations."""

    ids: list[int]
    positions: list[int]
    segments: list[Segment]
    prompt_rows: list[list[int]]  # per example
    predicting_rows: list[int]  # per continuation token: the row whose logits predict it
    targets: list[int]  # per continuation token: its id


def pack(examples: Sequence[Example]) -> Pack:
    result = Pack([], [], [], [], [], [])

    def append(tokens: Tokens, *context: range) -> Segment:
        segment = Segment(range(len(result.ids), len(result.ids) + len(tokens)), context)
        if tokens:
            result.ids.extend(tokens)
            result.positions.extend(range(segment.first_position, segment.end_position))
            result.segments.append(segment)
        return segment

    common = tuple(os.path.commonprefix([example.prompt for example in examples]))
    root = append(common)
    for example in examples:
        prompt = append(example.prompt[len(common) :], root.rows)
        result.prompt_rows.append(prompt.visible)
        for continuation in example.continuations:
            # The one place where tokens are shifted. The last token predicts nothing.
            fed = append(continuation.ids[:-1], root.rows, prompt.rows)
            result.predicting_rows.extend([result.prompt_rows[-1][-1], *fed.rows])
            result.targets.extend(continuation.ids)
    return result
