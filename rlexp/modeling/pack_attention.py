"""Attention within a pack. Each segment gathers the keys that it sees, so cost is linear in the
number of continuations, where one mask over the whole pack would be quadratic."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from rlexp.batching.packing import Segment, rows_of
from rlexp.kernels.transfer import to_device
from rlexp.modeling.attention import additive_mask, masked_attention
from rlexp.modeling.bands import Bands
from rlexp.modeling.inputs import Layer

# A bucket may pad its scores by a tenth, plus about what one more kernel call would cost.
_PADDING_FACTOR, _PADDING_ALLOWANCE = 1.1, 4096
BAND = 192  # queries; the fewest that torch's CPU kernel still takes in blocks of 64
# torch 2.11 takes grouped heads without being told, and has no such argument.
_GROUPED: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


@dataclass(frozen=True, eq=False)
class Ahead:
    """The rows that see later ones too, as a picture's tokens do in some models."""

    counts: ndarray  # for each of this rank's rows, how many of the next rows it sees
    only_in_windows: bool

    def applies(self, window: int | None) -> bool:
        return bool(window) or not self.only_in_windows

    def of_rows(self, rows: ndarray) -> "Ahead":
        """Takes some rows. Those past the end are padding."""
        return replace(self, counts=np.append(self.counts, 0).take(rows, mode="clip"))


class PackAttention:
    def __init__(
        self, segments: Sequence[Segment], device: torch.device, ahead: Ahead | None = None
    ) -> None:
        self._segments, self._device, self._ahead = segments, device, ahead

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.kernel:
            return layer.kernel.packed(layer, query, key, value, self._bands)
        # Latent attention has narrower values than keys, which no fused kernel takes.
        if (lacking := query.shape[-1] - value.shape[-1]) > 0:
            return self(layer, query, key, F.pad(value, (0, lacking)))[..., :-lacking]
        if self._ahead and self._ahead.applies(layer.window):
            return self._looking_ahead(layer, query, key, value)
        kernel = self._flash if flash_applies(layer, query, value) else self._padded
        return kernel(layer, query, key, value)

    @cached_property
    def _bands(self) -> Bands:
        return Bands(self._segments, self._device, self._ahead)

    @cached_property
    def _flash(self) -> "_Flash":
        return _Flash(self._segments, self._device)

    @cached_property
    def _padded(self) -> "_Padded":
        return _Padded(self._segments, self._device)

    @cached_property
    def _looking_ahead(self) -> "_Padded":
        return _Padded(self._segments, self._device, self._ahead)


