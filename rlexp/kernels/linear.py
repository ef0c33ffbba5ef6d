"""Linear layers on the CPU through oneDNN, which torch ships but does not use in float32.

It is used where it beats the default BLAS: on the few rows of a decoding step, and on any number
of rows with AVX-512. The choice never depends on a timing, since a resumed run must round alike.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SMALLEST_WEIGHT = 2**15  # below it, building a kernel for each new shape costs more than it saves
COPIED_BYTES = 2**31
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


class LowRank(NamedTuple):
    """LoRA's term of a frozen weight: scale x b @ a."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float


class _Copies:
    """Caches weights in oneDNN's memory layout, which it would otherwise redo for each product."""

    def __init__(self) -> None:
        self._made: dict[Tensor, Tensor] = {}
        self._room = COPIED_BYTES

    def of(self, weight: Tensor, lora: LowRank | None) -> Tensor | None:
        """Returns the copy, with the adapter added in, or None if there is no room for it."""
        if weight not in self._made and weight.nbytes <= self._room:
            whole = torch.addmm(weight, lora.b, lora.a, alpha=lora.scale) if lora else weight
            self._made[weight] = torch.ops.mkldnn._reorder_linear_weight(whole, 32)
            self._room -= weight.nbytes
        return self._made.get(weight)


_copies: ContextVar[_Copies | None] = ContextVar("copies", default=None)


@contextmanager
def fixed_weights() -> Iterator[None]:
    """Turns gradients off and caches reordered weights. No weight may change inside it."""
    token = _copies.set(_Copies())
    try:
        with torch.no_grad():
            yield
    finally:
        _copies.reset(token)


def linear(
    features: Tensor, weight: Tensor, bias: Tensor | None = None, lora: LowRank | None = None
) -> Tensor:
    if not _applies(features, weight):
        output = F.linear(features, weight, bias)
        return (
            output + F.linear(F.linear(features, lora.a) * lora.scale, lora.b) if lora else output
        )
    rows, copies = features.flatten(0, -2), _copies.get()
    if copies and (copy := copies.of(weight, lora)) is not None:
        product = _onednn(rows, copy)
    else:
        product = _Adapted.apply(rows, weight, *lora) if lora else _Linear.apply(rows, weight)
    return (product if bias is None else product + bias).unflatten(0, features.shape[:-1])


def _applies(features: Tensor, weight: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and features.is_cpu
        and (HAS_AVX512 or _copies.get() is not None)
        and features.dtype == weight.dtype == torch.float32
        and weight.numel() >= SMALLEST_WEIGHT
        and features.numel() > 0
        and features.ndim > 1
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.is_available()
    )


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T"""
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return _onednn(rows, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows, weight), grad = ctx.saved_tensors, grads[0]
        of_rows = _onednn(grad, weight.T) if ctx.needs_input_grad[0] else None
        if rows is None:
            return of_rows, None
        # oneDNN would transpose `grad` first, which for the head takes longer than it saves.
        tall = len(weight) > 8 * weight.shape[1]
        return of_rows, grad.T @ rows if tall else _onednn(grad.T, rows.T)


class _Adapted(torch.autograd.Function):
    """A frozen weight and its adapter, whose term is added in place in both directions."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        narrow = (rows @ a.T).mul_(scale)  # [rows, rank]
        ctx.save_for_backward(rows, weight, a, b, narrow)
        ctx.scale = scale
        return _onednn(rows, weight).addmm_(narrow, b.T)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, None, Tensor, Tensor, None]:
        (rows, weight, a, b, narrow), grad, of_rows = ctx.saved_tensors, grads[0], None
        of_narrow = (grad @ b).mul_(ctx.scale)
        if ctx.needs_input_grad[0]:
            of_rows = _onednn(grad, weight.T).addmm_(of_narrow, a)
        return of_rows, None, of_narrow.T @ rows, grad.T @ narrow, None
