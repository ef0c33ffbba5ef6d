"""Exact gradients for the parameters that a model's own code reads: gains, biases and routers.

Such a gradient is a sum over rows, and context or tensor parallelism splits those between ranks.
So while a module runs, its parameters are `Shared` tensors, which notice where they meet the rows.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlexp.modeling.exact.fusion import unwatched, unwatched_backward
from rlexp.modeling.exact.gradients import GradientAccumulator
from rlexp.modeling.exact.products import SLICES, add_product, matmul, sliced
from rlexp.modeling.exact.sums import grid_total, on_grid
from rlexp.modeling.precision import using
from rlexp.parallel.groups import Group

_BROADCASTING = ("add", "sub", "mul", "div", "radd", "rsub", "rmul", "rdiv")
_CASTS = ("to", "type_as")

GradientBuffer = Callable[[], Tensor]  # where a weight's gradient goes


class Shared(Tensor):
    """A parameter, or a tensor that is worked out from parameters alone."""

    groups: tuple[Group, ...]  # Their ranks apply it to other rows, or to other heads.

    @classmethod
    def of(cls, tensor: Tensor, groups: tuple[Group, ...]) -> "Shared":
        shared = tensor.as_subclass(cls)
        shared.groups = groups
        return shared

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__.strip("_")
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.layer_norm:
                weight, bias = (kwargs.pop(each, None) for each in ("weight", "bias"))
                result = func(*args, **kwargs) * _spread(weight, args[0].shape)
                return result if bias is None else result + _spread(bias, result.shape)
            if name == "linear" and _is_rows(args[0]):
                return _linear(*args, **kwargs)
            if name in _BROADCASTING and any(map(_is_rows, args)):
                shape = torch.broadcast_shapes(args[0].shape, args[1].shape)
                return func(*(_spread(each, shape) for each in args), **kwargs)
            if name == "getitem" and _is_rows(args[1]) and args[0].ndim == 1:  # such as by expert
                return _spread(args[0], (*args[1].shape[:-1], len(args[0]))).gather(-1, args[1])
            source = next((each for each in args if isinstance(each, cls)), None)
            if source is None or (any(map(_is_rows, args)) and name not in _CASTS):
                raise TypeError(f"it passes a parameter to {name}, which has no exact form")
            result = func(*map(plain, args), **kwargs)
            is_derived = type(result) is Tensor and not _is_rows(args[0])
            return cls.of(result, source.groups) if is_derived else result


def plain(tensor: Any) -> Any:
    """Unwraps a parameter for work that has all rows of some heads, and so splits no sum."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor) if isinstance(tensor, Shared) else tensor


def share_parameters(
    module: nn.Module, names: dict[str, str], accumulator: GradientAccumulator
) -> None:
    """Has a module's forward pass see some parameters as `Shared`. `names` has their full names."""
    module.forward = partial(_with_shared, module, module.forward, names, accumulator)


def _with_shared(
    module: nn.Module,
    forward: Callable[..., Any],
    names: dict[str, str],
    accumulator: GradientAccumulator,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    sharding, mesh = accumulator.sharding, accumulator.sharding.mesh
    with ExitStack() as stack:
        for path, name in names.items():
            holder, _, key = path.rpartition(".")
            tracked = _Accumulated.apply(
                module.get_parameter(path), partial(accumulator.buffer, name)
            )
            is_whole = tracked.shape == sharding.catalogue[name].shape
            groups = (
                (mesh.cp, mesh.tp) if is_whole and sharding.shards[name].partial else (mesh.cp,)
            )
            stack.enter_context(
                using(module.get_submodule(holder), {key: Shared.of(tracked, groups)})
            )
        return forward(*args, **kwargs)


def _is_rows(value: Any) -> bool:
    return type(value) is Tensor and value.ndim > 0


def _spread(value: Any, shape: Any) -> Any:
    return _Spread.apply(plain(value), shape, value.groups) if isinstance(value, Shared) else value


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, Shared):
        rows = _Linear.apply(input.flatten(0, -2), plain(weight), weight.groups)
        output = rows.unflatten(0, input.shape[:-1])
    else:
        output = F.linear(input, weight)
    return output if bias is None else output + _spread(bias, output.shape)


def _on_first_rank(total: Tensor, groups: tuple[Group, ...]) -> Tensor:
    """Sums a gradient over ranks before it is rounded. Only one of them passes it on."""
    for group in groups:
        group.all_reduce(total)
    return total.float() * all(group.rank == 0 for group in groups)


class _Accumulated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, buffer: GradientBuffer) -> Tensor:
        ctx.buffer = buffer
        return parameter.clone()  # FSDP frees the parameter's memory between passes.

    @staticmethod
    @unwatched
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None]:
        ctx.buffer().add_(on_grid(grads[0]))
        return None, None


class Lookup(torch.autograd.Function):
    """Takes rows of an embedding, or of the experts' biases.

    Their gradients are added to the buffer, unless another rank `counts` the same ones.
    """

    @staticmethod
    def forward(
        ctx: Any,
        ids: Tensor,
        table: Tensor,
        padding: int | None,
        buffer: GradientBuffer,
        counts: bool,
    ) -> Tensor:
        ctx.ids, ctx.padding, ctx.buffer, ctx.counts = ids.flatten(), padding, buffer, counts
        return table[ids]

    @staticmethod
    @unwatched
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        rows, buffer = on_grid(grads[0].flatten(0, -2)), ctx.buffer()  # All ranks must ask for it.
        if ctx.padding is not None:
            rows.masked_fill_((ctx.ids == ctx.padding)[:, None], 0)
        if ctx.counts:
            buffer.index_add_(0, ctx.ids, rows)
        return (None,) * 5


class _Spread(torch.autograd.Function):
    """Broadcasts. Each row's part of the gradient is put on the grid before they are summed."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, shape: Any, groups: tuple[Group, ...]) -> Tensor:
        ctx.shape, ctx.groups = values.shape, groups
        return values.expand(shape)

    @staticmethod
    @unwatched
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        trailing = grads[0].shape[grads[0].ndim - len(ctx.shape) :]
        total = grid_total(grads[0].reshape(-1, trailing.numel()), 0).view(trailing)
        return _on_first_rank(total.sum_to_size(ctx.shape), ctx.groups), None, None


class _Linear(torch.autograd.Function):
    @staticmethod
    @unwatched
    def forward(ctx: Any, rows: Tensor, weight: Tensor, groups: tuple[Group, ...]) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.groups = groups
        return matmul(rows, weight.T)

    @staticmethod
    @unwatched_backward
    def backward(ctx: Any, saved: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        (rows, weight), grad, (cp, *others) = saved, grads[0].contiguous(), ctx.groups
        total, count = torch.zeros_like(weight, dtype=torch.float64), SLICES["float32"]
        add_product(total, sliced(grad.T, count, cp), sliced(rows.T, count, cp, right=True), cp)
        return matmul(grad, weight), _on_first_rank(total, tuple(others)), None
