"""Dequantises the tensors of FP8, MXFP4 and 4-bit bitsandbytes checkpoints, by their keys."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlexp.kernels.nf4 import BLOCK, bitsandbytes

METHODS = ("fp8", "mxfp4", "bitsandbytes in 4 bits")
_STATE = ".quant_state.bitsandbytes__"  # bitsandbytes' settings for one tensor, as JSON
_STATE_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_NF4_SKIPS = "rlexp_nf4_skips"
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # by code. The fourth bit is the sign.
_UNUSED = ("activation_scale", "input_scale")  # Activations are not quantised in training.


@dataclass(frozen=True)
class Quantised:
    """One tensor's stored values and scales."""

    keys: tuple[str, ...]
    shape: tuple[int, ...]
    decode: Callable[..., Tensor]  # It takes the tensor of each key.
    as_nf4: Callable[..., tuple[Tensor, Tensor]] | None = None  # its codes and absmax, by row


def method_of(settings: Mapping[str, Any]) -> str:
    """Names the method of a `quantization_config`, as METHODS does."""
    if (method := settings.get("quant_method", "bitsandbytes")) != "bitsandbytes":
        return method
    return f"{method} in {4 if settings.get('load_in_4bit') else 8} bits"


def drop_quantisation(config: Any) -> None:
    """Makes a model's config that of its dequantised weights."""
    for part in (config, config.get_text_config()):
        for key in ("quantization_config", _NF4_SKIPS):
            vars(part).pop(key, None)


def note_quantisation(config: Any) -> None:
    """Does the same, but keeps what `stored_nf4_skips` tells of the model's files."""
    settings = getattr(config, "quantization_config", None) or {}
    drop_quantisation(config)
    for part in (config, config.get_text_config()) if is_nf4(settings) else ():
        setattr(part, _NF4_SKIPS, settings.get("llm_int8_skip_modules") or [])


def is_nf4(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("load_in_4bit")) and settings.get("bnb_4bit_quant_type") == "nf4"


def stored_nf4_skips(config: Any) -> list[str] | None:
    """Returns the layers that a checkpoint in NF4 has left in 16 bits, or None for any other."""
    return getattr(config, _NF4_SKIPS, None)


def find_quantised(
    blanks: Mapping[str, Tensor], settings: Mapping[str, Any], read: Callable[[str], Tensor]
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
        elif _STATE in key:
            plain = key.partition(_STATE)[0]
            parts = [f"{plain}.{part}" for part in _STATE_PARTS if f"{plain}.{part}" in blanks]
            found[plain] = _of_bitsandbytes((plain, key, *parts), json.loads(bytes(read(key))))
    unused = {key for key in blanks if key.endswith(_UNUSED)}
    return found, unused | {key for each in found.values() for key in each.keys}


def _of_bitsandbytes(keys: tuple[str, ...], state: Mapping[str, Any]) -> Quantised:
    is_packed = state["quant_type"] == "nf4" and state["blocksize"] % BLOCK == 0
    as_nf4 = partial(_nf4_rows, keys[1:]) if is_packed else None
    return Quantised(keys, tuple(state["shape"]), partial(_from_bitsandbytes, keys[1:]), as_nf4)


def _quant_state(keys: tuple[str, ...], parts: tuple[Tensor, ...]) -> Any:
    """Returns bitsandbytes' record of a tensor, with any second quantisation of absmax undone."""
    functional = bitsandbytes().functional
    state = functional.QuantState.from_dict(dict(zip(keys, parts, strict=True)), "cpu")
    if state.nested:
        state.absmax = functional.dequantize_blockwise(state.absmax, state.state2) + state.offset
    state.absmax, state.dtype, state.nested = state.absmax.float(), torch.float32, False
    return state


def _from_bitsandbytes(keys: tuple[str, ...], codes: Tensor, *parts: Tensor) -> Tensor:
    return bitsandbytes().functional.dequantize_4bit(codes, _quant_state(keys, parts))


def _nf4_rows(keys: tuple[str, ...], codes: Tensor, *parts: Tensor) -> tuple[Tensor, Tensor]:
    state = _quant_state(keys, parts)
    absmax = state.absmax.repeat_interleave(state.blocksize // BLOCK).view(torch.int32)
    absmax, rows = absmax[: state.shape.numel() // BLOCK], state.shape[0]
    return codes.flatten().view(torch.uint8).view(rows, -1), absmax.view(rows, -1)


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
