"""Context parallelism: each rank computes some of a pack's tokens, and sees the keys of all."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlexp.data.packing import Pack, Segment
from rlexp.kernels.transfer import to_device
from rlexp.modeling.attention import Attend, Layer
from rlexp.modeling.pack_attention import PackAttention
from rlexp.parallel.collectives import gather_rows
from rlexp.parallel.groups import Group


@dataclass(frozen=True)
class Portion:
    """A rank's part of a pack."""

    ids: list[int]
    positions: list[int]
    attend: Attend
    scored: list[int]  # which of the pack's targets its rows predict
    predicting_rows: list[int]  # for each of those, counted within this portion


def portion_of(tokens: Pack, group: Group, device: torch.device) -> Portion:
    if group.size == 1:
        attend = PackAttention(tokens.segments, device)
        everything = list(range(len(tokens.targets)))
        return Portion(tokens.ids, tokens.positions, attend, everything, tokens.predicting_rows)

    count = len(tokens.ids)
    padding = range(count, portion_size(count, group.size) * group.size)
    ids, positions = tokens.ids + [0] * len(padding), [*tokens.positions, *range(len(padding))]
    rows, segments = list[int](), []
    for chunk in _chunks(padding.stop, group.rank, group.size):
        for segment in (*tokens.segments, Segment(padding, ())):
            start, stop = max(segment.rows.start, chunk.start), min(segment.rows.stop, chunk.stop)
            if start < stop:
                context = (*segment.context, range(segment.rows.start, start))
                segments.append(Segment(range(start, stop), context, shift=start - len(rows)))
                rows += range(start, stop)
    local = {row: index for index, row in enumerate(rows)}
    scored = [index for index, row in enumerate(tokens.predicting_rows) if row in local]
    return Portion(
        [ids[row] for row in rows],
        [positions[row] for row in rows],
        _Gathering(PackAttention(segments, device), padding.stop, group, device),
        scored,
        [local[tokens.predicting_rows[index]] for index in scored],
    )


def portion_size(count: int, ranks: int) -> int:
    return count if ranks == 1 else 2 * -(-count // (2 * ranks))


def portion_rows(count: int, rank: int, ranks: int) -> list[int]:
    """Which of a pack's rows a rank computes. Those from `count` up are padding."""
    if ranks == 1:
        return list(range(count))
    chunks = _chunks(portion_size(count, ranks) * ranks, rank, ranks)
    return [row for chunk in chunks for row in chunk]


def _chunks(count: int, rank: int, ranks: int) -> list[range]:
    """An early chunk and a late one, since late tokens have more to attend to."""
    size = count // (2 * ranks)
    return [range(index * size, (index + 1) * size) for index in (rank, 2 * ranks - 1 - rank)]


class _Gathering:
    def __init__(self, attend: Attend, count: int, group: Group, device: torch.device) -> None:
        self._attend, self._group = attend, group
        rows = [row for rank in range(group.size) for row in portion_rows(count, rank, group.size)]
        self._order = to_device(rows, device).argsort()

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        both = gather_rows(torch.cat([key, value], -1), self._group).index_select(0, self._order)
        return self._attend(layer, query, *both.split([key.shape[-1], value.shape[-1]], -1))
