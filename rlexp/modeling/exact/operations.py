"""Gives each of torch's operations a form whose bits depend on no processor, order or batch.

It works below autograd, so a model's own code, its backward pass, the loss and the sampler all stay
as they are written.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rlexp.modeling.exact import functions, sums
from rlexp.modeling.exact.fusion import Fused
from rlexp.modeling.exact.products import matmul

Form = Callable[..., Any]  # It may return NotImplemented, for arguments that it does not cover.

_MOVES = """_chunk_cat _foreach_copy _local_scalar_dense _to_copy _unsafe_index _unsafe_view cat
clone constant_pad_nd copy embedding empty empty_like empty_strided eye fill flip full full_like
gather im2col index index_copy index_fill index_select lift_fresh masked_fill masked_scatter
masked_select new_empty new_empty_strided new_full new_ones new_zeros ones ones_like pixel_shuffle
pixel_unshuffle repeat repeat_interleave resize roll scalar_tensor scatter select_backward
select_scatter set slice_backward slice_scatter split_with_sizes_copy stack tril triu unsafe_split
where zero zeros zeros_like"""
# IEEE 754 allows each of these one result.
_ROUNDED_ALIKE = """abs amax amin ceil clamp clamp_max clamp_min floor frac hardtanh max maximum min
minimum nan_to_num neg reciprocal relu round sgn sign threshold_backward trunc"""
_OF_INTEGERS_TOO = (
    "exp",
    "expm1",
    "log",
    "log1p",
    "sqrt",
    "rsqrt",
    "sin",
    "cos",
    "tanh",
    "sigmoid",
)
_AS_THEY_ARE = frozenset(f"{_MOVES} {_ROUNDED_ALIKE}".split())


class ExactOperations(TorchDispatchMode):
    """`strangers` gets the names of operations that have no exact form, and ran as they are."""

    def __init__(self) -> None:
        super().__init__()
        self.strangers: set[str] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing here is traced, and the guard would cost as much as an operation.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        form, kwargs = _form_of(func), kwargs or {}
        if form is not None and (result := form(*args, **kwargs)) is not NotImplemented:
            return result
        result = func(*args, **kwargs)
        first = result[0] if isinstance(result, tuple | list) and result else result
        if _is_float(first) and any(map(_is_float, args)):
            self.strangers.add(func.overloadpacket.__name__.removesuffix("_"))
        return result


@cache
def _form_of(operation: Any) -> Form | None:
    full_name = operation.overloadpacket.__name__
    name = full_name.removesuffix("_")
    if operation.namespace != "aten" or operation.is_view or name in _AS_THEY_ARE:
        return operation
    if name in _MOSTLY_AS_THEY_ARE:
        return partial(_MOSTLY_AS_THEY_ARE[name], operation)
    if name not in _FORMS:
        return None

    def form(first: Any, *args: Any, **kwargs: Any) -> Any:
        if (dtype := kwargs.pop("dtype", None)) is not None:
            first = first.to(dtype)
        if name in _OF_INTEGERS_TOO and not first.is_floating_point():
            first = first.float()
        is_covered = not isinstance(first, Tensor) or (_is_float(first) and first.itemsize >= 4)
        if "out" in kwargs or not is_covered:
            return NotImplemented
        result = _FORMS[name](first, *args, **kwargs)
        return result if name == full_name or result is NotImplemented else first.copy_(result)

    return form


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and not value.is_meta


def _elementwise(function: Form, **defaults: Any) -> Form:
    """Fuses a function of equally shaped tensors. Its constants come after them."""
    fused = Fused(function)

    def form(*tensors: Tensor, **constants: Any) -> Tensor:
        flat = (each.reshape(-1) for each in tensors)
        return fused(*flat, *(defaults | constants).values()).view(tensors[0].shape)

    return form


def _along(function: Form, dim: int, *tensors: Tensor) -> Tensor:
    """Applies a function of rows, [rows, width], along a dimension."""
    moved = [each.movedim(dim, -1) for each in tensors]
    if not moved[0].numel():
        return tensors[0].clone()
    result = function(*(each.reshape(-1, each.shape[-1]) for each in moved))
    return result.reshape(moved[0].shape).movedim(-1, dim).contiguous()


def _unfused_sum(operation: Any, *args: Any, alpha: float = 1, **kwargs: Any) -> Tensor:
    """Multiplies by `alpha` first, which a kernel would fuse into the addition."""
    first, second, alpha = (*args, alpha)[:3]
    if alpha == 1:
        return operation(first, second, **kwargs)
    is_reversed = operation.overloadpacket is torch.ops.aten.rsub
    return operation(
        *((first * alpha, second) if is_reversed else (first, second * alpha)), **kwargs
    )


def _divide(operation: Any, dividend: Any, divisor: Any, **kwargs: Any) -> Tensor:
    """Keeps CUDA from multiplying by a number's reciprocal."""
    if isinstance(divisor, int | float) and getattr(dividend, "is_cuda", False):
        dtype, operation = torch.result_type(dividend, divisor), operation.overloadpacket
        divisor = dividend.new_full((), divisor, dtype=dtype)
    return operation(dividend, divisor, **kwargs)


