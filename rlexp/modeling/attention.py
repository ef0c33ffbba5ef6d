"""The attention function that rlexp registers with transformers.

It hands the work to the current pass, which knows how the flat row of tokens is laid out.
"""

import sys
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from rlexp.modeling.inputs import Layer, current_pass

IMPLEMENTATION = "rlexp"
_FEW_QUERIES = 192


def masked_attention(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> Tensor:
    """Tensors are [batch, heads, length, head_dim], and `mask` is added to the scores."""
    if layer.kernel:
        return layer.kernel.masked(layer, query, key, value, mask)
    if layer.sinks is not None:
        return _with_sinks(layer, query, key, value, mask)
    if layer.softcap is None:
        if query.is_cpu and query.dtype == torch.bfloat16 and query.shape[2] < _FEW_QUERIES:
            return _InFloat32.apply(query, key, value, mask, layer.scale)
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


class _InFloat32(torch.autograd.Function):
    """torch's CPU kernel, which for few queries is up to three times as slow in bfloat16.

    What it keeps for the backward pass stays in 16 bits.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        (query, key, value, mask), ctx.scale = arguments[:4], arguments[4]
        output, totals = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query.float(), key.float(), value.float(), attn_mask=mask.float(), scale=ctx.scale
        )
        ctx.save_for_backward(query, key, value, output := output.to(query.dtype), totals, mask)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, mask = (each.float() for each in (*grads, *ctx.saved_tensors))
        found = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, 0.0, False, attn_mask=mask, scale=ctx.scale
        )
        return *found, None, None


def _with_sinks(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Adds one key with no value, and a feature through which it gets the sink's score.

    A fused kernel can then do the work, which a mask that needs a gradient would rule out.
    """
    assert layer.sinks is not None
    width, (heads, length) = value.shape[-1], query.shape[1:3]
    sinks = layer.sinks.view(heads, -1, 1).to(query.dtype) / layer.scale
    query = F.pad(torch.cat([query, sinks.expand(len(query), heads, length, 1)], -1), (0, 7))
    key, value = (F.pad(each, (0, 8, 1, 0)) for each in (key, value))  # CUDA takes multiples of 8.
    key[:, :, 0, -8] = 1
    plain = replace(layer, sinks=None)
    return masked_attention(plain, query, key, value, F.pad(mask, (1, 0)))[..., :width]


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
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # the sinks
    **others: Any,
) -> tuple[Tensor, None]:
    for name, given in others.items():
        # A short trial may not show its effect, as where sparse attention keeps all of a few keys.
        if isinstance(given, Tensor) and name != "position_ids":
            raise TypeError(f"its attention takes {name}, which a pack cannot follow")
    inputs = current_pass()
    assert inputs is not None and inputs.attend is not None
    # Under autocast the rotary embedding leaves queries and keys in float32.
    query, key, value = (t[0].transpose(0, 1).to(value.dtype) for t in (query, key, value))
    heads = query.shape[1]
    before, after = share.padding if (share := getattr(module, "head_share", None)) else (0, 0)
    if before or after:
        query = F.pad(query, (0, 0, before, after))
        s_aux = None if s_aux is None else F.pad(s_aux, (before, after))
    window = others["sliding_window"] if "sliding_window" in others else _stated_window(module)
    layer = Layer(module, scaling or query.shape[-1] ** -0.5, softcap, window, sinks=s_aux)
    return inputs.attend(layer, query, key, value)[None, :, before : before + heads], None


def _stated_window(module: Any) -> int | None:
    """Returns the window of a model that tells only its own masks of it."""
    if not hasattr(sys.modules[type(module).__module__], "create_sliding_window_causal_mask"):
        return None
    kinds = getattr(module.config, "layer_types", None)
    is_sliding = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if is_sliding else None


AttentionInterface.register(IMPLEMENTATION, _attention)
