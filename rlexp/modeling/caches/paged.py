"""The key-value cache: pages of tokens, which sequences with the same start share."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from rlexp.batching.packing import rows_of
from rlexp.kernels.transfer import to_device
from rlexp.modeling.caches.reads import Read, Running, read_for
from rlexp.modeling.inputs import Attend, Layer


class PagedCache:
    """Sequences that were prefilled from the same rows of a pack share those rows' full pages."""

    def __init__(self, device: torch.device, page: int) -> None:
        self.page, self._device = page, device
        self.lengths: dict[int, int] = {}  # by sequence
        self._tables: dict[int, list[int]] = {}  # each sequence's pages, in order
        self._users = Counter[int]()  # by page
        self._free: list[int] = []
        self._opened = self._capacity = self._limit = 0  # pages: ever used, allocated, and needed
        self._layers: dict[nn.Module, list[Tensor]] = {}  # each one's stores of keys and values

    def reserve(self, tokens: int) -> None:
        """Says how far it may have to grow, so that it grows no further."""
        self._limit = max(self._limit, -(-tokens // self.page))

    def drop(self, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            table = self._tables.pop(sequence)
            self._users.subtract(table)
            self._free += [page for page in table if not self._users[page]]
            del self.lengths[sequence]

    def copy(self, source: int, length: int, target: int) -> None:
        """Begins a new sequence with the first tokens of another, whose full pages it shares."""
        full, rest = divmod(length, self.page)
        self._tables[target], self.lengths[target] = self._tables[source][:full], length - rest
        self._users.update(self._tables[target])
        if rest:
            self._grow(target, rest)
            self._make_room()
            for stores in self._layers.values():
                for store in stores:
                    store[self._tables[target][full]] = store[self._tables[source][full]]

    def recording(
        self, attend: Attend, sequences: Sequence[int], rows: Sequence[ndarray]
    ) -> Attend:
        """Wraps a prefill so that its `rows[i]` are appended to `sequences[i]`.

        `attend` is given the keys that these sequences had before, in order, and then the new ones.
        """
        before = [range(self.lengths.get(sequence, 0)) for sequence in sequences]
        filled: dict[int, int] = {}
        new = [self._append(each, own, filled) for each, own in zip(sequences, rows, strict=True)]
        self._make_room()
        (old_pages, old_offsets), (pages, offsets) = (
            self._places(sequences, spans) for spans in (before, new)
        )
        unshared = [own[len(own) - len(span) :] for own, span in zip(rows, new, strict=True)]
        index = to_device(np.concatenate(unshared), self._device)

        def record(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            seen, stores = [], self._stores(layer, query, key, value)
            for store, own in zip(stores, (key, value), strict=True):
                store[pages, :, offsets] = own[index].to(store.dtype)
                old = [store[old_pages, :, old_offsets].to(own.dtype)] if any(before) else []
                seen.append(torch.cat([*old, own]) if old else own)
            return attend(layer, query, *seen)

        return record

    def advance(self, running: Sequence[int]) -> Tensor:
        """Opens a place for each one's next token, and returns their positions."""
        positions = np.array([self.lengths[sequence] for sequence in running])
        tables = np.zeros((len(running), positions.max() // self.page + 1), np.int64)
        for sequence, table in zip(running, tables, strict=True):
            self._grow(sequence, 1)
            table[: len(self._tables[sequence])] = self._tables[sequence]
        self._make_room()
        pages, offsets = tables[range(len(tables)), positions // self.page], positions % self.page
        places = np.column_stack([positions, pages, offsets, tables])
        self._open(to_device(places, self._device), int(positions.min()))
        return self._running.positions

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attends from one new token per running sequence."""
        (keys, values), (pages, offsets) = self._stores(layer, query, key, value), self._newest
        keys[pages, :, offsets], values[pages, :, offsets] = key.to(keys), value.to(values)
        kind = read_for(layer, query, value)
        if (form := (kind, layer.window, query.shape, key.shape)) not in self._reads:
            self._reads[form] = kind(self._running, layer.window, query, key)
        return self._reads[form](layer, query, keys, values)

    def _open(self, places: Tensor, lowest: int) -> None:
        """Readies a step. A row has a new token's position, page and offset, and then its table."""
        self._step, self._newest = places, (places[:, 1], places[:, 2])
        self._running = Running(places[:, 3:], places[:, 0], lowest, self.page)
        self._reads: dict[object, Read] = {}

    def _append(self, sequence: int, rows: ndarray, filled: dict[int, int]) -> range:
        """Gives a sequence pages for more rows. Returns the positions that no other has written.

        A pack is a prefix tree, so a row stands for all before it. `filled` maps the last row of
        each full page to that page.
        """
        ends = []
        if sequence not in self.lengths:
            ends = rows[self.page - 1 :: self.page].tolist()
            self._tables[sequence] = shared = [filled[row] for row in ends if row in filled]
            self._users.update(shared)
            self.lengths[sequence] = len(shared) * self.page
            rows = rows[self.lengths[sequence] :]
        self._grow(sequence, len(rows))
        filled.update(zip(ends, self._tables[sequence], strict=False))
        return range(self.lengths[sequence] - len(rows), self.lengths[sequence])

    def _grow(self, sequence: int, tokens: int) -> None:
        self.lengths[sequence] += tokens
        table = self._tables[sequence]
        while len(table) * self.page < self.lengths[sequence]:
            if not self._free:
                self._free.append(self._opened)
                self._opened += 1
            table.append(self._free.pop())
            self._users[table[-1]] += 1

    def _make_room(self) -> None:
        """Grows by half at a time. Spare pages cost memory, as the heap hands out used ones."""
        if self._opened > self._capacity:
            self._allocate(max(self._opened, min(self._opened * 3 // 2, self._limit)))

    def _allocate(self, pages: int) -> None:
        """Keeps what it holds. It copies one store at a time, to spare memory."""
        self._capacity = pages
        for stores in self._layers.values():
            for number, old in enumerate(stores):
                stores[number] = old.new_empty_strided((pages, *old.shape[1:]), old.stride())
                stores[number][: len(old)], stores[number][len(old) :] = old, 0

    def _places(self, sequences: Sequence[int], spans: Sequence[range]) -> Tensor:
        """Returns the page and the offset of each token in the sequences' spans, [2, tokens]."""
        pages = [
            np.take(self._tables[sequence], rows_of([span]) // self.page)
            for sequence, span in zip(sequences, spans, strict=True)
        ]
        return to_device(np.stack([rows_of(pages), rows_of(spans) % self.page]), self._device)

    def _stores(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if layer.module not in self._layers:
            kind = read_for(layer, query, value)
            self._layers[layer.module] = kind.stores(key, value, self._capacity, self.page)
        return self._layers[layer.module]
