"""An exact forward pass for each kind of module that has one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlexp.modeling.exact import functions
from rlexp.modeling.exact.arithmetic import Rounded, dot, mix, on_grid, rounded, total
from rlexp.modeling.exact.gradients import GradientAccumulator
from rlexp.parallel.linear import ParallelLinear
from rlexp.parallel.sharding import Sharding

_ACTIVATIONS = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), functions.silu),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation"), functions.gelu),
    "GELUActivation": functions.erf_gelu,
}
_EXACT_ALREADY = ("RotaryEmbedding", "Dropout", "Identity", "ReLU")

GradientBuffer = Callable[[], Tensor]  # where a weight's gradient goes


def uncovered(model: nn.Module) -> str | None:
    """Names the first module that has no exact form, if there is one."""
    for name, module in model.named_modules():
        kind, parameters = type(module).__name__, list(module.parameters(recurse=False))
        known = (
            type(module) in (nn.Linear, ParallelLinear)
            or isinstance(module, nn.Embedding)
            or kind in _ACTIVATIONS
            or kind.endswith(_EXACT_ALREADY)
            or _is_norm(module)
        )
        if not known and (parameters or not list(module.children())):
            return f"{name}, a {kind},"
    return None


def make_exact(
    model: nn.Module,
    sharding: Sharding,
    accumulator: GradientAccumulator,
    cache: dict[nn.Module, Rounded],
) -> None:
    """Gives a parallelised model its exact kernels. `cache` gets the rounded weights."""
    names = {tensor: name for name, tensor in sharding.tensors.items()}
    for module in model.modules():
        trained = (pair for pair in module.named_parameters(recurse=False) if pair[1].requires_grad)
        buffers: Any = {key: partial(accumulator.buffer, names[tensor]) for key, tensor in trained}
        if isinstance(module, ParallelLinear):
            module.kernel = _LinearKernel(buffers, cache)
        elif isinstance(module, nn.Embedding) and buffers:  # A frozen lookup is exact as it is.
            _replace_forward(module, partial(_embed, module.forward, buffers["weight"]))
        elif _is_norm(module):
            _replace_forward(module, _Norm.of(module, buffers))
        elif activation := _ACTIVATIONS.get(type(module).__name__):
            _replace_forward(module, activation)


def _replace_forward(module: nn.Module, forward: Callable[[Tensor], Tensor]) -> None:
    module.forward = forward


def _is_norm(module: nn.Module) -> bool:
    own = [name for name, _ in module.named_parameters()]
    if type(module) is nn.LayerNorm:
        return len(module.normalized_shape) == 1 and "weight" in own
    return type(module).__name__.endswith("RMSNorm") and own == ["weight"]


@dataclass(frozen=True)
class _LinearKernel:
    buffers: dict[str, GradientBuffer]
    cache: dict[nn.Module, Rounded]

    def __call__(self, layer: ParallelLinear, features: Tensor) -> Tensor:
        if layer not in self.cache:
            self.cache[layer] = rounded(layer.weight.detach(), layer.input_group)
        rows = _Product.apply(features.flatten(0, -2), layer.weight, layer, self)
        return layer.with_adapter(rows.unflatten(0, features.shape[:-1]), features)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, _weight: Tensor, layer: ParallelLinear, kernel: _LinearKernel
    ) -> Tensor:
        ctx.layer, ctx.kernel = layer, kernel
        ctx.save_for_backward(rows)
        result = dot(rows, kernel.cache[layer], layer.in_features, layer.input_group).float()
        return result if layer.bias is None else result.add_(layer.bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, None, None, None]:
        (rows,), grad, layer, kernel = ctx.saved_tensors, grads[0], ctx.layer, ctx.kernel
        if "weight" in kernel.buffers:
            kernel.buffers["weight"]().add_(on_grid(dot(grad.T, rounded(rows.T), len(rows))))
        if "bias" in kernel.buffers:
            kernel.buffers["bias"]().add_(on_grid(grad).sum(0))
        if not ctx.needs_input_grad[0]:
            return None, None, None, None
        of_rows = mix(grad, kernel.cache[layer], layer.out_features, layer.output_group).float()
        # This is already summed over ranks, and the block sums again, so only rank 0 returns it.
        return of_rows if layer.output_group.rank == 0 else of_rows.zero_(), None, None, None


def _embed(forward: Callable[[Tensor], Tensor], buffer: GradientBuffer, ids: Tensor) -> Tensor:
    """Runs an embedding's own forward pass, which may scale or sum, with an exact lookup."""
    with _Lookups(buffer):
        return forward(ids)


class _Lookups(TorchFunctionMode):
    def __init__(self, buffer: GradientBuffer) -> None:
        self._buffer = buffer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding:
            return _Lookup.apply(*args, kwargs["padding_idx"], self._buffer)
        return func(*args, **kwargs or {})


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, buffer: GradientBuffer
    ) -> Tensor:
        ctx.ids, ctx.padding, ctx.buffer = ids.flatten(), padding, buffer
        return weight[ids]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        rows = on_grid(grads[0].flatten(0, -2))
        if ctx.padding is not None:
            rows.masked_fill_((ctx.ids == ctx.padding)[:, None], 0)
        ctx.buffer().index_add_(0, ctx.ids, rows)
        return None, None, None, None


@dataclass(frozen=True)
class _Norm:
    module: Any
    buffers: dict[str, GradientBuffer]  # none if it is frozen
    eps: float
    offset: float  # Gemma stores each gain less 1

    @classmethod
    def of(cls, module: Any, buffers: dict[str, GradientBuffer]) -> "_Norm":
        eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
        return cls(module, buffers, eps, 1 - type(module)(1).weight.item())

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return _Normalised.apply(hidden_states, self.module.weight, self)

    def centred(self, values: Tensor) -> Tensor:
        """Subtracts the mean for a LayerNorm, which is then an RMSNorm. Gradients take this too."""
        if not isinstance(self.module, nn.LayerNorm):
            return values
        return values - total(values).div_(values.shape[-1])


class _Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, norm: _Norm) -> Tensor:
        values = norm.centred(values)
        size = total(values * values).div_(values.shape[-1]).add_(norm.eps).sqrt_()
        unit, gain, ctx.norm = values / size, weight + norm.offset, norm
        ctx.save_for_backward(unit, size, gain)
        bias = getattr(norm.module, "bias", None)
        return unit * gain if bias is None else (unit * gain).add_(bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        unit, size, gain = ctx.saved_tensors
        for name, buffer in ctx.norm.buffers.items():
            terms = grads[0] * unit if name == "weight" else grads[0]
            buffer().add_(on_grid(terms).flatten(0, -2).sum(0))
        grad = grads[0] * gain
        along = total(grad * unit).div_(unit.shape[-1])
        return ctx.norm.centred(grad.sub_(unit * along).div_(size)), None, None
