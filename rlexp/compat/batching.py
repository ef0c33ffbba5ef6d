"""Micro-batches and packs as released: made of examples and lists."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlexp.compat.records import as_examples
from rlexp.data.batch import Batch
from rlexp.data.micro_batches import Batching, cut, fill, micro_batch
from rlexp.data.packing import Segment, pack_batch
from rlexp.types import Example, continuations_of


@dataclass(frozen=True)
class MicroBatch:
    examples: list[Example]
    places: list[int]  # of its continuations among all; none if it is a filler


@dataclass(frozen=True)
class Pack:
    ids: list[int]
    positions: list[int]
    segments: list[Segment]
    prompt_rows: list[list[int]]
    predicting_rows: list[int]
    targets: list[int]


class SegmentRows:
    @property
    def visible(self: Any) -> list[int]:
        return self.key_rows.tolist()


def deal(
    examples: Sequence[Example], budget: int, *, split: bool, ranks: int = 1, at_least: int = 1
) -> list[list[MicroBatch]]:
    return micro_batches_by_rank(examples, Batching(budget, ranks, at_least), split=split)


def micro_batches_by_rank(
    examples: Sequence[Example], batching: Batching, *, split: bool
) -> list[list[MicroBatch]]:
    batch, continuations = Batch.of(examples), continuations_of(examples)

    def released(chunks: list[range]) -> MicroBatch:
        parts = [
            Example(examples[batch.example_of[c.start]].prompt, tuple(continuations[i] for i in c))
            for c in chunks
        ]
        parts = parts or as_examples(micro_batch(batch, chunks, split=split).batch)
        return MicroBatch(parts, [place for chunk in chunks for place in chunk])

    return [
        list(map(released, own)) for own in batching.plan(batch, range(len(batch)), split=split)
    ]


def micro_batches(examples: Sequence[Example], budget: int, *, split: bool) -> list[list[Example]]:
    parts = parts_of(examples, budget, split=split)
    return [[parts[i] for i in each] for each in fill(list(map(token_count, parts)), budget)]


def parts_of(examples: Sequence[Example], budget: int, *, split: bool) -> list[Example]:
    parts = []
    for example in examples:
        own = example.continuations
        pieces = cut(Batch.of([example]), range(len(own)), budget) if split and own else ()
        parts += [replace(example, continuations=own[p.start : p.stop]) for p in pieces] or [
            example
        ]
    return parts


def token_count(example: Example) -> int:
    return Batch.of([example]).token_count


def pack(examples: Sequence[Example]) -> Pack:
    batch = Batch.of(examples)
    packed = pack_batch(batch)
    return Pack(
        packed.ids.tolist(),
        packed.positions.tolist(),
        packed.segments,
        [rows.tolist() for rows in packed.prompt_rows],
        packed.predicting_rows.tolist(),
        batch.ids.tolist(),
    )
