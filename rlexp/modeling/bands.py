"""A pack's queries in bands of consecutive rows, each with only the keys that it sees.

Attention that takes one band at a time needs memory in proportion to the length, not its square.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlexp.batching.packing import Segment, rows_of
from rlexp.kernels.transfer import to_device
from rlexp.modeling.attention import additive_mask

if TYPE_CHECKING:
    from rlexp.modeling.pack_attention import Ahead

BAND = 64  # queries; another value would give exact numerics other bits
_MOST_KEPT = 2048  # rows; a longer pack's masks are made anew for each layer


class Band(NamedTuple):
    rows: slice
    keys: slice | Tensor
    mask: Tensor  # [rows, keys], to add to the scores


class Bands:
    def __init__(
        self, segments: Sequence[Segment], device: torch.device, ahead: "Ahead | None" = None
    ) -> None:
        self._segments, self._device, self._ahead = segments, device, ahead
        self._starts = np.array([each.local_rows.start for each in segments])
        self._kept: dict[int | None, list[Band]] = {}  # by window; layers share them

    def within(self, window: int | None) -> Iterator[Band]:
        count = self._segments[-1].local_rows.stop
        bands = (self._band(range(n, min(n + BAND, count)), window) for n in range(0, count, BAND))
        if self._segments[-1].rows.stop > _MOST_KEPT:
            return bands
        if window not in self._kept:
            self._kept[window] = list(bands)
        return iter(self._kept[window])

    def _band(self, rows: range, window: int | None) -> Band:
        first, last = self._starts.searchsorted([rows[0], rows[-1]], side="right") - 1
        ahead = self._ahead if self._ahead and self._ahead.applies(window) else None
        # For each segment: its key rows, and each query's span among them.
        seen, bounds = list[np.ndarray](), list[np.ndarray]()
        for segment in self._segments[first : last + 1]:
            local = segment.local_rows
            own = np.arange(max(rows.start, local.start), min(rows.stop, local.stop))
            positions = own - local.start + segment.first_position
            stops = positions + 1 + (ahead.counts[own] if ahead else 0)
            starts = np.maximum(positions + 1 - window, 0) if window else 0 * positions
            beyond = range(
                segment.rows.stop, segment.rows.stop + stops.max() - segment.end_position
            )
            seen.append(rows_of([segment.key_rows, beyond])[starts[0] : stops.max()])
            bounds.append(np.stack([0 * own + len(bounds), starts - starts[0], stops - starts[0]]))
        keys = np.unique(np.concatenate(seen))
        places = np.full((len(seen), len(keys)), -1)
        for row, own_keys in zip(places, seen, strict=True):
            row[keys.searchsorted(own_keys)] = np.arange(len(own_keys))
        numbers, starts, stops = to_device(np.concatenate(bounds, 1), self._device)
        place = to_device(places, self._device)[numbers]
        visible = (place >= starts[:, None]) & (place < stops[:, None])
        is_run = keys[-1] - keys[0] + 1 == len(keys)
        index = slice(int(keys[0]), int(keys[-1]) + 1) if is_run else to_device(keys, self._device)
        return Band(slice(rows.start, rows.stop), index, additive_mask(visible, torch.float32))
