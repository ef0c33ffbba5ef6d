"""Attention in which a query's result depends only on the keys that it sees.

Its products are batches of small matrices, so they are taken in float64, of rounded vectors.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlexp.modeling.attention import additive_mask
from rlexp.modeling.bands import BAND, Bands
from rlexp.modeling.exact import functions
from rlexp.modeling.exact.fusion import Fused, unwatched, unwatched_backward
from rlexp.modeling.exact.parameters import plain
from rlexp.modeling.exact.sums import grid_total, rounded, shares, total
from rlexp.modeling.inputs import Attend, Layer
from rlexp.parallel.groups import Group, SingleGroup


@dataclass(frozen=True)
class ExactAttention:
    """Wraps a packed or cached attention function, and gives it the exact kernels."""

    attend: Attend
    tp: Group

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        layer = replace(
            layer, kernel=self, sinks=None if layer.sinks is None else plain(layer.sinks)
        )
        if not torch.is_grad_enabled():  # A cache keeps them rounded, so that happens only once.
            return self.attend(layer, query, *_prepared(key, value))
        common = getattr(layer.module, "qk_rope_head_dim", 0)
        key = _ForEachHead.apply(key, query.shape[1], layer.module, self.tp, common)
        value = _ForEachHead.apply(value, query.shape[1], layer.module, self.tp, 0)
        return self.attend(layer, query, key, value)

    @unwatched
    def masked(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
    ) -> Tensor:
        sinks = None if layer.sinks is None else layer.sinks.view(query.shape[1], -1, 1)
        return _attended(rounded(query, -1)[0], key, value, mask, sinks, layer.scale, layer.softcap)

    def packed(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, bands: Bands
    ) -> Tensor:
        return _InBands.apply(query, key, value, layer.sinks, layer, bands)


class TowerAttention(TorchFunctionMode):
    """Takes the place of torch's attention in a frozen vision tower."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func is F.scaled_dot_product_attention and not (kwargs or {}).get(
            "is_causal"
        )
        return (_among_patches if is_attention else func)(*args, **kwargs or {})


@unwatched
def _among_patches(
    query: Tensor,  # [batch, heads, patches, head_dim]
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    **_: Any,
) -> Tensor:
    mask = query.new_zeros(1, key.shape[2]) if attn_mask is None else attn_mask
    mask = mask.expand(*mask.shape[:-2], query.shape[2], -1)
    key, value = (_for_heads(each, query.shape[1], 1) for each in _prepared(key, value))
    outputs, scale = [], scale or query.shape[-1] ** -0.5
    for band, rows in zip(rounded(query, -1)[0].split(BAND, 2), mask.split(BAND, -2), strict=True):
        rows = rows if rows.is_floating_point() else additive_mask(rows, query.dtype)
        outputs.append(_attended(band, key, value, rows, None, scale, None))
    return torch.cat(outputs, 2)


