"""Linear layers in float32 on a CPU, by the faster library, with their adapters added in place.

Decoding has few rows, so it multiplies by copies of the weights that need no rearranging.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from rlexp.kernels.libraries import HAS_AVX512, MKL_IS_TUNED, Panels, Reordered, onednn
from rlexp.kernels.nf4 import Nf4Weight, Weight, frozen_product, plain

SMALLEST_WEIGHT = 2**15  # below it, building a kernel for each new shape costs more than it saves
COPIED_BYTES = 2**31


class LowRank(NamedTuple):
    """LoRA's term of a frozen weight: scale x b @ a."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float


class Projection(Protocol):
    """A linear layer. Its `siblings`, itself among them, are fed the same input, as q, k and v."""

    @property
    def siblings(self) -> Sequence["Projection"]: ...

    def operands(self) -> tuple[Weight, LowRank | None]: ...


class Siblings:
    """Layers with one input, and a function that returns all of their products with it."""

    def __init__(
        self, layers: Sequence[Projection], products: Callable[[Tensor], list[Tensor]]
    ) -> None:
        self._layers, self._products = layers, products
        self._features: Tensor | None = None
        self._unclaimed: dict[Projection, Tensor] = {}

    def product(self, layer: Projection, features: Tensor) -> Tensor:
        """Returns one layer's output, from a product that it shares with its siblings.

        The first sibling to be called multiplies for all, and the others claim their parts.
        """
        if len(self._layers) == 1:
            return self._products(features)[0]
        if features is not self._features or layer not in self._unclaimed:
            parts = self._products(features)
            self._unclaimed = dict(zip(self._layers, parts, strict=True))
        own = self._unclaimed.pop(layer)
        self._features = features if self._unclaimed else None
        return own


def _joined(layers: Sequence[Projection]) -> Siblings:
    """Copies the weights of siblings into their library's layout, with their adapters added in."""
    weights = [
        torch.addmm(plain(weight), lora.b, lora.a, alpha=lora.scale) if lora else plain(weight)
        for weight, lora in (layer.operands() for layer in layers)
    ]
    return Siblings(layers, (Panels if MKL_IS_TUNED else Reordered)(weights).products)


class _Copies:
    """The copies that have been made, and the room that is left for more."""

    def __init__(self) -> None:
        self._made: dict[Projection, Siblings | None] = {}
        self._room = COPIED_BYTES

    def of(self, layer: Projection, features: Tensor) -> Siblings | None:
        """Returns the layer's copy, or None if it would gain nothing or there is no room for it."""
        if layer not in self._made:
            weights = [sibling.operands()[0] for sibling in layer.siblings]
            size = sum(weight.numel() * weight.dtype.itemsize for weight in weights)
            fits = size <= self._room and any(_gains(features, weight) for weight in weights)
            self._room -= size if fits else 0
            self._made |= dict.fromkeys(layer.siblings, _joined(layer.siblings) if fits else None)
        return self._made[layer]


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


def project(features: Tensor, layer: Projection, bias: Tensor | None) -> Tensor:
    """Applies a layer: through its copy inside `fixed_weights`, and as `linear` elsewhere."""
    copies = None if torch.compiler.is_compiling() else _copies.get()
    if copies and features.numel() and (joined := copies.of(layer, features)):
        product = joined.product(layer, features)
        return product if bias is None else product + bias
    weight, lora = layer.operands()
    return linear(features, weight, bias, lora)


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
    if isinstance(weight, Tensor):
        return F.linear(features, weight, bias)
    product = weight.linear(features)
    return product if bias is None else product + bias.to(product.dtype)


def _is_plain_cpu(features: Tensor, weight: Weight) -> bool:
    return (
        not torch.compiler.is_compiling()
        and features.is_cpu
        and features.dtype == weight.dtype == torch.float32
        and features.numel() > 0
        and features.ndim > 1
        and not torch.is_autocast_enabled("cpu")
    )


def _gains(features: Tensor, weight: Weight) -> bool:
    """Says whether anything but torch's default product is worth its overhead."""
    return (
        _is_plain_cpu(features, weight)
        and weight.numel() >= SMALLEST_WEIGHT
        and torch.backends.mkldnn.is_available()
    )


def _takes_onednn(features: Tensor, weight: Weight) -> bool:
    """Says whether oneDNN is faster, which without AVX-512 it is only in a decoding step."""
    wins = not MKL_IS_TUNED and (HAS_AVX512 or _copies.get() is not None)
    return wins and _gains(features, weight)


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
        if rows is None:
            return of_rows, None
        # oneDNN would transpose `grad` first, which for the head takes longer than it saves.
        tall = len(weight) > 8 * weight.shape[1]
        return of_rows, grad.T @ rows if tall else onednn(grad.T, rows.T)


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
