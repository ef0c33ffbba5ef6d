"""16-bit weights, in the places where autocast does not make them, or makes them too often."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D

from rlexp.parallel.experts import is_experts


def lowered(module: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
    """Casts a module's own weights. Gradients flow back through the copies."""
    names = (name for name, _ in module.named_parameters(recurse=False))
    return {n: weight.to(dtype) for n in names if (weight := getattr(module, n)).dtype != dtype}


@contextmanager
def using(module: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Has a module compute with other weights. As plain attributes, they hide its parameters."""
    vars(module).update(weights)
    try:
        yield
    finally:
        for name in weights:
            del vars(module)[name]


def narrow(model: nn.Module, dtype: torch.dtype, *, embeddings: bool) -> None:
    """Stores frozen matrices in the dtype that autocast would give them for every product anyway.

    Norms and the residual stream stay in float32, as they do in full training. If the embeddings
    do too, the model's results keep every bit.
    """
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    kept = set() if embeddings else {table.weight for table in tables}
    for module in model.modules():
        if isinstance(module, nn.Linear | Conv1D | nn.Embedding) or is_experts(module):
            for parameter in module.parameters(recurse=False):
                if parameter.ndim > 1 and parameter not in kept:
                    parameter.data = parameter.data.to(dtype)
    for table in tables:
        table.register_forward_hook(_widened)


def _widened(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
    return output.float()