class _ForEachHead(torch.autograd.Function):
    """Repeats keys or values for each query head, and sums those heads' gradients exactly.

    Where several ranks hold a head, its owner gets the whole gradient, and the others none. Latent
    attention gives all heads the same last `common` features, and the first head owns those.
    """

    @staticmethod
    def forward(ctx: Any, shared: Tensor, heads: int, block: Any, tp: Group, common: int) -> Tensor:
        share = getattr(block, "head_share", None)
        ctx.heads, ctx.common, ctx.cut = shared.shape[1], common, share and share.key_value
        ctx.group = tp if share else SingleGroup()
        return shared.repeat_interleave(heads // shared.shape[1], 1)

    @staticmethod
    @unwatched
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad, cut, group = grid_total(grads[0].unflatten(1, (ctx.heads, -1)), 2), ctx.cut, ctx.group
        if cut and cut.overlaps:
            whole = F.pad(grad, (0, 0, cut.held.start, cut.total - cut.held.stop))
            group.all_reduce(whole)[:, : cut.owned.start] = 0
            grad = whole[:, cut.held.start : cut.held.stop]
        if ctx.common:
            of_all = group.all_reduce((common := grad[..., -ctx.common :]).sum(1))
            common.zero_()[:, 0] = of_all * (group.rank == 0)
        return grad.float(), None, None, None, None


class _InBands(torch.autograd.Function):
    """Attends within a pack. The backward pass recomputes each band's scores."""

    @staticmethod
    @unwatched
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Any, layer: Layer, bands: Bands
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, sinks)
        ctx.layer, ctx.bands = layer, bands
        query, key, value = (each.transpose(0, 1) for each in (query, key, value))
        if key.dtype != torch.float64:
            key, value = _prepared(key, value)
        key, value = (_for_heads(each, len(query), 0) for each in (key, value))
        query, sinks = rounded(query, -1)[0], None if sinks is None else sinks.view(-1, 1, 1)
        outputs = [
            _attended(
                query[:, rows],
                key[:, keys],
                value[:, keys],
                mask,
                sinks,
                layer.scale,
                layer.softcap,
            )
            for rows, keys, mask in bands.within(layer.window)
        ]
        return torch.cat([each.transpose(0, 1) for each in outputs])

    @staticmethod
    @unwatched_backward
    def backward(ctx: Any, saved: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (*inputs, sinks), layer = saved, ctx.layer
        by_head = [each.transpose(0, 1) for each in (*inputs, grads[0])]
        (query, query_scales), (key, key_scales), (value, _), (grad, grad_scales) = (
            rounded(each, -1) for each in by_head
        )
        of_query, of_key, of_value = (each.new_zeros(each.shape) for each in by_head[:3])
        of_sinks = None if sinks is None else torch.zeros_like(sinks := sinks.view(-1, 1, 1))
        for rows, keys, mask in ctx.bands.within(layer.window):
            own, seen, given = query[:, rows], key[:, keys], grad[:, rows]
            products = own @ seen.mT, given @ value[:, keys].mT
            weights, scores, sunk = _score_gradients(
                *products, mask, sinks, layer.scale, layer.softcap
            )
            of_query[:, rows] = _shares(scores, key_scales[:, keys].mT, -1) @ seen
            of_key[:, keys] += (_shares(scores, query_scales[:, rows], -2).mT @ own).float()
            of_value[:, keys] += (_shares(weights, grad_scales[:, rows], -2).mT @ given).float()
            if of_sinks is not None:
                of_sinks += total(sunk, -2)
        by_row = (each.transpose(0, 1) for each in (of_query, of_key, of_value))
        return *by_row, None if of_sinks is None else of_sinks.flatten(), None, None


def _for_heads(shared: Tensor, heads: int, dim: int) -> Tensor:
    count = heads // shared.shape[dim]
    return shared if count == 1 else shared.repeat_interleave(count, dim)


def _attended(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """Takes rounded queries, and `_prepared` keys and values, [..., length, head_dim]."""
    scales = value[..., -1].unsqueeze(-2).float()
    return (
        _value_shares(query @ key.mT, scales, mask, sinks, scale, softcap) @ value[..., :-1]
    ).float()


def _weights(
    products: Tensor, mask: Tensor, sinks: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor | float]:
    """Returns the attention weights, the sinks' weights, and each score's slope in its product."""
    scores = products.float() * scale
    slope: Tensor | float = scale
    if softcap is not None:
        capped = functions.tanh(scores * (1 / softcap))
        scores, slope = capped * softcap, (1 - capped * capped) * scale
    largest = (scores := scores + mask).amax(-1, keepdim=True)
    largest = largest if sinks is None else largest.maximum(sinks)
    weights = functions.exp(scores - largest)
    sunk = torch.zeros_like(largest) if sinks is None else functions.exp(sinks - largest)
    inverse = 1 / (total(weights) + sunk)
    return weights * inverse, sunk * inverse, slope


@Fused
def _value_shares(products: Tensor, scales: Tensor, *settings: Any) -> Tensor:
    return shares(_weights(products, *settings)[0], scales, -1)


@Fused
def _score_gradients(products: Tensor, of_weights: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    """Returns the weights, and the gradients of the products and of each query's sink."""
    weights, sunk, slope = _weights(products, *settings)
    mean = total(weights * of_weights.float())
    return weights, weights * (of_weights.float() - mean) * slope, -sunk * mean


@Fused
def _rounded_pair(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    value, scales = rounded.plain(value, -1)
    return rounded.plain(key, -1)[0], torch.cat([value, scales.double()], -1)


@unwatched
def _prepared(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds keys and values. Each value gets its scale as one more feature."""
    return _rounded_pair(key, value)


_shares = Fused(shares)
