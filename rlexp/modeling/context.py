"""Context parallelism: each rank computes some of a pack's rows, and sees the keys of all.

Rows are sharded in a zigzag. The pack is cut into 2 x ranks chunks, and rank r takes the r-th from
the front and the r-th from the back, since late rows have more keys to attend to.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from rlexp.batching.packing import PackedBatch, Segment, rows_of
from rlexp.kernels.transfer import to_device
from rlexp.modeling.attention import Attend, Layer
from rlexp.modeling.pack_attention import PackAttention
from rlexp.parallel.collectives import gather_rows
from rlexp.parallel.groups import Group


@dataclass(frozen=True, eq=False)
class ContextShard:
    """A rank's part of a pack. Without context parallelism it is the whole."""

    ids: ndarray
    positions: ndarray
    attend: Attend
    scored: ndarray  # the indices of the batch's tokens that its rows predict
    predicting_rows: ndarray  # for each of those, counted within this shard


def zigzag_shard(pack: PackedBatch, group: Group, device: torch.device) -> ContextShard:
    if group.size == 1:
        attend, scored = PackAttention(pack.segments, device), np.arange(len(pack.predicting_rows))
        return ContextShard(pack.ids, pack.positions, attend, scored, pack.predicting_rows)

    count = len(pack.ids)
    padding = range(count, shard_size(count, group.size) * group.size)
    segments, held = [], 0
    for chunk in _zigzag_chunks(padding.stop, group.rank, group.size):
        for segment in (*pack.segments, Segment(padding, ())):
            start, stop = max(segment.rows.start, chunk.start), min(segment.rows.stop, chunk.stop)
            if start < stop:
                context = (*segment.context, range(segment.rows.start, start))
                segments.append(Segment(range(start, stop), context, shift=start - held))
                held += stop - start
    rows = zigzag_rows(count, group.rank, group.size)
    (scored,) = np.isin(pack.predicting_rows, rows).nonzero()
    return ContextShard(
        np.pad(pack.ids, (0, len(padding)))[rows],
        np.concatenate([pack.positions, np.arange(len(padding))])[rows],
        _GatheringAttention(PackAttention(segments, device), padding.stop, group, device),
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


class _GatheringAttention:
    """Attends from this rank's queries to the keys and values of all ranks."""

    def __init__(self, attend: Attend, count: int, group: Group, device: torch.device) -> None:
        self._attend, self._group = attend, group
        rows = np.concatenate([zigzag_rows(count, rank, group.size) for rank in range(group.size)])
        self._order = to_device(rows.argsort(), device)

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        both = gather_rows(torch.cat([key, value], -1), self._group).index_select(0, self._order)
        return self._attend(layer, query, *both.split([key.shape[-1], value.shape[-1]], -1))
