"""Python numbers onto a device."""

from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """`torch.tensor(values, device=...)` would wait for all that a GPU has queued."""
    host = torch.tensor(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host