def flash_applies(layer: Layer, query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype == torch.bfloat16
        and layer.softcap is layer.sinks is None
        and width == value.shape[-1] <= 256
        and width % 8 == 0
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


class _Flash:
    """Attends with one variable-length FlashAttention call, which needs no mask or padding."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._visible = to_device(np.concatenate([s.key_rows for s in segments]), device)
        lengths = [len(s.rows) for s in segments], [s.end_position for s in segments]
        self._longest = max(lengths[0]), max(lengths[1])
        bounds = [[0, *itertools.accumulate(each)] for each in lengths]
        self._bounds = to_device(bounds, device, torch.int32)

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # The kernel aligns the last query with the last key, so context keys count as earlier.
        output = varlen_attn(
            query,
            key.index_select(0, self._visible),
            value.index_select(0, self._visible),
            self._bounds[0],
            self._bounds[1],
            *self._longest,
            scale=layer.scale,
            window_size=(layer.window - 1 if layer.window else -1, 0),
            **_GROUPED,
        )
        assert isinstance(output, Tensor)
        return output


class _Padded:
    """Attends in padded batches, each of which holds segments of similar size."""

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, ahead: Ahead | None = None
    ) -> None:
        self._buckets = []
        rows, places, offset = [], [], 0  # where each row lands among the padded outputs
        for bucket in _similar(segments):
            self._buckets.append(_Bucket(bucket, device, ahead))
            for segment in bucket:
                rows.append(segment.local_rows)
                places.append(range(offset, offset + len(segment.rows)))
                offset += len(bucket[0].rows)
        self._sources = to_device(rows_of(places)[rows_of(rows).argsort()], device)

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        outputs = [bucket(layer, query, key, value) for bucket in self._buckets]
        return torch.cat(outputs).index_select(0, self._sources)


class _Bucket:
    def __init__(
        self, segments: Sequence[Segment], device: torch.device, ahead: Ahead | None
    ) -> None:
        def padded(rows: Sequence[ndarray]) -> Tensor:
            # Repeating the last entry leaves no query without a key, and the mask hides the rest.
            columns = np.arange(max(map(len, rows)))
            return to_device(np.stack([row.take(columns, mode="clip") for row in rows]), device)

        self._queries = padded([rows_of([s.local_rows]) for s in segments])
        keys = [s.key_rows for s in segments]
        reaches = positions = [np.arange(s.first_position, s.end_position) for s in segments]
        if ahead:  # A context-parallel rank's segment may end inside a picture.
            counts = [ahead.counts[s.local_rows] for s in segments]
            reaches = list(map(np.add, positions, counts))
            beyond = (s.rows.stop + np.arange(n[-1]) for s, n in zip(segments, counts, strict=True))
            keys = list(map(np.append, keys, beyond))
        self._keys, self._positions = padded(keys), padded(positions)
        self._reaches = padded(reaches) if ahead else self._positions  # the last key that each sees
        self._masks: dict[int | None, Tensor] = {}  # by window; layers share them
        self._band_keys = [  # how many keys each band's last query sees
            1 + max(int(own[: start + BAND][-1]) for own in reaches)
            for start in range(0, len(segments[0].rows), BAND)
        ]

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.window not in self._masks:
            self._masks[layer.window] = additive_mask(self._visible(layer.window), query.dtype)
        batches = _take(query, self._queries), _take(key, self._keys), _take(value, self._keys)
        in_bands = len(self._band_keys) > 1 and _bands_apply(query)
        attend = self._in_bands if in_bands else masked_attention
        return attend(layer, *batches, self._masks[layer.window]).transpose(1, 2).flatten(0, 1)

    def _in_bands(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
    ) -> Tensor:
        """Gives each band of queries only the keys up to its own.

        The kernel computes every score that a mask hides, which is half of a long segment's.
        """
        bands = zip(query.split(BAND, 2), mask.split(BAND, 2), self._band_keys, strict=True)
        outputs = [
            masked_attention(layer, queries, key[:, :, :end], value[:, :, :end], rows[..., :end])
            for queries, rows, end in bands
        ]
        return torch.cat(outputs, 2)

    def _visible(self, window: int | None) -> Tensor:
        queries = self._positions[:, None, :, None]
        keys = torch.arange(self._keys.shape[1], device=queries.device)
        reached = keys <= self._reaches[:, None, :, None]
        return reached & (keys > queries - window) if window else reached


def _bands_apply(query: Tensor) -> bool:
    """Says whether attention is computed in bands.

    A key's gradient is added up over the bands, which is too coarse in bfloat16.
    """
    return query.is_cpu and query.dtype == torch.float32


def _take(flat: Tensor, rows: Tensor) -> Tensor:
    """Gathers rows of [tokens, heads, head_dim] into [segments, heads, length, head_dim]."""
    return flat.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2)


def _similar(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    """Groups segments of similar size into buckets, each with its longest segment first."""
    bucket: list[Segment] = []
    needed = keys = 0
    for segment in sorted(segments, key=lambda s: len(s.rows), reverse=True):
        scores = len(segment.rows) * segment.end_position
        if bucket:
            padded = (len(bucket) + 1) * len(bucket[0].rows) * max(keys, segment.end_position)
            if padded > _PADDING_FACTOR * (needed + scores) + _PADDING_ALLOWANCE:
                yield bucket
                bucket, needed, keys = [], 0, 0
        bucket.append(segment)
        needed += scores
        keys = max(keys, segment.end_position)
    yield bucket
