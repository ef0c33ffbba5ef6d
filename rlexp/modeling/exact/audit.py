"""Finds operations that a model does outside any module, and that have no exact form."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_MOVES = """_to_copy _unsafe_view cat clone constant_pad_nd copy empty fill full gather index
index_copy index_select lift_fresh masked_fill new_zeros ones stack where zeros zeros_like"""
# These give a result that depends neither on an element's position nor on an order of summation.
_COMPUTES = "abs add amax clamp cos div erf exp log mul neg reciprocal relu sin sqrt sub tanh"
_SAFE = frozenset(f"{_MOVES} {_COMPUTES}".split())


class Audit(TorchDispatchMode):
    """Watches a forward pass. Exact sums are float64, so only float32 results are suspect."""

    def __init__(self) -> None:
        super().__init__()
        self.strangers: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__.removesuffix("_")
        outer_product = name == "bmm" and args[0].shape[-1] == 1  # as of rotary angles
        safe = func.is_view or outer_product or name in _SAFE
        first = result[0] if isinstance(result, tuple) else result
        if not safe and getattr(first, "dtype", None) == torch.float32:
            self.strangers.append(name)
        return result
