"""The key-value cache for attention kernels that take plain tensors, as on a GPU."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from rlexp.batching.packing import rows_of
from rlexp.kernels.transfer import to_device
from rlexp.modeling.attention import additive_mask, masked_attention
from rlexp.modeling.inputs import Attend, Layer


class SlotCache:
    """A key-value cache with one slot per sequence, in which a token's column is its position.

    The running sequences are moved to the first slots, so that attention reads a plain slice. One
    that waits for a tool keeps a slot behind them.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._columns = device, 0
        self._holders: list[int | None] = []  # each slot's sequence
        self.lengths: dict[int, int] = {}  # by sequence
        self._layers: dict[nn.Module, list[Tensor]] = {}  # [slots, kv heads, columns, head_dim]

    def resize(self, slots: int, columns: int) -> None:
        """Keeps the sequences that it holds. It copies a layer at a time, to spare memory."""
        held = [slot for slot, holder in enumerate(self._holders) if holder is not None]
        width, index = max(self.lengths.values(), default=0), to_device(held, self._device)
        for stores in self._layers.values():
            for number, old in enumerate(stores):
                stores[number] = old.new_zeros(slots, old.shape[1], columns, old.shape[3])
                if held:
                    stores[number][: len(held), :, :width] = old[index, :, :width]
        self._holders = [self._holders[slot] for slot in held] + [None] * (slots - len(held))
        self._columns = columns

    def drop(self, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            self._holders[self._holders.index(sequence)] = None
            del self.lengths[sequence]

    def copy(self, source: int, length: int, target: int) -> None:
        """Begins a new sequence with the first tokens of another."""
        old, new = self._holders.index(source), self._holders.index(None)
        self._holders[new], self.lengths[target] = target, length
        for stores in self._layers.values():
            for store in stores:
                store[new, :, :length] = store[old, :, :length]

    def recording(
        self, attend: Attend, sequences: Sequence[int], rows: Sequence[ndarray]
    ) -> Attend:
        """Wraps a prefill so that its `rows[i]` are appended to `sequences[i]`.

        `attend` is given the keys that these sequences had before, in order, and then the new ones.
        """
        for sequence in sequences:
            if sequence not in self.lengths:
                self._holders[self._holders.index(None)], self.lengths[sequence] = sequence, 0
        before = [range(self.lengths[sequence]) for sequence in sequences]
        new = [range(len(old), len(old) + len(own)) for old, own in zip(before, rows, strict=True)]
        self.lengths |= {each: span.stop for each, span in zip(sequences, new, strict=True)}
        (old_slots, old_columns), (slots, columns) = (
            self._places(sequences, spans) for spans in (before, new)
        )
        index = to_device(np.concatenate(rows), self._device)

        def record(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            seen = []
            for store, own in zip(self._stores(layer, key, value), (key, value), strict=True):
                store[slots, :, columns] = own[index]
                seen.append(
                    torch.cat([store[old_slots, :, old_columns], own]) if any(before) else own
                )
            return attend(layer, query, *seen)

        return record

    def advance(self, running: Collection[int]) -> tuple[list[int], Tensor]:
        """Opens a column for each one's next token. Returns them by slot, and their positions."""
        order = self._bring_forward(running)
        positions = [self.lengths[sequence] for sequence in order]
        self.lengths |= {each: place + 1 for each, place in zip(order, positions, strict=True)}
        self._open(to_device(positions, self._device), min(positions), max(positions))
        return order, self._positions

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attends from one new token per running sequence."""
        lowest, highest = self._extent
        first = max(0, lowest + 1 - layer.window) if layer.window else 0
        if layer.window not in self._masks:
            columns = torch.arange(first, highest + 1, device=query.device)
            back = self._positions[:, None, None, None] - columns
            visible = (back >= 0) & (back < (layer.window or self._columns))
            self._masks[layer.window] = additive_mask(visible, query.dtype)
        stores = self._stores(layer, key, value)
        for store, new in zip(stores, (key, value), strict=True):
            store[self._slots, :, self._positions] = new
        keys, values = (store[: len(query), :, first : highest + 1] for store in stores)
        # The query heads of one kv head pose as a sequence, which reads that head only once.
        query = query.unflatten(1, (key.shape[1], -1))
        return masked_attention(layer, query, keys, values, self._masks[layer.window]).flatten(1, 2)

    def _open(self, positions: Tensor, lowest: int, highest: int) -> None:
        """Readies a pass over the first slots. The two bounds say which columns are read."""
        self._slots = torch.arange(len(positions), device=self._device)
        self._positions, self._extent = positions, (lowest, highest)
        self._masks: dict[int | None, Tensor] = {}  # by window; layers share them

    def _bring_forward(self, running: Collection[int]) -> list[int]:
        holders, count = self._holders, len(running)
        holes = [slot for slot in range(count) if holders[slot] not in running]
        if holes:
            movers = [slot for slot in range(count, len(holders)) if holders[slot] in running]
            moves = []  # as (to, from)
            for hole, mover in zip(holes, movers, strict=True):
                holders[hole], holders[mover] = holders[mover], holders[hole]
                moves.append((hole, mover))
                if holders[mover] is not None:
                    moves.append((mover, hole))
            to, source = to_device(np.array(moves).T.copy(), self._device)
            width = max(self.lengths.values())
            for stores in self._layers.values():
                for store in stores:
                    store[to, :, :width] = store[source, :, :width]
        return [holder for holder in holders[:count] if holder is not None]

    def _places(self, sequences: Sequence[int], spans: Sequence[range]) -> Tensor:
        """Returns the slot and the column of each token in the sequences' spans, [2, tokens]."""
        slots = np.repeat(list(map(self._holders.index, sequences)), list(map(len, spans)))
        return to_device(np.stack([slots, rows_of(spans)]), self._device)

    def _stores(self, layer: Layer, *like: Tensor) -> list[Tensor]:
        if layer.module not in self._layers:
            slots, columns = len(self._holders), self._columns
            stores = [t.new_zeros(slots, t.shape[1], columns, t.shape[2]) for t in like]
            self._layers[layer.module] = stores
        return self._layers[layer.module]
