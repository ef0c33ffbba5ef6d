"""The three ways in which a decoded token attends to its sequence's pages.

A layer's keys, and its values, are a store of [pages, kv heads, tokens of a page, head_dim]. Each
way lays that out in memory as it needs.
"""

import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from rlexp.modeling.attention import additive_mask, masked_attention
from rlexp.modeling.inputs import Layer
from rlexp.modeling.pack_attention import flash_applies

PAGE = 32  # tokens
FLASH_PAGE = 256  # the fewest that FlashAttention 2 takes
_FLASH_READS_PAGES = (
    "block_table" in inspect.signature(varlen_attn).parameters and not torch.version.hip
)


def page_size(device_type: str, dtype: torch.dtype) -> int:
    return FLASH_PAGE if device_type == "cuda" and dtype == torch.bfloat16 else PAGE


@dataclass(frozen=True)
class Running:
    """The sequences of a decoding step."""

    tables: Tensor  # each one's pages, [sequences, pages]
    positions: Tensor  # of their new tokens
    lowest: int  # No position is below it.
    page: int

    def within(self, window: int | None, kv_heads: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Returns the blocks that some heads read, and the tokens in them that are visible.

        A block is one of a page's `count` heads. The shapes are [sequences, heads, pages] and
        [sequences, 1, pages x page].
        """
        first = max(0, self.lowest + 1 - window) // self.page if window else 0
        ends = first * self.page, self.tables.shape[1] * self.page
        back = self.positions[:, None, None] - torch.arange(*ends, device=kv_heads.device)
        visible = (back >= 0) & (back < window) if window else back >= 0
        return self.tables[:, None, first:] * count + kv_heads[:, None], visible


class Read(ABC):
    """One step's attention, for all layers with the same window and shapes."""

    @abstractmethod
    def __init__(self, running: Running, window: int | None, query: Tensor, key: Tensor) -> None:
        """Tensors are [sequences, heads, head_dim]."""

    @staticmethod
    def stores(key: Tensor, value: Tensor, pages: int, page: int) -> list[Tensor]:
        """Allocates a layer's stores. They have zeros, as no weight of 0 would cancel a NaN."""
        return [each.new_zeros(pages, each.shape[1], page, each.shape[2]) for each in (key, value)]

    @abstractmethod
    def __call__(self, layer: Layer, query: Tensor, keys: Tensor, values: Tensor) -> Tensor: ...


def read_for(layer: Layer, query: Tensor, value: Tensor) -> type[Read]:
    if query.is_cpu and not layer.kernel:
        return InBags
    return Flash if _FLASH_READS_PAGES and flash_applies(layer, query, value) else Gathered


class Flash(Read):
    """FlashAttention, which follows the tables itself."""

    def __init__(self, running: Running, window: int | None, query: Tensor, key: Tensor) -> None:
        self._tables, self._lengths = running.tables.int(), running.positions.int() + 1
        self._longest = running.tables.shape[1] * running.page
        self._queries = torch.arange(len(query) + 1, dtype=torch.int32, device=query.device)
        self._keys = self._queries * self._longest

    @staticmethod
    def stores(key: Tensor, value: Tensor, pages: int, page: int) -> list[Tensor]:
        return [t.new_zeros(pages, page, *t.shape[1:]).transpose(1, 2) for t in (key, value)]

    def __call__(self, layer: Layer, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        output = varlen_attn(
            query,
            keys.transpose(1, 2),
            values.transpose(1, 2),
            self._queries,
            self._keys,
            1,
            self._longest,
            scale=layer.scale,
            window_size=(layer.window - 1, 0) if layer.window else (-1, -1),
            enable_gqa=True,
            seqused_k=self._lengths,
            block_table=self._tables,
        )
        assert isinstance(output, Tensor)
        return output


class Gathered(Read):
    """Copies a layer's pages together, for the kernels that take plain tensors."""

    def __init__(self, running: Running, window: int | None, query: Tensor, key: Tensor) -> None:
        heads = torch.arange(key.shape[1], device=key.device)
        blocks, visible = running.within(window, heads, len(heads))
        self._blocks, self._mask = blocks, additive_mask(visible[:, None], query.dtype)

    def __call__(self, layer: Layer, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Takes so many sequences at a time that the copy is no larger than the stores."""
        count, outputs = max(1, len(keys) // self._blocks.shape[-1]), []
        # The query heads of one kv head pose as a sequence, which reads that head only once.
        query = query.unflatten(1, (keys.shape[1], -1))
        parts = (each.split(count) for each in (query, self._blocks, self._mask))
        for own, blocks, mask in zip(*parts, strict=True):
            key, value = (
                store.flatten(0, 1)
                .index_select(0, blocks.flatten())
                .view(*own.shape[:2], mask.shape[-1], -1)
                for store in (keys, values)
            )
            outputs.append(masked_attention(layer, own, key, value, mask))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).flatten(1, 2)


class InBags(Read):
    """Reads pages in place on a CPU, in float32.

    torch's CPU attention makes two small matrix products for each head of each sequence, and reads
    memory at a quarter of its speed. Both products are weighted sums of a table's rows, which is
    what `embedding_bag` computes, from rows in any place:

        scores of a page = sum over d of  query[d] x keys[page, d, :]
        output           = sum over t of  weight[t] x values[t, :]
    """

    def __init__(self, running: Running, window: int | None, query: Tensor, key: Tensor) -> None:
        (_, heads, width), kv_heads, page = query.shape, key.shape[1], running.page
        own_heads = torch.arange(heads) // (heads // kv_heads)
        blocks, visible = running.within(window, own_heads, kv_heads)
        self._keys = _Bags(blocks[..., None] * width + torch.arange(width))
        self._values = _Bags((blocks[..., None] * page + torch.arange(page)).flatten(2))
        self._mask = additive_mask(visible, torch.float32)

    @staticmethod
    def stores(key: Tensor, value: Tensor, pages: int, page: int) -> list[Tensor]:
        keys = torch.zeros(pages, *key.shape[1:], page).mT
        return [keys, torch.zeros(pages, value.shape[1], page, value.shape[2])]

    def __call__(self, layer: Layer, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        scores = self._keys.sums(keys.mT, query.float()[:, :, None]).flatten(2)
        if layer.softcap is None:
            scores = torch.add(self._mask, scores, alpha=layer.scale)
        else:
            capped = scores.mul_(layer.scale / layer.softcap).tanh_()
            scores = torch.add(self._mask, capped, alpha=layer.softcap)
        if layer.sinks is None:
            weights = scores.softmax(-1)
        else:
            sinks = layer.sinks[:, None].expand(len(scores), -1, 1)
            weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        return self._values.sums(values, weights).to(query.dtype)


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
