"""Gives each parameter of a model its way to an exact gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import Conv1D

from rlexp.modeling.exact.experts import ExactExperts
from rlexp.modeling.exact.linear import Arithmetic, LinearKernel, Projection
from rlexp.modeling.exact.parameters import GradientBuffer, Lookup, share_parameters
from rlexp.parallel.groups import SingleGroup
from rlexp.parallel.linear import ParallelLinear
from rlexp.parallel.tensor import blocks_of, on_block_input


def make_exact(model: Any, arithmetic: Arithmetic) -> None:
    """Changes a model in place, after its layout has been applied."""
    accumulator = arithmetic.accumulator
    names = {tensor: name for name, tensor in accumulator.sharding.tensors.items()}
    for block in blocks_of(model):
        # A block that is cut collects its input's gradient in one node, so all do, in one order.
        on_block_input(block, lambda hidden: hidden.view_as(hidden))
    module: Any
    for module in model.modules():
        own = {key: names[each] for key, each in _read_by(module).items()}
        trained = {
            key: name for key, name in own.items() if module.get_parameter(key).requires_grad
        }
        if isinstance(module, ParallelLinear | Conv1D):
            _project(module, arithmetic, own["weight"], trained.get("bias"))
        elif isinstance(module.forward, ExactExperts):
            module.forward.attach(arithmetic, own)
        elif isinstance(module, nn.Embedding) and trained:  # A frozen lookup is exact as it is.
            buffer = partial(accumulator.buffer, trained["weight"])
            vars(module)["forward"] = partial(_embed, module.forward, buffer)
        elif trained:
            share_parameters(module, trained, accumulator)


def _read_by(module: nn.Module) -> dict[str, nn.Parameter]:
    """Returns a module's own parameters, and those of the children that it does not call."""
    is_merged = hasattr(module, "lora_scale") and not isinstance(module, ParallelLinear)
    if is_merged or isinstance(module.forward, ExactExperts):
        return dict(module.named_parameters())
    found = dict(module.named_parameters(recurse=False))
    for name, child in module.named_children():
        found |= dict(child.named_parameters(name)) if isinstance(child, nn.Conv1d) else {}
    return found


def _project(layer: Any, arithmetic: Arithmetic, weight: str, bias: str | None) -> None:
    inputs, outputs = (
        getattr(layer, name, SingleGroup()) for name in ("input_group", "output_group")
    )
    is_transposed = hasattr(layer, "nf")  # GPT-2's Conv1D
    if isinstance(layer, Conv1D):
        layer.__class__, layer.siblings = ParallelLinear, (layer,)
    layer.kernel = LinearKernel(
        Projection(arithmetic, weight, inputs, outputs, bias, is_transposed)
    )


def _embed(forward: Callable[[Tensor], Tensor], buffer: GradientBuffer, ids: Tensor) -> Tensor:
    """Runs an embedding's own forward pass, which may scale or sum, with an exact lookup."""
    with _Lookups(buffer):
        return forward(ids)


class _Lookups(TorchFunctionMode):
    def __init__(self, buffer: GradientBuffer) -> None:
        self._buffer = buffer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding:
            return Lookup.apply(*args, kwargs["padding_idx"], self._buffer, True)
        return func(*args, **kwargs or {})