def _multiply(operation: Any, first: Any, second: Any, **kwargs: Any) -> Tensor:
    """Takes complex numbers apart, since a kernel would fuse their products and sums."""
    if not (isinstance(second, Tensor) and second.is_complex() and first.is_complex()):
        return operation(first, second, **kwargs)
    (a, b), (c, d) = (
        torch.view_as_real(each.resolve_conj()).unbind(-1) for each in (first, second)
    )
    result = torch.complex(a * c - b * d, a * d + b * c)
    return first.copy_(result) if operation._schema.is_mutable else result


def _arange(operation: Any, *bounds: Any, **kwargs: Any) -> Tensor:
    result = operation(*bounds, **kwargs)
    if len(bounds) == 1 or not _is_float(result):
        return result
    start, _, step = (*bounds, 1)[:3]
    return _steps(result, start, step)


def _linspace(operation: Any, start: float, end: float, count: int, **kwargs: Any) -> Tensor:
    result = operation(start, end, count, **kwargs)
    return _steps(result, start, (end - start) / max(count - 1, 1)) if _is_float(result) else result


def _steps(like: Tensor, start: float, step: float) -> Tensor:
    return (torch.arange(len(like), device=like.device).double() * step + start).to(like.dtype)


def _index_put(
    operation: Any, target: Tensor, indices: Sequence[Any], values: Tensor, adds: bool = False
) -> Tensor:
    if not (adds and _is_float(target)):
        return operation(target, indices, values, adds)
    places = torch.ops.aten.index(_numbered(target), indices)
    total = _added_at(target, places, values.expand(places.shape))
    return target.copy_(total) if operation._schema.is_mutable else total


def _scatter_add(target: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    if index.shape[dim] == 1:  # No two values meet.
        return target.scatter_add(dim, index, values)
    return _added_at(target, _numbered(target).gather(dim, index), values)


def _numbered(tensor: Tensor) -> Tensor:
    return torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)


def _added_at(target: Tensor, places: Tensor, values: Tensor) -> Tensor:
    added = sums.scattered_total(values.reshape(-1, 1), places.flatten(), target.numel())
    return target + added.view(target.shape)


def _index_add(target: Tensor, dim: int, index: Tensor, values: Tensor, alpha: float = 1) -> Tensor:
    moved = target.movedim(dim, 0)
    rows = values.movedim(dim, 0).reshape(len(index), math.prod(moved.shape[1:]))
    added = sums.scattered_total(rows if alpha == 1 else rows * alpha, index.long(), len(moved))
    return target + added.view(moved.shape).movedim(0, dim)


