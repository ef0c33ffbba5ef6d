"""Splits a batch into micro-batches, and assigns those to data-parallel replicas.

The unit of assignment is a chunk: consecutive sequences of one example, as a range of their
indices in the batch. It costs its prompt's tokens plus its own, less those that one is known to
share with the one before it. The plan reads only lengths.
"""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rlexp.batching.batch import Batch
from rlexp.config.schema import DEFAULT_PASS_TOKENS
from rlexp.types import Continuation, Example

Chunks = list[range]  # the chunks of one micro-batch

_CPU_PASS_TOKENS = 768  # A CPU gains no speed from more, and needs more memory.
_CPU_LONE_TOKENS = 1024  # An update's only pass is not held beside the gradients of an earlier one.
_CPU_PASS_TOKENS_WITH_TOWER = 256  # The tower takes most of the time, so small passes cost little.


@dataclass(frozen=True)
class MicroBatch:
    """The input of one forward pass."""

    batch: Batch
    # Every pass gathers weights from all replicas, so one that has run out must still take part.
    is_filler: bool = False


@dataclass(frozen=True)
class Batching:
    """A model's rules for forming micro-batches, which the driver applies."""

    max_tokens: int  # a chunk that cannot be split may exceed it
    replicas: int = 1
    min_count: int = 1  # micro-batches get smaller where there would be too few for a pipeline
    fixed: bool = False  # whether the micro-batches are the same whatever `replicas` is
    stretch: int = 0  # a long prompt's chunk may grow to this, since each chunk repeats the prompt
    lone_tokens: int = 0  # a replica's share of up to so many is one micro-batch

    @classmethod
    def on(cls, device: str, max_tokens: int | None, *, pictures: bool = False) -> "Batching":
        """Returns the rules for `train.micro_batch_tokens`, where None suits the device."""
        if max_tokens or device != "cpu":
            return cls(max_tokens or DEFAULT_PASS_TOKENS)
        if pictures:
            return cls(_CPU_PASS_TOKENS_WITH_TOWER, stretch=DEFAULT_PASS_TOKENS)
        return cls(_CPU_PASS_TOKENS, stretch=DEFAULT_PASS_TOKENS, lone_tokens=_CPU_LONE_TOKENS)

    def pass_tokens(self, share: int) -> int:
        """Returns the tokens to which micro-batches are filled, for a replica's share."""
        return max(self.max_tokens, share) if share <= self.lone_tokens else self.max_tokens

    def chunk_tokens(self, prompt: int) -> int:
        """Returns the most tokens of a chunk with such a prompt, which is best a third at most."""
        return max(self.max_tokens, min(3 * prompt, self.stretch))

    def plan(self, batch: Batch, examples: Sequence[int], *, split: bool) -> list[list[Chunks]]:
        """Returns each replica's micro-batches: equally many, with about equally many tokens.

        `split` lets one example's sequences go to different micro-batches. An empty micro-batch
        stands for a filler.
        """
        chunks = [batch.groups[example] for example in examples]
        if split:
            limits = (self.chunk_tokens(_longest_start(batch, chunk)) for chunk in chunks)
            pairs = zip(chunks, limits, strict=True)
            chunks = [piece for chunk, limit in pairs for piece in cut(batch, chunk, limit)]
        if self.fixed:
            return _evened(self._fixed_plans(batch, chunks))
        if split:
            choices = chunks, _spread_remainder(chunks, self.replicas)
            chunks = min(choices, key=lambda choice: _largest_load(batch, choice, self.replicas))

        costs, plans = [_cost(batch, chunk) for chunk in chunks], []
        for assigned in balance(costs, self.replicas):
            own = [costs[index] for index in assigned]
            budget = min(self.pass_tokens(sum(own)), -(-sum(own) // self.min_count))
            passes = fill(own, budget)
            plans.append([[chunks[assigned[index]] for index in each] for each in passes])
        return _evened(plans)

    def _fixed_plans(self, batch: Batch, chunks: Chunks) -> list[list[Chunks]]:
        """Forms the micro-batches first, at least two if it can, and then deals them out."""
        costs = [_cost(batch, chunk) for chunk in chunks]
        passes = balance(costs, max(len(fill(costs, self.max_tokens)), min(len(costs), 2)))
        loads = [sum(costs[index] for index in each) for each in passes]
        return [
            [[chunks[index] for index in passes[number]] for number in assigned]
            for assigned in balance(loads, self.replicas)
        ]


def _evened(plans: list[list[Chunks]]) -> list[list[Chunks]]:
    return [plan + [[]] * (max(map(len, plans)) - len(plan)) for plan in plans]


def micro_batch(batch: Batch, chunks: Chunks, *, split: bool) -> MicroBatch:
    """Builds the micro-batch for one entry of a plan, or a filler if the entry is empty."""
    if chunks:
        return MicroBatch(batch.take(chunks))
    # A model that cannot be packed makes one pass for each sequence, and a filler needs as many.
    width = 1 if split else len(batch.groups[0])
    return MicroBatch(Batch.of([Example((0,), (Continuation((0,)),) * width)]), is_filler=True)


def balance(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Returns the indices that each rank gets, in order.

    This is longest-processing-time scheduling: items go in order of falling cost, each to the rank
    with the smallest load so far.
    """
    loads, assigned = [(0, rank) for rank in range(ranks)], [list[int]() for _ in range(ranks)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + costs[index], rank))
        assigned[rank].append(index)
    return [sorted(indices) for indices in assigned]


def fill(costs: Sequence[int], budget: int, savings: Sequence[int] = ()) -> list[list[int]]:
    """Puts items into bins in order, and starts a new bin where the next would pass the budget.

    An item costs so much less as `savings` says, unless it is its bin's first.
    """
    bins: list[list[int]] = []
    room = 0
    for index, (cost, saved) in enumerate(itertools.zip_longest(costs, savings, fillvalue=0)):
        if not bins or cost - saved > room:
            bins.append([])
            room, saved = budget, 0
        bins[-1].append(index)
        room -= cost - saved
    return bins


def cut(batch: Batch, chunk: range, max_tokens: int) -> Iterator[range]:
    """Cuts a chunk between its sequences, so that each piece fits along with the prompt."""
    room = max_tokens - _prompt_length(batch, chunk)
    lengths = batch.lengths[chunk.start : chunk.stop].tolist()
    for piece in fill(lengths, room, _shared(batch, chunk)):
        yield chunk[piece[0] : piece[-1] + 1]


def _cost(batch: Batch, chunk: range) -> int:
    tokens = batch.tokens_of(chunk)
    return (
        _prompt_length(batch, chunk) + tokens.stop - tokens.start - sum(_shared(batch, chunk)[1:])
    )


def _longest_start(batch: Batch, chunk: range) -> int:
    """Returns the most tokens that a cut in this chunk would have computed twice."""
    return _prompt_length(batch, chunk) + max(_shared(batch, chunk), default=0)


def _prompt_length(batch: Batch, chunk: range) -> int:
    return int(batch.prompt_lengths[batch.example_of[chunk.start]])


def _shared(batch: Batch, chunk: range) -> list[int]:
    shared = batch.shared_lengths
    return [] if shared is None else shared[chunk.start : chunk.stop].tolist()


def _spread_remainder(chunks: Chunks, replicas: int) -> Chunks:
    """Splits the chunks that do not divide evenly among the replicas, a piece per replica."""
    whole = len(chunks) - len(chunks) % replicas
    pieces = []
    for chunk in chunks[whole:]:
        size = -(-len(chunk) // replicas)
        pieces += [chunk[start : start + size] for start in range(0, len(chunk), size)]
    return chunks[:whole] + pieces


def _largest_load(batch: Batch, chunks: Chunks, replicas: int) -> int:
    costs = [_cost(batch, chunk) for chunk in chunks]
    return max(sum(costs[index] for index in indices) for indices in balance(costs, replicas))
