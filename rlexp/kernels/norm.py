"""RMSNorm in float32, with few passes over its input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(features: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Is one kernel on a GPU. On a CPU torch composes it, and its backward pass is then slow.

    It gives the same bits with and without gradients, as a policy and its reference must.
    """
    if not features.is_cpu or torch.compiler.is_compiling():
        return F.rms_norm(features, weight.shape, weight, eps)
    if torch.is_grad_enabled():
        return _RmsNorm.apply(features, weight, eps)
    return (features * _scales(features, eps)).mul_(weight)


def _scales(features: Tensor, eps: float) -> Tensor:
    lengths = torch.linalg.vector_norm(features, dim=-1, keepdim=True)
    totals = torch.full_like(lengths, eps)
    return totals.addcmul_(lengths, lengths, value=1 / features.shape[-1]).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(features, weight, scales := _scales(features, eps))
        return (features * scales).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """Takes LayerNorm's kernel at a mean of 0, and puts back its term for that mean."""
        (features, weight, scales), grad = ctx.saved_tensors, grads[0].contiguous()
        means, wanted = torch.zeros_like(scales), [True, ctx.needs_input_grad[1], False]
        of_features, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, features, weight.shape, means, scales.contiguous(), weight, None, wanted
        )
        of_mean = (grad @ weight).unsqueeze_(-1).mul_(scales)
        return of_features.add_(of_mean, alpha=1 / len(weight)), of_weight, None
