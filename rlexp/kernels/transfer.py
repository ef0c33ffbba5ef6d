"""Copies arrays and lists of numbers onto a device."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

Indices = Sequence[int] | ndarray


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Copies without blocking. `torch.tensor(values, device=...)` would synchronise the GPU."""
    host = torch.tensor(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host
