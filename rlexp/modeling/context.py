"""Context parallelism: each rank computes some of a pack's rows, and sees the keys of all.

Rows are sharded in a zigzag. The pack is cut into 2 x ranks chunks, and rank r takes the r-th from
the front and the r-th from the back, since late rows have more keys to attend to.

A recurrence needs its rows in order, so there the ranks trade: each takes all rows of some heads.
Exact attention does so too.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from rlexp.batching.packing import PackedBatch, Segment, rows_of
from rlexp.kernels.transfer import to_device
from rlexp.modeling.inputs import Attend, Layer, Recurrence, Scan
from rlexp.modeling.pack_attention import Ahead, PackAttention
from rlexp.modeling.recurrent.pack_scan import PackScan
from rlexp.parallel.collectives import exchange, gather_rows
from rlexp.parallel.groups import Group


@dataclass(frozen=True, eq=False)
class ContextShard:
    """A rank's part of a pack. Without context parallelism it is the whole."""

    ids: ndarray
    positions: ndarray
    attend: Attend
    scan: Scan
    rows: ndarray  # of the pack; those past its end are padding
    scored: ndarray  # the indices of the batch's tokens that its rows predict
    predicting_rows: ndarray  # for each of those, counted within this shard


def zigzag_shard(
    pack: PackedBatch, group: Group, device: torch.device, ahead: Ahead | None = None
) -> ContextShard:
    mixers = PackAttention(pack.segments, device, ahead), PackScan(pack.segments, device)
    if group.size == 1:
        rows, scored = np.arange(len(pack.ids)), np.arange(len(pack.predicting_rows))
        return ContextShard(pack.ids, pack.positions, *mixers, rows, scored, pack.predicting_rows)

    count = len(pack.ids)
    padding = range(count, shard_size(count, group.size) * group.size)
    whole = [*pack.segments, Segment(padding, ())] if padding else pack.segments
    segments, held = [], 0
    for chunk in _zigzag_chunks(padding.stop, group.rank, group.size):
        for segment in whole:
            start, stop = max(segment.rows.start, chunk.start), min(segment.rows.stop, chunk.stop)
            if start < stop:
                context = (*segment.context, range(segment.rows.start, start))
                segments.append(Segment(range(start, stop), context, shift=start - held))
                held += stop - start
    by_rank = [zigzag_rows(count, rank, group.size) for rank in range(group.size)]
    rows, order = by_rank[group.rank], to_device(np.concatenate(by_rank).argsort(), device)
    (scored,) = np.isin(pack.predicting_rows, rows).nonzero()
    attend = PackAttention(segments, device, ahead and ahead.of_rows(rows))
    # Padding repeats the first row, so that it changes no largest value that a kernel scales by.
    sources = [np.where(each < count, each, 0) for each in by_rank]
    trade = _Trade(order[:count], to_device(np.concatenate(sources), device), group)
    return ContextShard(
        pack.ids[sources[group.rank]],
        pack.positions[..., sources[group.rank]],
        _GatheringAttention(attend, order, mixers[0], trade),
        _TradingScan(mixers[1], trade),
        rows,
        scored,
        rows.searchsorted(pack.predicting_rows[scored]),
    )


def shard_size(count: int, ranks: int) -> int:
    """Returns how many rows each rank computes, of a pack that has `count`."""
    return count if ranks == 1 else 2 * -(-count // (2 * ranks))


def zigzag_rows(count: int, rank: int, ranks: int) -> ndarray:
    """Returns the rows that a rank computes, in order. Those from `count` up are padding."""
    if ranks == 1:
        return np.arange(count)
    return rows_of(_zigzag_chunks(shard_size(count, ranks) * ranks, rank, ranks))


def _zigzag_chunks(count: int, rank: int, ranks: int) -> list[range]:
    size = count // (2 * ranks)
    return [range(index * size, (index + 1) * size) for index in (rank, 2 * ranks - 1 - rank)]


@dataclass(frozen=True)
class _Trade:
    """Runs a function on all of the pack's rows for some heads, between two all-to-alls."""

    order: Tensor  # where each of the pack's rows is among all ranks' rows
    sources: Tensor  # which of the pack's rows each of those is; padding repeats the first
    group: Group

    def __call__(self, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        group, (rows, heads) = self.group, inputs[0].shape[:2]
        counts = [rows] * group.size
        parts = (self._by_rank(each, heads).flatten(0, 1) for each in inputs)
        output = work(
            *(exchange(t, counts, counts, group).index_select(0, self.order) for t in parts)
        )
        output = exchange(output.index_select(0, self.sources), counts, counts, group)
        return output.unflatten(0, (group.size, rows)).transpose(0, 1).flatten(1, 2)[:, :heads]

    def own_part(self, weight: Tensor, heads: int) -> Tensor:
        """Returns this rank's part of a tensor of [heads, ...]."""
        return self._by_rank(weight[None], heads)[self.group.rank, 0]

    def _by_rank(self, values: Tensor, heads: int) -> Tensor:
        """Turns [rows, heads, ...] into [ranks, rows, heads of a rank, ...]."""
        values = values.repeat_interleave(heads // values.shape[1], 1)  # Groups share some.
        values = F.pad(values, (0, 0) * (values.ndim - 2) + (0, -heads % self.group.size))
        return values.unflatten(1, (self.group.size, -1)).transpose(0, 1)


@dataclass(frozen=True)
class _GatheringAttention:
    """Attends from this rank's queries to the keys and values of all ranks."""

    attend: Attend
    order: Tensor  # as a trade's, with the padding
    whole: Attend
    trade: _Trade

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.kernel:  # It rounds a key's gradient by bands of queries, so it needs them all.
            sinks = (
                None if layer.sinks is None else self.trade.own_part(layer.sinks, query.shape[1])
            )
            return self.trade(partial(self.whole, replace(layer, sinks=sinks)), query, key, value)
        both = gather_rows(torch.cat([key, value], -1), self.trade.group).index_select(
            0, self.order
        )
        return self.attend(layer, query, *both.split([key.shape[-1], value.shape[-1]], -1))


@dataclass(frozen=True)
class _TradingScan:
    """Scans the whole pack for this rank's share of the heads."""

    scan: Scan
    trade: _Trade

    def __call__(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        weights = [self.trade.own_part(each, inputs[0].shape[1]) for each in recurrence.weights]
        return self.trade(partial(self.scan, replace(recurrence, weights=weights)), *inputs)
