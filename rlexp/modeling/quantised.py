"""Dequantises the tensors of FP8 and MXFP4 checkpoints, by the keys that they are stored under."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

METHODS = ("fp8", "mxfp4")
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # by code. The fourth bit is the sign.
_UNUSED = ("activation_scale", "input_scale")  # Activations are not quantised in training.


@dataclass(frozen=True)
class Quantised:
    """One tensor's stored values and scales."""

    keys: tuple[str, str]
    shape: tuple[int, ...]
    decode: Callable[[Tensor, Tensor], Tensor]


def drop_quantisation(config: Any) -> None:
    """Makes a model's config that of its dequantised weights."""
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)


def find_quantised(
    blanks: Mapping[str, Tensor], settings: Mapping[str, Any]
) -> tuple[dict[str, Quantised], set[str]]:
    """Returns the quantised tensors by their plain keys, and the keys that those replace."""
    found, block = {}, settings.get("weight_block_size")
    for key, blank in blanks.items():
        plain = key.removesuffix("_blocks")
        if f"{key}_scale_inv" in blanks:
            keys = key, f"{key}_scale_inv"
            found[key] = Quantised(keys, blank.shape, lambda *pair: _from_fp8(*pair, block=block))
        elif plain != key and f"{plain}_scales" in blanks:
            experts, outputs, groups, pairs = blank.shape
            shape = experts, 2 * groups * pairs, outputs
            found[plain] = Quantised((key, f"{plain}_scales"), shape, _from_mxfp4)
    unused = {key for key in blanks if key.endswith(_UNUSED)}
    return found, unused | {key for each in found.values() for key in each.keys}


def _from_fp8(values: Tensor, scales: Tensor, *, block: list[int] | None) -> Tensor:
    """Multiplies each block by its scale. The last block of a dimension may be short."""
    scales = _powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
    for dim, size in zip((-2, -1), block or (), strict=False):
        if scales.ndim >= 2:
            scales = scales.index_select(dim, torch.arange(values.shape[dim]) // size)
    return values.float() * scales


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Takes [experts, out, groups, 16] bytes of two codes each, and gives [experts, in, out]."""
    table = torch.tensor([*_FP4, *(-value for value in _FP4)], dtype=torch.bfloat16)
    values = table[torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).int()]
    return (values * _powers_of_two(scales).bfloat16()[..., None]).flatten(-2).mT.contiguous()


def _powers_of_two(exponents: Tensor) -> Tensor:
    return (exponents.float() - 127).exp2()
