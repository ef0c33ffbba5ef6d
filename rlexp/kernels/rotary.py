"""The rotary position embedding, in three operations each way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def rotate(features: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each feature of the first half with its twin in the second. The angles are constants.

    It computes in their dtype, and returns that of the features.
    """
    if torch.is_grad_enabled():
        return _Rotation.apply(features, cos, sin)
    return _turned(features, cos, sin.chunk(2, -1), 1)


def _turned(features: Tensor, cos: Tensor, sines: Sequence[Tensor], sign: int) -> Tensor:
    (first, second), straight = features.chunk(2, -1), features * cos
    result = straight if straight.dtype == features.dtype else torch.empty_like(features)
    halves, results = straight.chunk(2, -1), result.chunk(2, -1)
    torch.addcmul(halves[0], second, sines[0], value=-sign, out=results[0])
    torch.addcmul(halves[1], first, sines[1], value=sign, out=results[1])
    return result


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(features, cos, sin.chunk(2, -1), 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(grads[0], cos, sin.chunk(2, -1)[::-1], -1), None, None
