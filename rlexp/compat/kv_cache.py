"""The key-value cache as released, whose sequences all start and grow together."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rlexp.kernels.transfer import Indices, to_device
from rlexp.modeling.attention import Attend, Layer, additive_mask, masked_attention


class KVCache:
    """A key-value cache with one slot per sequence.

    Prompts are left-padded to end in the same column, so all slots grow in step. The live sequences
    are always the first slots, so that attention reads a plain slice.
    """

    def __init__(
        self, prompt_lengths: Sequence[int], new_tokens: int, device: torch.device
    ) -> None:
        self._length = max(prompt_lengths)  # columns in use
        self._shape = len(prompt_lengths), self._length + new_tokens
        self._starts = self._length - to_device(prompt_lengths, device)
        self._layers: dict[nn.Module, list[Tensor]] = {}  # [slots, kv heads, columns, head_dim]
        self._mask: Tensor | None = None

    def recording(self, attend: Attend, first_slot: int, rows: Sequence[Indices]) -> Attend:
        """Wraps a prefill so that its `rows[i]` become the prompt of slot `first_slot + i`."""
        width = max(map(len, rows))
        padded = np.stack([np.pad(prompt, (width - len(prompt), 0)) for prompt in rows])
        index = to_device(padded, self._starts.device)
        slots = slice(first_slot, first_slot + len(rows))
        columns = slice(self._length - width, self._length)

        def record(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            for store, new in zip(self._stores(layer, key, value), (key, value), strict=True):
                store[slots, :, columns] = new[index].transpose(1, 2)
            return attend(layer, query, key, value)

        return record

    def keep(self, slots: Sequence[int]) -> list[int]:
        """Drops all other slots. Returns, for each new slot, the old one that it continues."""
        count, staying = len(slots), set(slots)
        holes = [slot for slot in range(count) if slot not in staying]
        movers = [slot for slot in slots if slot >= count]
        if holes:
            to, source = to_device([holes, movers], self._starts.device)
            self._starts[to] = self._starts[source]
            for stores in self._layers.values():
                for store in stores:
                    store[to, :, : self._length] = store[source, :, : self._length]
        self._starts = self._starts[:count]
        moved = dict(zip(holes, movers, strict=True))
        return [moved.get(slot, slot) for slot in range(count)]

    def advance(self) -> Tensor:
        """Opens a column for each live sequence's next token, and returns their positions."""
        self._length += 1
        self._mask = None
        return self._length - 1 - self._starts

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attention for one new token per live sequence."""
        if self._mask is None:
            columns = torch.arange(self._length, device=query.device)
            self._mask = additive_mask(columns >= self._starts[:, None, None, None], query.dtype)
        first = max(0, self._length - layer.window) if layer.window else 0
        stores = self._stores(layer, key, value)
        keys, values = (store[: len(query), :, first : self._length] for store in stores)
        keys[:, :, -1], values[:, :, -1] = key, value
        # The query heads of one kv head pose as a sequence, which reads that head only once.
        query = query.unflatten(1, (key.shape[1], -1))
        # CUDA's kernel needs an aligned mask, and `contiguous` would not copy a slice of one row.
        mask = self._mask[..., first:].clone() if first else self._mask
        return masked_attention(layer, query, keys, values, mask).flatten(1, 2)

    def _stores(self, layer: Layer, *like: Tensor) -> list[Tensor]:
        if layer.module not in self._layers:
            slots, columns = self._shape
            stores = [t.new_zeros(slots, t.shape[1], columns, t.shape[2]) for t in like]
            self._layers[layer.module] = stores
        return self._layers[layer.module]
