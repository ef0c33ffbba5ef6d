"""Linear layers, on a CPU by the faster library and with adapters added in place."""

from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlexp.kernels.libraries import HAS_AVX512, HAS_BFLOAT16, MKL_IS_TUNED, onednn
from rlexp.kernels.nf4 import Nf4Weight, Weight, frozen_product, plain

SMALLEST_WEIGHT = 2**15  # below it, building a kernel for each new shape costs more than it saves
_OUTPUTS_AT_ONCE = 2048
_FEW_ROWS = 8  # Up to here, widening a weight costs more than its product in bfloat16.
is_decoding = ContextVar("is_decoding", default=False)


class LowRank(NamedTuple):
    """LoRA's term of a frozen weight: scale x b @ a."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float


def linear(
    features: Tensor, weight: Weight, bias: Tensor | None = None, lora: LowRank | None = None
) -> Tensor:
    # On any CPU an adapter adds in place: its temporaries' holes can fill a fifth of the heap.
    if not (_is_plain_cpu(features, weight) if lora else _takes_onednn(features, weight)):
        output = _default_linear(features, weight, bias)
        return (
            output + F.linear(F.linear(features, lora.a) * lora.scale, lora.b) if lora else output
        )
    rows = features.flatten(0, -2)
    if lora:
        product = _Adapted.apply(rows, weight, *lora)
    elif isinstance(weight, Nf4Weight):
        product = frozen_product(rows, weight, lambda left, right: onednn(left, right.T))
    else:
        product = _Linear.apply(rows, weight)
    return (product if bias is None else product + bias).unflatten(0, features.shape[:-1])


def _default_linear(features: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    if _lacks_bfloat16(features, weight):
        product = _Widened.apply(features.bfloat16(), weight)
        return (product if bias is None else product + bias.bfloat16()).bfloat16()
    if isinstance(weight, Tensor):
        return F.linear(features, weight, bias)
    product = weight.linear(features)
    return product if bias is None else product + bias.to(product.dtype)


def _lacks_bfloat16(features: Tensor, weight: Weight) -> bool:
    """Says whether torch would multiply in bfloat16 on a CPU that has no instructions for it."""
    return (
        not (HAS_BFLOAT16 or torch.compiler.is_compiling())
        and type(features) is Tensor  # A fake one stands for a GPU's.
        and features.is_cpu
        and torch.is_autocast_enabled("cpu")
        and weight.numel() >= SMALLEST_WEIGHT
        and (torch.is_grad_enabled() or features.shape[:-1].numel() > _FEW_ROWS)
    )


def _is_plain_cpu(features: Tensor, weight: Weight) -> bool:
    return (
        not torch.compiler.is_compiling()
        and features.is_cpu
        and features.dtype == weight.dtype == torch.float32
        and features.numel() > 0
        and features.ndim > 1
        and not torch.is_autocast_enabled("cpu")
    )


def gains(features: Tensor, weight: Weight) -> bool:
    """Says whether anything but torch's default product is worth its overhead."""
    return (
        _is_plain_cpu(features, weight)
        and weight.numel() >= SMALLEST_WEIGHT
        and torch.backends.mkldnn.is_available()
    )


def _takes_onednn(features: Tensor, weight: Weight) -> bool:
    """Says whether oneDNN is faster, which without AVX-512 it is only in a decoding step."""
    wins = not MKL_IS_TUNED and (HAS_AVX512 or is_decoding.get())
    return wins and gains(features, weight)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Returns left @ right.T, by the faster library."""
    return onednn(left, right) if _takes_onednn(left, right) else left @ right.T


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return onednn(rows, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows, weight), grad = ctx.saved_tensors, grads[0]
        of_rows = onednn(grad, weight.T) if ctx.needs_input_grad[0] else None
        return of_rows, None if rows is None else _weight_gradient(grad, rows)


class _Widened(torch.autograd.Function):
    """A product of bfloat16 values by float32's kernel, where torch has only a plain loop."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Weight) -> Tensor:
        ctx.save_for_backward(features if ctx.needs_input_grad[1] else None)
        ctx.weight = weight
        with torch.autocast("cpu", enabled=False):
            return F.linear(features.float(), plain(weight).bfloat16().float())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None]:
        (features,), grad = ctx.saved_tensors, grads[0]
        of_features = grad @ plain(ctx.weight).bfloat16().float()
        if features is None:
            return of_features, None
        return of_features, grad.flatten(0, -2).T @ features.flatten(0, -2).float()


def _weight_gradient(grad: Tensor, rows: Tensor) -> Tensor:
    """Returns grad.T @ rows. oneDNN needs grad transposed, which is quick only in the cache."""
    if grad.shape[1] <= _OUTPUTS_AT_ONCE:
        return onednn(_transposed(grad), rows.T)
    whole = rows.new_empty(grad.shape[1], rows.shape[1])
    for first in range(0, len(whole), _OUTPUTS_AT_ONCE):
        outputs = slice(first, first + _OUTPUTS_AT_ONCE)
        whole[outputs] = onednn(_transposed(grad[:, outputs]), rows.T)
    return whole


def _transposed(matrix: Tensor) -> Tensor:
    """Returns matrix.T.contiguous(). A shuffle of channels is that, in vector instructions."""
    pixel = matrix.reshape(1, 1, 1, -1).permute(0, 3, 1, 2).to(memory_format=torch.channels_last)
    return F.channel_shuffle(pixel, len(matrix)).view(matrix.shape[::-1])


class _Adapted(torch.autograd.Function):
    """A frozen weight and its adapter, whose term is added in place in both directions."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Weight, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        narrow = (rows @ a.T).mul_(scale)  # [rows, rank]
        ctx.save_for_backward(rows, a, b, narrow)
        ctx.weight, ctx.scale = weight, scale
        return _product(rows, plain(weight)).addmm_(narrow, b.T)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, None, Tensor, Tensor, None]:
        (rows, a, b, narrow), grad, of_rows = ctx.saved_tensors, grads[0], None
        of_narrow = (grad @ b).mul_(ctx.scale)
        if ctx.needs_input_grad[0]:
            of_rows = _product(grad, plain(ctx.weight).T).addmm_(of_narrow, a)
        # A product with few rows is over twice as fast as one with few columns.
        return of_rows, None, of_narrow.T @ rows, (narrow.T @ grad).T, None
