"""Activations and log-probabilities, with their backward passes."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlexp.kernels.transfer import Indices, to_device
from rlexp.modeling.exact.arithmetic import on_grid, total
from rlexp.modeling.logprobs import EXCLUDED, pool_total, with_pool
from rlexp.types import Distribution


def tanh(values: Tensor) -> Tensor:
    return _Tanh.apply(values)


def silu(values: Tensor) -> Tensor:
    return values * _Sigmoid.apply(values)


def gelu(values: Tensor) -> Tensor:
    """Computes GELU's tanh approximation, using (1 + tanh(x)) / 2 = sigmoid(2x)."""
    inner = values * (values * values * 0.044715 + 1)
    return values * _Sigmoid.apply(inner * math.sqrt(8 / math.pi))


def erf_gelu(values: Tensor) -> Tensor:
    return values * _NormalCdf.apply(values)


def log_softmax(logits: Tensor) -> Tensor:
    return _LogSoftmax.apply(logits)


def narrowed(values: Tensor) -> Tensor:
    """Casts to float32. Gradients are rounded to the grid, so a row's copies add up exactly."""
    return _Narrowed.apply(values) if values.dtype == torch.float64 else values


def token_logprobs(
    logits: Tensor, targets: Tensor, kept: Indices | None, distribution: Distribution
) -> Tensor:
    """Returns the fields of TokenLogprobs, [4, rows], from logits over the whole vocabulary."""
    logprobs, columns = log_softmax(logits), targets[:, None]
    sampled = untruncated = logprobs.gather(-1, columns)
    if pool := distribution.pooled:
        untruncated = with_pool(sampled, pool_total(logprobs, pool), columns, pool)
    forced = entropy = torch.zeros_like(sampled)
    if distribution.with_entropy:
        entropy = -_Total.apply(logprobs.exp() * logprobs)
    if distribution.truncates and kept is not None and len(kept):
        most = int(np.max(kept))
        rivals = logits.detach().scatter(-1, columns, EXCLUDED).topk(most).indices
        places = torch.arange(1, most + 1, device=logits.device)
        inside = places < to_device(kept, logits.device)[:, None]
        allowed = torch.zeros_like(logits, dtype=torch.bool).scatter_(-1, rivals, inside)
        allowed.scatter_(-1, columns, True)
        sampled = log_softmax(logits.masked_fill(~allowed, EXCLUDED)).gather(-1, columns)
    return torch.stack([sampled, untruncated, forced, entropy])[..., 0]


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(result := values.tanh())
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (result,) = ctx.saved_tensors
        return (1 - result * result).mul_(grads[0])


class _Sigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(result := values.neg().exp_().add_(1).reciprocal_())
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (result,) = ctx.saved_tensors
        return (1 - result).mul_(result).mul_(grads[0])


class _NormalCdf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(values)
        return (values * math.sqrt(0.5)).erf_().add_(1).mul_(0.5)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (values,) = ctx.saved_tensors
        return (values * values).mul_(-0.5).exp_().mul_(math.tau**-0.5).mul_(grads[0])


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        result = logits - logits.amax(-1, keepdim=True)
        ctx.save_for_backward(result.sub_(total(result.exp()).log_()))
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (result,) = ctx.saved_tensors
        return grads[0] - result.exp().mul_(total(grads[0]))


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.shape = values.shape
        return total(values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0].expand(ctx.shape)


class _Narrowed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return values.float()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return on_grid(grads[0])
