"""Sums that come out the same in any order.

Terms are first rounded to whole multiples of one power of two, so coarsely that every partial sum
fits in a float64. No addition then rounds, so no split, order or BLAS can change a bit.

Elsewhere in this package, each step is one elementwise operation. Fused ones, such as `silu` or
`addcmul`, round differently at the tail of a vector than in its body.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlexp.parallel.groups import Group, SingleGroup

_FLOAT64_BITS = 53
_BITS = 21  # the bits that a factor keeps, counted down from the largest value in its row
_FEWEST_BITS = 18  # where a sum is too long to leave that many, its factors go in several slices
_SMALLEST = 2.0**-100  # a row's scale stays clear of the subnormal numbers
_GRID = 2.0**-42  # terms below 512 round to multiples of it, and sums are exact up to 2,048
_SINGLE = SingleGroup()


@dataclass(frozen=True)
class Rounded:
    values: Tensor  # float64, [..., rows, columns]
    scales: Tensor  # [..., rows, 1]


def rounded(matrix: Tensor, group: Group = _SINGLE) -> Rounded:
    """Rounds each row to `_BITS` bits under its own scale. `group` holds the other columns."""
    scales = scale_of(matrix, group)
    return Rounded(_keep(matrix, scales, _BITS).double(), scales)


def dot(left: Tensor, right: Rounded, terms: int, group: Group = _SINGLE) -> Tensor:
    """Returns left @ right.T in float64.

    `terms` bounds the sum's length over all of `group`. Calls whose results must agree in every bit
    must pass the same `terms`.
    """
    return _in_slices(left, lambda part: part @ right.values.mT, terms, group)


def mix(left: Tensor, right: Rounded, terms: int, group: Group = _SINGLE) -> Tensor:
    """Returns left @ right. Each row of `right` has a scale, so `left` is rounded in those."""
    scales = right.scales.mT
    return _in_slices(left * scales, lambda part: part.div_(scales) @ right.values, terms, group)


def total(values: Tensor, terms: int | None = None) -> Tensor:
    """Sums each row, as [..., 1], with the same result in any order."""
    bits = min(_FLOAT64_BITS - _log2(terms or values.shape[-1]), 50)
    shift = scale_of(values).double() * (3 * 2.0 ** (52 - bits))
    return values.double().add_(shift).sub_(shift).sum(-1, keepdim=True).float()


def on_grid(gradient: Tensor) -> Tensor:
    """Rounds to multiples of `_GRID`, for terms from different passes, which share no scale.

    It overwrites a float64 input.
    """
    shift = 1.5 * 2.0**52 * _GRID
    return gradient.double().add_(shift).sub_(shift)


def scale_of(values: Tensor, group: Group = _SINGLE) -> Tensor:
    """Returns each row's largest magnitude over `group`, rounded down to a power of two."""
    largest = values.abs().amax(-1, keepdim=True)
    if group.size > 1:
        largest = group.all_gather(largest).amax(0)
    return (largest.clamp_(min=_SMALLEST).view(torch.int32) & 0x7F800000).view(torch.float32)


def _in_slices(
    left: Tensor, multiply: Callable[[Tensor], Tensor], terms: int, group: Group
) -> Tensor:
    bits, scales = min(_FLOAT64_BITS - _BITS - _log2(terms), _BITS), scale_of(left, group)
    part = _keep(left, scales, bits)
    result = group.all_reduce(multiply(part.double()))
    for depth in range(bits, _FEWEST_BITS, bits):
        left = left - part
        part = _keep(left, scales * 2.0**-depth, bits)
        result += group.all_reduce(multiply(part.double()))
    return result


def _keep(values: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Rounds to `bits` bits below the scale, by adding and subtracting a large number."""
    shift = scales * (3 * 2.0 ** (23 - bits))
    return (values + shift).sub_(shift)


def _log2(count: int) -> int:
    return (count - 1).bit_length()
