"""Linear layers on the CPU through oneDNN, which torch ships but does not use in float32.

The default BLAS takes up to 1.5 times as long on a pack, and twice as long on the few rows of a
decoding step.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SMALLEST_WEIGHT = 2**15  # below it, building a kernel for each new shape costs more than it saves
_FEW_ROWS = 128


def speed_up_linears(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def linear(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _applies(features, weight):
        return F.linear(features, weight, bias)
    rows = features.flatten(0, -2)
    product = _Linear.apply(rows, weight) if torch.is_grad_enabled() else _times(rows, weight)
    return (product if bias is None else product + bias).unflatten(0, features.shape[:-1])


def _forward(module: nn.Linear, features: Tensor) -> Tensor:
    return linear(features, module.weight, module.bias)


def _applies(features: Tensor, weight: Tensor) -> bool:
    return (
        features.is_cpu
        and features.dtype == weight.dtype == torch.float32
        and weight.numel() >= SMALLEST_WEIGHT
        and features.numel() > 0
        and features.ndim > 1
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
        and torch.backends.mkldnn.is_available()
    )


def _times(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T. oneDNN repacks its second operand, so a much smaller one goes there."""
    if len(left) <= _FEW_ROWS < len(right) and right.is_contiguous():
        # As a 3-D tensor, the transposition is copied on all threads.
        return _onednn(right, left.contiguous()).T[None].contiguous()[0]
    return _onednn(left, right)


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return _times(rows, weight).detach()  # a model may change it in place, so it is no view

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        (rows, weight), grad = ctx.saved_tensors, grads[0]
        # oneDNN would transpose `grad` first, which for the head takes longer than it saves.
        tall = len(weight) > 8 * weight.shape[1]
        return _onednn(grad, weight.T), grad.T @ rows if tall else _onednn(grad.T, rows.T)
