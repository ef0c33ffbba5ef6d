"""The key-value cache for float32 on a CPU: pages that sequences share, and that are read in place.

torch's CPU attention makes two small matrix products for each head of each sequence, and reads
memory at a quarter of its speed. Both products are weighted sums of a table's rows, which is what
`embedding_bag` computes, from rows in any place:

    scores of a page = sum over d of  query[d] x keys[page, d, :]
    output           = sum over t of  weight[t] x values[t, :]
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor, nn

from rlexp.batching.packing import rows_of
from rlexp.modeling.inputs import Attend, Layer

PAGE = 32  # tokens


def pages_apply(device_type: str, dtype: torch.dtype) -> bool:
    return device_type == "cpu" and dtype == torch.float32


class PagedCache:
    """Sequences that were prefilled from the same rows of a pack share those rows' full pages."""

    def __init__(self) -> None:
        self.lengths: dict[int, int] = {}  # by sequence
        self._tables: dict[int, list[int]] = {}  # each sequence's pages, in order
        self._users = Counter[int]()  # by page
        self._free: list[int] = []
        self._opened = self._capacity = self._limit = 0  # pages: ever used, allocated, and allowed
        self._layers: dict[nn.Module, list[Tensor]] = {}  # [pages, kv heads, PAGE, head_dim]

    def resize(self, slots: int, columns: int) -> None:
        """Sets the most that it grows to, which is the room for sequences that share nothing."""
        self._limit = max(self._limit, slots * _pages(columns))

    def drop(self, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            table = self._tables.pop(sequence)
            self._users.subtract(table)
            self._free += [page for page in table if not self._users[page]]
            del self.lengths[sequence]

    def copy(self, source: int, length: int, target: int) -> None:
        """Begins a new sequence with the first tokens of another, whose full pages it shares."""
        full, rest = divmod(length, PAGE)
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
        index = torch.from_numpy(np.concatenate(unshared))

        def record(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            seen = []
            for store, own in zip(self._stores(layer, key, value), (key, value), strict=True):
                store[pages, :, offsets] = own[index]
                seen.append(
                    torch.cat([store[old_pages, :, old_offsets], own]) if any(before) else own
                )
            return attend(layer, query, *seen)

        return record

    def advance(self, running: Collection[int]) -> tuple[list[int], Tensor]:
        """Opens a place for each one's next token. Returns them in order, and their positions."""
        order = list(running)
        positions = np.array([self.lengths[sequence] for sequence in order])
        tables = np.zeros((len(order), _pages(positions.max() + 1)), np.int64)
        for sequence, table in zip(order, tables, strict=True):
            self._grow(sequence, 1)
            table[: len(self._tables[sequence])] = self._tables[sequence]
        self._make_room()
        self._running, self._positions = torch.from_numpy(tables), torch.from_numpy(positions)
        self._newest = self._running[range(len(order)), positions // PAGE], self._positions % PAGE
        self._reads: dict[object, _Reads] = {}  # Layers of one shape share them.
        return order, self._positions

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attends from one new token per running sequence."""
        (keys, values), (pages, offsets) = self._stores(layer, key, value), self._newest
        keys[pages, :, offsets], values[pages, :, offsets] = key, value
        if (shape := (layer.window, query.shape, key.shape)) not in self._reads:
            self._reads[shape] = _Reads.of(self._running, self._positions, *shape)
        reads = self._reads[shape]
        scores = reads.keys.sums(keys.mT, query[:, :, None] * layer.scale).flatten(2)
        if layer.softcap is not None:
            scores.div_(layer.softcap).tanh_().mul_(layer.softcap)
        scores.masked_fill_(reads.hidden, -torch.inf)
        if layer.sinks is None:
            return reads.values.sums(values, scores.softmax(-1))
        scores = torch.cat([scores, layer.sinks[:, None].expand(len(scores), -1, 1)], -1)
        return reads.values.sums(values, scores.softmax(-1)[..., :-1])

    def _append(self, sequence: int, rows: ndarray, filled: dict[int, int]) -> range:
        """Gives a sequence pages for more rows. Returns the positions that no other has written.

        A pack is a prefix tree, so a row stands for all before it. `filled` maps the last row of
        each full page to that page.
        """
        ends = []
        if sequence not in self.lengths:
            ends = rows[PAGE - 1 :: PAGE].tolist()
            self._tables[sequence] = shared = [filled[row] for row in ends if row in filled]
            self._users.update(shared)
            self.lengths[sequence], rows = len(shared) * PAGE, rows[len(shared) * PAGE :]
        self._grow(sequence, len(rows))
        filled.update(zip(ends, self._tables[sequence], strict=False))
        return range(self.lengths[sequence] - len(rows), self.lengths[sequence])

    def _grow(self, sequence: int, tokens: int) -> None:
        self.lengths[sequence] += tokens
        table = self._tables[sequence]
        while len(table) * PAGE < self.lengths[sequence]:
            if not self._free:
                self._free.append(self._opened)
                self._opened += 1
            table.append(self._free.pop())
            self._users[table[-1]] += 1

    def _make_room(self) -> None:
        """Grows by half at a time. Spare pages cost memory, as the heap hands out used ones."""
        if self._opened <= self._capacity:
            return
        self._capacity = min(self._opened * 3 // 2, self._limit)
        for stores in self._layers.values():
            for number, old in enumerate(stores):
                shape = self._capacity, *old.shape[1:]
                stores[number] = old.new_empty_strided(shape, old.stride())
                stores[number][: len(old)] = old

    def _places(self, sequences: Sequence[int], spans: Sequence[range]) -> Tensor:
        """Returns the page and the offset of each token in the sequences' spans, [2, tokens]."""
        pairs = zip(sequences, spans, strict=True)
        pages = rows_of([np.take(self._tables[s], rows_of([span]) // PAGE) for s, span in pairs])
        return torch.from_numpy(np.stack([pages, rows_of(spans) % PAGE]))

    def _stores(self, layer: Layer, key: Tensor, value: Tensor) -> list[Tensor]:
        if layer.module not in self._layers:
            keys = key.new_empty(self._capacity, *key.shape[1:], PAGE).mT
            values = value.new_empty(self._capacity, value.shape[1], PAGE, value.shape[2])
            self._layers[layer.module] = [keys, values]
        return self._layers[layer.module]


class _Bags:
    """Lists of a table's rows, [..., rows in a bag]."""

    def __init__(self, rows: Tensor) -> None:
        self._shape, self._rows = rows.shape, rows.flatten()
        self._starts = torch.arange(0, rows.numel(), rows.shape[-1])

    def sums(self, table: Tensor, weights: Tensor) -> Tensor:
        """Returns each bag's weighted sum. The table's last dimension is a row."""
        flat = weights.expand(self._shape).flatten().contiguous()
        sums = F.embedding_bag(
            self._rows, table.flatten(0, -2), self._starts, mode="sum", per_sample_weights=flat
        )
        return sums.view(*self._shape[:-1], -1)


@dataclass(frozen=True)
class _Reads:
    """What each query head of each running sequence reads for one token."""

    keys: _Bags  # [sequences, heads, pages, head_dim]
    values: _Bags  # [sequences, heads, pages x PAGE]
    hidden: Tensor  # [sequences, 1, pages x PAGE]

    @classmethod
    def of(
        cls,
        tables: Tensor,
        positions: Tensor,
        window: int | None,
        query: torch.Size,
        key: torch.Size,
    ) -> "_Reads":
        first = max(0, int(positions.min()) + 1 - window) // PAGE if window else 0
        back = positions[:, None, None] - torch.arange(first * PAGE, tables.shape[1] * PAGE)
        hidden = (back < 0) | (back >= window) if window else back < 0
        (_, heads, width), kv_heads = query, key[1]
        own_head = torch.arange(heads)[:, None] // (heads // kv_heads)
        blocks = (tables[:, None, first:] * kv_heads + own_head)[..., None]
        values = (blocks * PAGE + torch.arange(PAGE)).flatten(2)
        # An unwritten place may hold a NaN, which no weight of 0 would cancel.
        values = values.where(back >= 0, values[..., :1])
        return cls(_Bags(blocks * width + torch.arange(width)), _Bags(values), hidden)


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE)
