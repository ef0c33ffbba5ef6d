"""16-bit weights, in the places where autocast does not make them, or makes them too often."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D


def is_experts(module: nn.Module) -> bool:
    """Says whether a module holds all experts of a layer, as tensors of three dimensions."""
    return type(module).__name__.endswith("Experts")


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


def lower_experts(model: nn.Module, dtype: torch.dtype) -> list[nn.Module]:
    """Makes experts compute in `dtype`, and returns them.

    Their kernel ignores autocast and follows the weights, which only FSDP on CUDA would cast.
    """
    found = [] if dtype == torch.float32 else list(filter(is_experts, model.modules()))
    for experts in found:
        experts.forward = partial(_in_dtype, experts, experts.forward, dtype)
    return found


def _in_dtype(
    module: nn.Module, forward: Callable[..., Any], dtype: torch.dtype, *args: Any, **kwargs: Any
) -> Any:
    with using(module, lowered(module, dtype)):
        return forward(*args, **kwargs)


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
