"""Matrix products from int8 slices, which are exact in any order and on any kernel.

Each row of both factors is scaled by a power of two, rounded to an integer, and written as digits
in base 256. One digit of every value is a slice. With a and b for the factors, highest slice first:

    3 slices   65536 a0.b0 + 256 (a0.b1 + a1.b0) + (a0.b2 + a1.b1 + a2.b0)    six products
    2 slices   65536 a0.b0 + 256 (a0.b1 + a1.b0) + a1.b1                      four products

Each bracket is one int8 product, of the left slices side by side and the right ones in reverse.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from rlexp.modeling.exact.fusion import Fused
from rlexp.modeling.exact.sums import on_grid, peak, scale_of
from rlexp.parallel.groups import Group, SingleGroup

SLICES = {"float32": 3, "bfloat16": 2}  # by `model.dtype`
_HEADROOM = 1.02  # Digits run from -128 to 127, so the largest integer is just under 2^(8n - 1).
_UNIT = 2.0**-28  # of a product's integers, where both scales are 1
_INT32_TERMS, _FLOAT32_TERMS = 2**16, 2**10  # products of digits whose sum each type holds
_TILE = {"cpu": 2**21, "cuda": 2**26}  # outputs at a time; on a CPU they stay in the cache
_CONVERTED = 2**20  # digits that are turned into floats at a time
_FEW_ROWS, _LANES = 64, 16  # oneDNN is fastest with few rows as whole vectors of its second factor.
_SINGLE = SingleGroup()


@dataclass(frozen=True)
class Sliced:
    digits: Tensor  # int8, [rows, count x terms]
    scales: Tensor  # [rows, 1]
    count: int

    def __len__(self) -> int:
        return self.digits.shape[0]

    def rows(self, kept: slice) -> "Sliced":
        return Sliced(self.digits[kept], self.scales[kept], self.count)

    def tiles(self, size: int) -> list["Sliced"]:
        if len(self) <= size:
            return [self]
        return [self.rows(slice(start, start + size)) for start in range(0, len(self), size)]


def sliced(matrix: Tensor, count: int, group: Group = _SINGLE, *, right: bool = False) -> Sliced:
    """Slices a factor, [rows, terms]. The other ranks of `group` hold the other terms."""
    dim = 1 if matrix.is_contiguous() else 0  # A transposed matrix is read as it lies in memory.
    stored, terms = matrix if dim else matrix.T, matrix.shape[1]
    if group.size == 1 and terms:
        digits, scales = _slices(stored, dim, count, right)
    else:
        peaks = _peak(stored, dim) if terms else stored.sum(dim, keepdim=True)
        peaks = group.all_gather(peaks.flatten()).amax(0).view_as(peaks)
        digits, scales = _slices_under(stored, peaks, dim, count, right)
    return Sliced(digits, scales, count) if dim else Sliced(digits.T, scales.T, count)


def product(left: Sliced, right: Sliced, group: Group = _SINGLE) -> Tensor:
    """Returns left @ right.T in float32, summed over `group`."""
    if not len(left):
        return left.scales.new_empty(0, len(right))
    if len(left) < _FEW_ROWS and (spare := -len(left) % _LANES):
        digits, scales = (F.pad(each, (0, 0, 0, spare)) for each in (left.digits, left.scales))
        return product(Sliced(digits, scales, left.count), right, group)[: len(left)]
    tiles = right.tiles(_tile_size(left))
    results = [_as_float(left.scales, each.scales, *_sums(left, each, group)) for each in tiles]
    return results[0] if len(results) == 1 else torch.cat(results, 1)


def add_product(into: Tensor, left: Sliced, right: Sliced, group: Group) -> None:
    """Adds left @ right.T, summed over `group` and then put on the grid, on its first rank."""
    size = _tile_size(right)
    for rows, tile in zip(into.split(size), left.tiles(size), strict=True):
        sums = _sums(tile, right, group)
        if group.rank == 0:
            _add(rows, tile.scales, right.scales, *sums)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Returns left @ right, of two matrices that are whole on this rank."""
    count = SLICES["float32"]
    return product(sliced(left.float(), count), sliced(right.float().T, count, right=True))


@cache
def has_int8(device: torch.device) -> bool:
    """Says whether int8 products are fast here. Without VNNI a CPU's also saturate."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if not (
        torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_vnni")
    ):
        return False
    extreme = torch.full((64, 64), 127, dtype=torch.int8)  # oneDNN can be told not to use VNNI.
    return bool((torch._int_mm(extreme, extreme.T) == 64 * 127 * 127).all())


def _tile_size(other: Sliced) -> int:
    return max(256, _TILE[other.digits.device.type] // max(len(other), 1) // 64 * 64)


def _sums(left: Sliced, right: Sliced, group: Group) -> Sequence[Tensor]:
    """Returns the product's integers, as terms of a polynomial in 256."""
    is_int8 = has_int8(left.digits.device) and left.digits.numel() and right.digits.numel()
    sums = (_by_int8 if is_int8 else _by_floats)(left.digits, right.digits, left.count)
    return sums if group.size == 1 else [group.all_reduce(_joined(*sums).contiguous())]


