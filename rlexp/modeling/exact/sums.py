"""Sums that come out the same in any order.

Terms are first rounded to whole multiples of one power of two, so coarsely that every partial sum
fits in a float64. No addition then rounds, so no split, order or library can change a bit.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlexp.modeling.exact.fusion import Fused

_TERM_BITS = 32  # below the largest term's scale, which leaves room for 2^20 terms
MOST_TERMS = 2**20
_FACTOR_BITS = 21  # below a row's scale, which leaves room for 512 products
_MOST_PRODUCTS = 512
_SHARE_BITS = 29
_GRID_BITS = 42  # Gradients are multiples of 2^-42, so their sums are exact up to 2,048.
SMALLEST_SCALE = 2.0**-90  # clear of the subnormal numbers


def peak(values: Tensor, dim: int) -> Tensor:
    return values.abs().amax(dim, keepdim=True)


def scale_of(peaks: Tensor) -> Tensor:
    """Rounds magnitudes down to powers of two. One that is not finite gives infinity."""
    bits = peaks.float().clamp(min=SMALLEST_SCALE).view(torch.int32)
    return (bits & 0x7F800000).view(torch.float32)


def total(values: Tensor, dim: int = -1) -> Tensor:
    """Sums along a dimension, which is kept. Terms of zero change nothing."""
    return _in_units(values, scale_of(peak(values, dim)), lambda t: t.sum(dim, keepdim=True))


def running_total(values: Tensor, dim: int) -> Tensor:
    """Does what `cumsum` does, to 32 bits below the largest of all terms."""
    if not values.numel():
        return values.clone()
    return _in_units(values, scale_of(peak(values, dim)), lambda terms: terms.cumsum(dim))


def total_over(values: Tensor, dims: Sequence[int]) -> Tensor:
    """Sums along any dimensions, given in order, and keeps them."""
    shape = [1 if dim in dims else size for dim, size in enumerate(values.shape)]
    if not values.numel():
        return values.new_zeros(shape)
    count, outer = values.numel() // math.prod(shape), math.prod(values.shape[: dims[0]])
    if dims[-1] - dims[0] >= len(dims):
        values = values.movedim(tuple(dims), tuple(range(dims[0], dims[0] + len(dims))))
    terms = values.reshape(outer, count, -1)
    if count > MOST_TERMS:
        terms = torch.cat([fused_total(piece, 1) for piece in terms.split(MOST_TERMS, 1)], 1)
    return fused_total(terms, 1).reshape(shape)


def scattered_total(values: Tensor, places: Tensor, size: int) -> Tensor:
    """Sums rows [n, width] into `size` rows, each into the one that `places` gives it."""
    zeros = values.new_zeros(size, values.shape[1])
    peaks = zeros.scatter_reduce(0, places[:, None].expand_as(values), values.abs(), "amax")
    units = scale_of(peaks) * 2.0**-_TERM_BITS
    terms = (values / units.index_select(0, places)).round().double()
    return zeros.double().index_add_(0, places, terms).to(values.dtype) * units


def on_grid(gradient: Tensor) -> Tensor:
    """Rounds to a fixed grid, in float64, for terms from different passes, which share no scale."""
    return (gradient * 2.0**_GRID_BITS).round().double() * 2.0**-_GRID_BITS


@Fused
def grid_total(terms: Tensor, dim: int) -> Tensor:
    return on_grid(terms).sum(dim)


@Fused
def rounded(factors: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Rounds each vector along `dim` under a scale of its own. Returns float64, and the scales."""
    scales = scale_of(peak(factors, dim))
    integers = (factors * (2.0**_FACTOR_BITS / scales)).round()
    return (integers * (scales * 2.0**-_FACTOR_BITS)).double(), scales


def shares(weights: Tensor, scales: Tensor, dim: int) -> Tensor:
    """Rounds the weights of a weighted sum, along `dim`, of `rounded` vectors with these scales.

    The unit comes from the sum of the terms' sizes. So the sum is exact at any length, and a vector
    with no weight has no effect on it.
    """
    scales = scales.clamp(min=SMALLEST_SCALE)
    sizes = weights * scales
    units = scale_of(total(sizes.abs(), dim)) * 2.0**-_SHARE_BITS
    return ((sizes * (1 / units)).round() * units / scales).double()


def batched_product(left: Tensor, right: Tensor) -> Tensor:
    """Returns left @ right for batches of small matrices, which int8 kernels do not take."""
    if left.shape[-1] == 1:
        return left * right
    pairs = zip(left.split(_MOST_PRODUCTS, -1), right.split(_MOST_PRODUCTS, -2), strict=True)
    first, *others = (rounded(a, -1)[0] @ rounded(b, -2)[0] for a, b in pairs)
    return sum(others, first).to(left.dtype)


def _in_units(values: Tensor, scales: Tensor, add: Callable[[Tensor], Tensor]) -> Tensor:
    scales = scales.clamp(max=2.0**127)  # An infinite term stays so.
    integers = (values * (2.0**_TERM_BITS / scales)).round().double()
    return add(integers).to(values.dtype) * (scales * 2.0**-_TERM_BITS)


fused_total = Fused(total)
