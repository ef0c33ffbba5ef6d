"""Attention in which a query's result depends only on the keys that it sees."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rlexp.modeling.exact.arithmetic import dot, mix, on_grid, rounded, total
from rlexp.modeling.inputs import Attend, Layer
from rlexp.parallel.cuts import Cut
from rlexp.parallel.groups import Group


@dataclass(frozen=True)
class ExactAttention:
    """Wraps a packed or cached attention function, and gives it the exact kernel."""

    attend: Attend
    longest: int  # the model's context: a bound on the keys that a cache and a pack share
    kv_heads: Cut
    group: Group

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            key, value = (_Shared.apply(each, self.kv_heads, self.group) for each in (key, value))
        return self.attend(replace(layer, kernel=self._kernel), query, key, value)

    def _kernel(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
    ) -> Tensor:
        query = query.unflatten(1, (key.shape[1], -1))  # [batch, kv heads, group, length, head_dim]
        key, value, mask = key[:, :, None], value[:, :, None], mask[:, :, None]
        return _Attention.apply(query, key, value, mask, layer, self.longest).flatten(1, 2)


class _Shared(torch.autograd.Function):
    """Casts keys or values to float64, so that all queries' gradients for them add up exactly.

    Where several ranks hold a head, its owner gets the whole gradient, and the others none.
    """

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cut: Cut, group: Group) -> Tensor:
        ctx.cut, ctx.group = cut, group
        return heads.double()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        grad, cut = grads[0], ctx.cut
        if cut.overlaps:
            whole = grad.new_zeros(len(grad), cut.total, grad.shape[2])
            whole[:, cut.held.start : cut.held.stop] = grad
            ctx.group.all_reduce(whole)[:, : cut.owned.start] = 0
            grad = whole[:, cut.held.start : cut.held.stop]
        return grad.float(), None, None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer, keys: int
    ) -> Tensor:
        key, value = key.float(), value.float()
        ctx.save_for_backward(query, key, value, mask)
        ctx.layer, ctx.keys = layer, keys
        weights, _ = _weights(query, key, mask, layer, keys)
        return mix(weights, rounded(value), keys).float()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, mask), grad = ctx.saved_tensors, grads[0]
        weights, capped = _weights(query, key, mask, ctx.layer, ctx.keys)
        scores = dot(grad, rounded(value), grad.shape[-1]).float()
        scores.sub_(total(weights * scores)).mul_(weights).mul_(ctx.layer.scale)
        if capped is not None:
            scores.mul_(1 - capped * capped)

        def over_queries(shares: Tensor, rows: Tensor) -> Tensor:
            return on_grid(mix(shares.mT, rounded(rows), rows.shape[-2])).sum(2, keepdim=True)

        of_query = mix(scores, rounded(key), key.shape[-2]).float()
        return of_query, over_queries(scores, query), over_queries(weights, grad), None, None, None


def _weights(
    query: Tensor, key: Tensor, mask: Tensor, layer: Layer, keys: int
) -> tuple[Tensor, Tensor | None]:
    """Returns the attention weights, and the tanh of the scores if they are soft-capped."""
    scores, capped = dot(query, rounded(key), query.shape[-1]).float().mul_(layer.scale), None
    if layer.softcap is not None:
        capped = scores.div_(layer.softcap).tanh_()
        scores = capped * layer.softcap
    scores.add_(mask)
    scores.sub_(scores.amax(-1, keepdim=True)).exp_()
    return scores.div_(total(scores, keys)), capped
