"""Frozen matrices in 4-bit NormalFloat (Dettmers et al. 2023, arXiv:2305.14314), by bitsandbytes.

Each block of 64 inputs has a float32 `absmax`, and each value is one of 16 fractions of that. A
packed matrix is two parameters of its module, so layouts and weight sync treat it like any other:

    NAME         [..., out, in / 2]    uint8: two codes in each byte
    NAME_absmax  [..., out, in / 64]   int32: the bits of a float32, which FSDP would cast
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BLOCK = 64
ABSMAX = "_absmax"
_PIECE = 2**20  # values that are quantised at once, which takes several times their memory


@cache
def bitsandbytes() -> Any:
    """Imports the library, which takes a second, without its advice on a kernel that is unused."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    import bitsandbytes

    return bitsandbytes


def quantise(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the codes and the absmax of rows of whole blocks.

    It runs on the CPU, since CUDA's kernel may break ties otherwise.
    """
    *rows, width = matrix.shape
    codes, absmax = _quantised(matrix) if matrix.numel() else (matrix.byte(), matrix.float())
    return codes.view(*rows, width // 2), absmax.view(*rows, width // BLOCK).view(torch.int32)


def rounded(matrix: Tensor, *, transposed: bool) -> Tensor:
    """Returns the float32 values that quantising leaves of a matrix of any shape."""
    rows = matrix.mT if transposed else matrix
    codes, absmax = _quantised(F.pad(rows.flatten(), (0, -rows.numel() % BLOCK)))
    flat = _dequantised(codes, absmax, (len(absmax), BLOCK), torch.float32).flatten()
    values = flat[: rows.numel()].view(rows.shape)
    return values.mT if transposed else values


def _quantised(values: Tensor) -> tuple[Tensor, Tensor]:
    to_nf4 = partial(bitsandbytes().functional.quantize_4bit, blocksize=BLOCK, quant_type="nf4")
    pieces = [to_nf4(each.to("cpu", torch.float32)) for each in values.flatten().split(_PIECE)]
    return torch.cat([codes for codes, _ in pieces]), torch.cat([s.absmax for _, s in pieces])


def _dequantised(
    codes: Tensor, absmax: Tensor, shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    bitsandbytes()  # It registers the operation.
    return torch.ops.bitsandbytes.dequantize_4bit.default(codes, absmax, BLOCK, "nf4", shape, dtype)


@dataclass(frozen=True)
class Packing:
    """How a module reads one of its packed matrices."""

    dtype: torch.dtype  # of its products
    transposed: bool = False  # whether the module itself would store it as [in, out]
    inputs: slice | None = None  # those that this rank uses, if tensor parallelism cuts a block


@dataclass(frozen=True, eq=False)
class Nf4Weight:
    codes: Tensor
    absmax: Tensor
    packing: Packing

    @property
    def dtype(self) -> torch.dtype:
        return self.packing.dtype

    def numel(self) -> int:
        return 2 * self.codes.numel()

    def values(self) -> Tensor:
        """Dequantises it, into the shape that the module would store."""
        shape = (*self.codes.shape[:-1], 2 * self.codes.shape[-1])
        whole = _dequantised(self.codes, self.absmax.view(torch.float32), shape, self.dtype)
        own = whole[..., self.packing.inputs].contiguous() if self.packing.inputs else whole
        return own.mT if self.packing.transposed else own

    def linear(self, features: Tensor) -> Tensor:
        features = features.to(self.dtype)
        if features.requires_grad or self.packing.inputs:
            return frozen_product(features, self, torch.matmul)
        # On a GPU, a few rows are multiplied by the codes themselves, as decoding needs.
        shape, absmax = (len(self.codes), features.shape[-1]), self.absmax.view(torch.float32)
        return torch.ops.bitsandbytes.gemm_4bit(features, self.codes, shape, absmax, BLOCK, "nf4")


Weight = Tensor | Nf4Weight


def plain(weight: Weight) -> Tensor:
    return weight.values() if isinstance(weight, Nf4Weight) else weight


def value_count(parameter: Tensor) -> int:
    """Counts the weights that a parameter stands for: two for a byte of codes, none for absmax."""
    return parameter.numel() * {torch.uint8: 2, torch.int32: 0}.get(parameter.dtype, 1)


def pack(module: Any, name: str, packing: Packing) -> None:
    """Puts codes and absmax, with no values yet, in the place of a module's matrix."""
    bitsandbytes()  # It registers the operations.
    matrix = getattr(module, name)
    *rows, width = (matrix.mT if packing.transposed else matrix).shape
    for own, count, dtype in ((name, 2, torch.uint8), (name + ABSMAX, BLOCK, torch.int32)):
        blank = matrix.new_empty((*rows, width // count), dtype=dtype)
        setattr(module, own, nn.Parameter(blank, requires_grad=False))
    module.packings = packings_of(module) | {name: packing}


def packings_of(module: nn.Module) -> dict[str, Packing]:
    return vars(module).get("packings", {})


def weight_of(module: nn.Module, name: str) -> Weight:
    """Returns a module's parameter, or both of a packed matrix."""
    if packing := packings_of(module).get(name):
        return Nf4Weight(getattr(module, name), getattr(module, name + ABSMAX), packing)
    return getattr(module, name)


def frozen_product(
    rows: Tensor, weight: Nf4Weight, multiply: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Returns multiply(rows, [..., in, out]), and keeps only the codes for the backward pass."""
    return _FrozenProduct.apply(rows, weight, multiply)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Nf4Weight, multiply: Any) -> Tensor:
        ctx.weight, ctx.multiply = weight, multiply
        return multiply(rows, _by_output(weight).mT)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return ctx.multiply(grads[0].contiguous(), _by_output(ctx.weight)), None, None


def _by_output(weight: Nf4Weight) -> Tensor:
    return weight.values().mT if weight.packing.transposed else weight.values()