def _sum(values: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    if not values.ndim:
        return values.clone()
    if keepdim and dim == [-1] and 0 < values.shape[-1] <= sums.MOST_TERMS:  # a norm's, so often
        return sums.fused_total(values, -1)
    dims = sorted(each % values.ndim for each in dim or range(values.ndim))
    result = sums.total_over(values, dims)
    return result if keepdim else result.squeeze(dims)


def _mean(values: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    count = math.prod(values.shape[each] for each in dim) if dim else values.numel()
    return _sum(values, dim, keepdim) * (1 / count if count else math.nan)


def _vector_norm(values: Tensor, order: float = 2, *dims: Any) -> Any:
    if order not in (1, 2):
        return NotImplemented
    return _sum(values.abs(), *dims) if order == 1 else _sqrt(_sum(values * values, *dims))


def _logsumexp(values: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    largest = values.amax(tuple(dim), keepdim=True).nan_to_num(math.nan, 0, 0)
    result = functions.log(_sum(_exp(values - largest), dim, keepdim=True)) + largest
    return result if keepdim else result.squeeze(tuple(dim))


def _log_softmax(logits: Tensor) -> Tensor:
    largest, total = _exp_total(logits)
    return (logits - largest).sub_(functions.log(total))


def _layer_norm(
    values: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    dims, values = range(-len(shape), 0), values.contiguous()
    centred = values - (mean := _mean(values, dims, keepdim=True))
    unit = centred * (inverse := _rsqrt(_mean(centred * centred, dims, keepdim=True) + eps))
    unit = unit if weight is None else unit * weight
    return unit if bias is None else unit + bias, mean, inverse


def _layer_norm_backward(
    grad: Tensor,
    values: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    inverse: Tensor,
    weight: Tensor | None,
    _bias: Tensor | None,
    wanted: Sequence[bool],
) -> Any:
    if any(wanted[1:]):
        return NotImplemented
    average = partial(_mean, dim=range(-len(shape), 0), keepdim=True)
    grad, unit = grad if weight is None else grad * weight, (values - mean) * inverse
    return (grad - average(grad) - unit * average(grad * unit)) * inverse, None, None


def _patch_convolution(
    values: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
) -> Any:
    """Covers a vision tower's embedding of patches, as a product."""
    if is_transposed or groups > 1 or any(padding) or max(dilation) > 1:
        return NotImplemented
    for dim, size in enumerate(weight.shape[2:]):
        values = values.unfold(2 + dim, size, stride[dim % len(stride)])
    patches = values.movedim(1, weight.ndim - 1).flatten(weight.ndim - 1)
    output = matmul(patches.flatten(0, -2), weight.flatten(1).T).view(*patches.shape[:-1], -1)
    return (output if bias is None else output + bias).movedim(-1, 1).contiguous()


def _average_pool(
    values: Tensor, size: Sequence[int], stride: Sequence[int] = (), *others: Any
) -> Any:
    if any(others[0] if others else ()) or any(others[1:2]):  # padding, or partial windows
        return NotImplemented
    for place in (0, -1):  # Each adds a dimension, so the next to unfold is again at -2.
        values = values.unfold(-2, size[place], (stride or size)[place])
    return _mean(values, (-2, -1))


def _top_k(values: Tensor, count: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    """Gives a tie to the lower index, and always sorts. Each value gets a unique integer key."""
    moved = (values if largest else -values).movedim(dim, -1)
    bits = (moved.float() + 0).view(torch.int32).long()  # Adding 0 turns -0 into 0.
    ordered = bits.where(bits >= 0, -(bits & 0x7FFFFFFF))
    keys = (ordered << 32) - torch.arange(moved.shape[-1], device=values.device)
    indices = keys.topk(count).indices.movedim(-1, dim)
    return values.gather(dim, indices), indices


def _sort(values: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return tuple(values.sort(stable=True, dim=dim, descending=descending))


def _power(base: Any, exponent: Any) -> Tensor:
    if isinstance(base, Tensor):
        return functions.power(base, exponent)
    whole = torch.full_like(exponent, base, dtype=torch.float64)
    return functions.power(whole, exponent).to(torch.result_type(base, exponent))


def _softplus(values: Tensor, beta: float = 1, _threshold: float = 20) -> Tensor:
    return functions.softplus(values * beta) * (1 / beta)


def _affine(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    return NotImplemented if factors else matmul(left, right) + bias


_exp, _sqrt, _sigmoid = map(_elementwise, (functions.exp, functions.sqrt, functions.sigmoid))
_rsqrt = _elementwise(lambda values: 1 / functions.sqrt(values))
_exp_total, _softmax = Fused(functions.exp_total), Fused(functions.softmax)
_softmax_backward = Fused(functions.softmax_backward)
_log_softmax_backward = Fused(functions.log_softmax_backward)

_MOSTLY_AS_THEY_ARE: dict[str, Form] = {
    **dict.fromkeys(("add", "sub", "rsub"), _unfused_sum),
    "mul": _multiply,
    "div": _divide,
    "arange": _arange,
    "linspace": _linspace,
    "index_put": _index_put,
}
_FORMS: dict[str, Form] = {
    **{
        name: _elementwise(getattr(functions, name))
        for name in ("expm1", "sin", "cos", "tanh", "erf", "silu", "silu_backward")
    },
    "exp": _exp,
    "log": _elementwise(functions.log),
    "log1p": functions.log1p,
    "sqrt": _sqrt,
    "rsqrt": _rsqrt,
    "pow": _power,
    "polar": lambda size, angle: torch.complex(
        size * functions.cos(angle), size * functions.sin(angle)
    ),
    "gelu": _elementwise(functions.gelu, approximate="none"),
    "gelu_backward": _elementwise(functions.gelu_backward, approximate="none"),
    "tanh_backward": lambda grad, result: grad * (1 - result * result),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda grad, result: grad * (1 - result) * result,
    "softplus": _softplus,
    "softplus_backward": lambda grad, values, beta, _: grad * _sigmoid(values * beta),
    "log_sigmoid_forward": lambda values: (-functions.softplus(-values), values.new_empty(0)),
    "log_sigmoid_backward": lambda grad, values, _: grad * _sigmoid(-values),
    "addcmul": lambda base, left, right, value=1: (
        base + (left if value == 1 else left * value) * right
    ),
    "sum": _sum,
    "mean": _mean,
    "cumsum": sums.running_total,
    "linalg_vector_norm": _vector_norm,
    "logsumexp": _logsumexp,
    "index_add": _index_add,
    "scatter_add": _scatter_add,
    "_softmax": lambda logits, dim, _: _along(_softmax, dim, logits),
    "_softmax_backward_data": lambda grad, out, dim, _: _along(_softmax_backward, dim, grad, out),
    "_log_softmax": lambda logits, dim, _: _along(_log_softmax, dim, logits),
    "_log_softmax_backward_data": lambda grad, out, dim, _: _along(
        _log_softmax_backward, dim, grad, out
    ),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "mm": matmul,
    "addmm": _affine,
    "bmm": sums.batched_product,
    "convolution": _patch_convolution,
    "avg_pool2d": _average_pool,
    "topk": _top_k,
    "sort": _sort,
}