def _by_int8(left: Tensor, right: Tensor, count: int) -> list[Tensor]:
    terms, sums = left.shape[1] // count, []
    for level in range(3):
        first, stop = max(0, level + 1 - count), min(level + 1, count)
        width, start = (stop - first) * terms, (count - 1 - level + first) * terms
        sums.append(_int8(left.narrow(1, first * terms, width), right.narrow(1, start, width)))
    return sums


def _int8(left: Tensor, right: Tensor) -> Tensor:
    if left.shape[1] > _INT32_TERMS:
        pairs = zip(left.split(_INT32_TERMS, 1), right.split(_INT32_TERMS, 1), strict=True)
        return torch.stack([_int8(*pair) for pair in pairs]).sum(0)
    if left.is_cpu and 1 not in (*left.shape, len(right)):  # A size of 1 leaves a stride undefined.
        is_few = len(left) <= _FEW_ROWS
        return torch._int_mm(right, left.T).T if is_few else torch._int_mm(left, right.T)
    # cuBLAS needs over 16 rows, other sizes in multiples of 8, and rows that lie along the sum.
    rows, columns, spare = len(left), len(right), -left.shape[1] % 16
    left = F.pad(left, (0, spare, 0, max(32 - rows, -rows % 8))).contiguous()
    if spare or columns % 8 or right.stride(1) != 1 or right.stride(0) % 16:
        right = F.pad(right, (0, spare, 0, -columns % 8)).contiguous()
    return torch._int_mm(left, right.T)[:rows, :columns]


def _by_floats(left: Tensor, right: Tensor, count: int) -> list[Tensor]:
    """Computes the same integers where int8 is slow: two slices in one float64 product."""
    (ours, *a), sums = _floats(left, count, reverse=False), []
    for tile in right.split(max(64, _CONVERTED // max(right.shape[1], 1))):
        theirs, *b = _floats(tile, count, reverse=True)
        sums.append(ours @ theirs.T)
        for pair in zip(a, b[::-1], strict=True):
            for terms in zip(*(each.split(_FLOAT32_TERMS, 1) for each in pair), strict=True):
                sums[-1] += terms[0] @ terms[1].T
    return [torch.cat(sums, 1)]


def _floats(digits: Tensor, count: int, *, reverse: bool) -> Sequence[Tensor]:
    """Returns the two highest slices as one float64, and of three the outer ones in float32."""
    high, middle, *low = digits.tensor_split(count, 1)[:: -1 if reverse else 1]
    high = high.float()
    return middle.float().add_(high, alpha=256).double(), *([high, low[0].float()] if low else [])


@Fused
def _slices_under(
    matrix: Tensor, peaks: Tensor, dim: int, count: int, reverse: bool
) -> tuple[Tensor, Tensor]:
    scales = scale_of(peaks * _HEADROOM)
    integers = (matrix * (2.0 ** (8 * count - 2) / scales)).round().int()
    # With 128 added in each place, the bytes are the digits plus 128.
    integers = integers + sum(128 << 8 * place for place in range(count))
    places = torch.arange(count, dtype=torch.int32, device=matrix.device)
    shifts = 8 * (places if reverse else count - 1 - places).view(count, *[1] * (2 - dim))
    digits = ((integers.unsqueeze(dim) >> shifts) & 255) - 128
    return digits.to(torch.int8).flatten(dim, dim + 1), scales


@Fused
def _slices(matrix: Tensor, dim: int, count: int, reverse: bool) -> tuple[Tensor, Tensor]:
    return _slices_under.plain(matrix, peak(matrix, dim), dim, count, reverse)


@Fused
def _joined(highest: Tensor, *lower: Tensor) -> Tensor:
    integers = highest.double()
    for each in lower:
        integers = integers * 256 + each.double()
    return integers


@Fused
def _as_float(left_scales: Tensor, right_scales: Tensor, *sums: Tensor) -> Tensor:
    return (_joined.plain(*sums).float() * (left_scales * _UNIT) * right_scales.T).contiguous()


@Fused
def _add(into: Tensor, left_scales: Tensor, right_scales: Tensor, *sums: Tensor) -> None:
    into.add_(on_grid(_as_float.plain(left_scales, right_scales, *sums)))


_peak = Fused(peak)
