"""The copies of weights that decoding multiplies by.

A step has few rows, so its time goes to reading weights and to launching operations. A copy needs
no cast and no rearranging, and layers with the same input share one product.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor

from rlexp.kernels.libraries import HAS_BFLOAT16, MKL_IS_TUNED, Panels, Reordered
from rlexp.kernels.linear import SMALLEST_WEIGHT, LowRank, gains, is_decoding, linear
from rlexp.kernels.nf4 import Weight, plain

COPIED_BYTES = 2**31  # in float32. Those in 16 bits take the place of autocast's.

Products = Callable[[Tensor], Sequence[Tensor]]
Keep = Callable[[Hashable, Tensor], Tensor]  # returns the values, in memory that goes with the name


class Projection(Protocol):
    """A linear layer. Its `siblings`, itself among them, are fed the same input, as q, k and v."""

    @property
    def siblings(self) -> Sequence["Projection"]: ...

    @property
    def own_bias(self) -> Tensor | None:
        """The bias, unless it is added only after a sum over ranks."""

    def operands(self) -> tuple[Weight, LowRank | None]: ...


class Siblings:
    """Layers with one input, and a function that returns all of their products with it."""

    def __init__(self, layers: Sequence[Projection], products: Products) -> None:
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


class _Copies:
    """The copies that have been made, and the room that is left for more."""

    def __init__(self, keep: Keep) -> None:
        self._made: dict[Projection, Siblings | None] = {}
        self._keep, self._room = keep, COPIED_BYTES

    def of(self, layer: Projection, features: Tensor) -> Siblings | None:
        """Returns the layer's copy, or None if it would gain nothing or there is no room for it."""
        if layer not in self._made:
            layers = layer.siblings
            is_cast = torch.is_autocast_enabled(features.device.type)
            products = self._cast(layers) if is_cast else self._merged(layers, features)
            self._made |= dict.fromkeys(layers, Siblings(layers, products) if products else None)
        return self._made[layer]

    def _merged(self, layers: Sequence[Projection], features: Tensor) -> Products | None:
        """Copies float32 weights into their library's layout, with their adapters added in."""
        operands = [layer.operands() for layer in layers]
        size = sum(weight.numel() * weight.dtype.itemsize for weight, _ in operands)
        if size > self._room or not any(gains(features, weight) for weight, _ in operands):
            return None
        self._room -= size
        weights = [
            torch.addmm(plain(weight), lora.b, lora.a, alpha=lora.scale) if lora else plain(weight)
            for weight, lora in operands
        ]
        return (Panels if MKL_IS_TUNED else Reordered)(weights, _biases(layers)).products

    def _cast(self, layers: Sequence[Projection]) -> Products | None:
        """Joins float32 weights in 16 bits, in which an added adapter would be rounded away."""
        operands = [layer.operands() for layer in layers]
        found = [w for w, lora in operands if isinstance(w, Tensor) and not lora]
        if len(found) < len(layers) or found[0].dtype != torch.float32:
            return None
        weights, biases = [each.bfloat16() for each in found], _biases(layers)
        if weights[0].is_cpu and HAS_BFLOAT16 and weights[0].numel() >= SMALLEST_WEIGHT:
            return Reordered(weights, biases).products
        widths, first = list(map(len, weights)), id(layers[0])
        weight = self._keep((first, "weight"), torch.cat(weights))
        bias = self._keep((first, "bias"), torch.cat(biases).bfloat16()) if biases else None

        def products(features: Tensor) -> Sequence[Tensor]:
            whole = linear(features.flatten(0, -2), weight, bias)
            return whole.view(*features.shape[:-1], -1).split_with_sizes(widths, -1)

        return products


def _biases(layers: Sequence[Projection]) -> list[Tensor]:
    """Returns a bias for each layer, or an empty list if none has one."""
    if not (found := [layer.own_bias for layer in layers if layer.own_bias is not None]):
        return []
    return [
        found[0].new_zeros(len(plain(layer.operands()[0])))
        if layer.own_bias is None
        else layer.own_bias
        for layer in layers
    ]


_copies: ContextVar[_Copies | None] = ContextVar("copies", default=None)


@contextmanager
def fixed_weights(keep: Keep = lambda _, values: values) -> Iterator[None]:
    """Turns gradients off, and has `project` use copies. No weight may change inside it."""
    tokens = _copies.set(_Copies(keep)), is_decoding.set(True)
    try:
        with torch.no_grad():
            yield
    finally:
        _copies.reset(tokens[0])
        is_decoding.reset(tokens[1])


def project(features: Tensor, layer: Projection) -> Tensor:
    """Applies a layer: through its copy inside `fixed_weights`, and as `linear` elsewhere."""
    copies = None if torch.compiler.is_compiling() else _copies.get()
    if copies and features.numel() and (joined := copies.of(layer, features)):
        return joined.product(layer, features)
    weight, lora = layer.operands()
    return linear(features, weight, layer.own_bias, lora)
