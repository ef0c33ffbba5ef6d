"""Keeps the field's CUDA kernels for recurrent layers away from tensors on a CPU.

transformers takes such a kernel whenever its package is installed, whatever the device. But the
probe, the memory count and the doctor's baseline run on the CPU even beside a GPU.
"""

import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

_NAMES = re.compile(r"causal_conv1d|delta_rule|delta_attention|^mamba")


@dataclass(frozen=True)
class _ByDevice:
    installed: Callable[..., Any]  # It wraps transformers' own form in torch.

    def __call__(self, first: Tensor, *args: Any, **kwargs: Any) -> Any:
        function = self.installed if first.is_cuda else inspect.unwrap(self.installed)
        return function(first, *args, **kwargs)


def choose_kernels_by_device(model: nn.Module) -> None:
    """Changes the functions in the Python modules that define a model, for the whole process."""
    for source in {type(part).__module__ for part in model.modules()}:
        names = vars(sys.modules[source]) if source.startswith("transformers.models.") else {}
        for name, function in list(names.items()):
            if _NAMES.search(name) and hasattr(function, "__wrapped__"):
                names[name] = _ByDevice(function)
