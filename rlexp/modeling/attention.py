"""The attention function that rlexp registers with transformers.

A model's forward pass hands it the keyword `attend`, which knows how the flat row of tokens is
laid out: as a pack, or as one new token for each sequence in a cache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

IMPLEMENTATION = "rlexp"


@dataclass(frozen=True)
class Layer:
    """One attention layer, with the settings that affect its attention scores."""

    module: nn.Module
    scale: float
    softcap: float | None
    window: int | None  # a query sees this many positions, its own included
    kernel: Callable[..., Tensor] | None = None  # in place of `masked_attention`


class Attend(Protocol):
    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attends. Tensors are [tokens, heads, head_dim]; key and value may have fewer heads."""


@dataclass(frozen=True)
class PassInputs:
    """All that one pass through the layers is given, in training and in decoding alike."""

    ids: Tensor  # [rows]
    positions: Tensor  # [rows]
    attend: Attend  # It knows which rows see which.
    received: Tensor | None = None  # the previous pipeline stage's output, [rows, width]


def masked_attention(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> Tensor:
    """Tensors are [batch, heads, length, head_dim], and `mask` is added to the scores."""
    if layer.kernel:
        return layer.kernel(layer, query, key, value, mask)
    if layer.softcap is None:
        group = query.shape[1] // key.shape[1]
        if group > 1 and not query.is_cpu:
            # On CUDA, the only kernel for both a mask and grouped heads keeps all scores.
            key, value, group = *(t.repeat_interleave(group, 1) for t in (key, value)), 1
        return F.scaled_dot_product_attention(
            query, key, value, mask, scale=layer.scale, enable_gqa=group > 1
        )
    if query.requires_grad:  # keeps the scores, which are quadratic in length, out of memory
        return checkpoint(_softcapped, layer, query, key, value, mask, use_reentrant=False)
    return _softcapped(layer, query, key, value, mask)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _softcapped(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    assert layer.softcap is not None
    query = query.unflatten(1, (key.shape[1], -1))  # [batch, kv heads, group, length, head_dim]
    scores = (query @ key[:, :, None].mT).float() * (layer.scale / layer.softcap)
    weights = (scores.tanh() * layer.softcap + mask[:, :, None]).softmax(-1)
    return (weights.to(value.dtype) @ value[:, :, None]).flatten(1, 2)


def _attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head_dim]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    attend: Attend,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    **_: Any,  # a model that needs more than these fails the probe, and never gets here again
) -> tuple[Tensor, None]:
    layer = Layer(module, scaling or query.shape[-1] ** -0.5, softcap, sliding_window)
    # Under autocast the rotary embedding leaves queries and keys in float32.
    query, key, value = (t[0].transpose(0, 1).to(value.dtype) for t in (query, key, value))
    heads = query.shape[1]
    before, after = getattr(module, "head_padding", (0, 0))
    if before or after:
        query = F.pad(query, (0, 0, before, after))
    return attend(layer, query, key, value)[None, :, before : before + heads], None


AttentionInterface.register(IMPLEMENTATION, _attention)
