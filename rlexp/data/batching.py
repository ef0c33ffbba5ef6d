"""Divides a step's examples into micro-batches, and those among ranks."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from rlexp.types import Continuation, Example


@dataclass(frozen=True)
class MicroBatch:
    examples: list[Example]
    places: list[int]  # of its continuations among those that were dealt; none if it is a filler


def deal(
    examples: Sequence[Example], budget: int, *, split: bool, ranks: int = 1, at_least: int = 1
) -> list[list[MicroBatch]]:
    """Each rank's micro-batches: about equally many tokens, in exactly equally many passes.

    `at_least` asks for smaller ones where there would be too few to keep a pipeline busy.
    """
    parts = parts_of(examples, budget, split=split)
    if split:
        parts = min(parts, _evened(parts, ranks), key=partial(_heaviest, ranks))
    places: list[range] = []
    for part in parts:
        start = places[-1].stop if places else 0
        places.append(range(start, start + len(part.continuations)))

    hands = []
    for indices in balance([token_count(part) for part in parts], ranks):
        own, own_places = [parts[i] for i in indices], (places[i] for i in indices)
        size = min(budget, -(-sum(map(token_count, own)) // at_least))
        hands.append(
            [
                MicroBatch(batch, [place for _ in batch for place in next(own_places)])
                for batch in micro_batches(own, size, split=False)
            ]
        )
    # Every pass gathers weights from all ranks, so one that has run out must still take part.
    width = 1 if split or not parts else len(parts[0].continuations)
    filler = MicroBatch([Example((0,), (Continuation((0,)),) * width)], [])
    return [hand + [filler] * (max(map(len, hands)) - len(hand)) for hand in hands]


def balance(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Each rank's indices, in order. The dearest goes first, to the rank that has least."""
    loads, hands = [(0, rank) for rank in range(ranks)], [list[int]() for _ in range(ranks)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + costs[index], rank))
        hands[rank].append(index)
    return [sorted(hand) for hand in hands]


def micro_batches(examples: Sequence[Example], budget: int, *, split: bool) -> list[list[Example]]:
    """Fills batches of up to `budget` tokens in order. What cannot be split may exceed it."""
    batches: list[list[Example]] = []
    room = 0
    for part in parts_of(examples, budget, split=split):
        if token_count(part) > room:
            batches.append([])
            room = budget
        batches[-1].append(part)
        room -= token_count(part)
    return batches


def parts_of(examples: Sequence[Example], budget: int, *, split: bool) -> list[Example]:
    """Where `split` allows, an example over the budget is cut between its continuations."""
    return [part for each in examples for part in (_parts(each, budget) if split else [each])]


def token_count(example: Example) -> int:
    return len(example.prompt) + sum(len(c.ids) for c in example.continuations)


def _parts(example: Example, budget: int) -> Iterator[Example]:
    start, size = 0, len(example.prompt)
    for index, continuation in enumerate(example.continuations):
        if index > start and size + len(continuation.ids) > budget:
            yield replace(example, continuations=example.continuations[start:index])
            start, size = index, len(example.prompt)
        size += len(continuation.ids)
    yield replace(example, continuations=example.continuations[start:])


def _evened(parts: list[Example], ranks: int) -> list[Example]:
    """Cuts those that are left over, once each rank has equally many, into a piece for each."""
    whole = len(parts) - len(parts) % ranks
    pieces = []
    for part in parts[whole:]:
        size = -(-len(part.continuations) // ranks)
        starts = range(0, len(part.continuations), size)
        pieces += [replace(part, continuations=part.continuations[i : i + size]) for i in starts]
    return parts[:whole] + pieces


def _heaviest(ranks: int, parts: Sequence[Example]) -> int:
    costs = [token_count(part) for part in parts]
    return max(sum(costs[index] for index in hand) for hand in balance(costs, ranks))
