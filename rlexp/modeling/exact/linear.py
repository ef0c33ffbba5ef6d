"""The exact product with a weight, in all three directions, for linear layers and experts alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlexp.kernels.copies import Siblings
from rlexp.kernels.nf4 import Weight, plain, weight_of
from rlexp.modeling.exact.fusion import unwatched, unwatched_backward
from rlexp.modeling.exact.gradients import GradientAccumulator
from rlexp.modeling.exact.products import Sliced, add_product, product, sliced
from rlexp.modeling.exact.sums import grid_total
from rlexp.parallel.groups import Group
from rlexp.parallel.linear import ParallelLinear


class Run(NamedTuple):
    """Consecutive rows of one pass that meet the same matrix. Their gradient is one product."""

    matrix: int
    rows: slice


@dataclass
class Arithmetic:
    """What all of a model's products share."""

    slices: int
    accumulator: GradientAccumulator
    # While no weight can change, each is sliced once. Training slices a weight for each use, which
    # takes no memory and so leaves FSDP's savings as they are.
    cache: dict[Any, Any] | None = None


@dataclass(frozen=True, eq=False)
class Projection:
    """Applies a weight of [out, in], or a stack of them, as a tensor-parallel layer."""

    arithmetic: Arithmetic
    name: str
    inputs: Group  # These ranks each hold some of the input features,
    outputs: Group  # and these some of the output features.
    bias: str | None = None  # the name of one that is trained
    is_transposed: bool = False
    counts: bool = True  # False where another rank has the same gradient, and the two are summed

    def matrices(self, weight: Weight) -> Tensor:
        stack = values if (values := plain(weight)).ndim == 3 else values[None]
        return stack.mT if self.is_transposed else stack

    def sliced_weight(self, matrix: Tensor) -> Sliced:
        return sliced(matrix, self.arithmetic.slices, self.inputs, right=True)

    def sliced_rows(self, rows: Tensor) -> Sliced:
        return sliced(rows.contiguous(), self.arithmetic.slices, self.inputs)

    def __call__(
        self, rows: Tensor, weight: Weight, bias: Tensor | None, runs: Sequence[Run]
    ) -> Tensor:
        return _Projected.apply(rows, weight, bias, self, runs)


class _Projected(torch.autograd.Function):
    @staticmethod
    @unwatched
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Weight,
        bias: Tensor | None,
        how: Projection,
        runs: Sequence[Run],
    ) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None)
        ctx.weight, ctx.how, ctx.runs = weight, how, runs
        left, matrices = how.sliced_rows(rows), how.matrices(weight)
        parts = [
            product(left.rows(own), how.sliced_weight(matrices[number]), how.inputs)
            for number, own in runs
        ]
        return joined(parts) if bias is None else joined(parts).add_(bias)

    @staticmethod
    @unwatched_backward
    def backward(ctx: Any, saved: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (rows,), weight, grad, how = saved, ctx.weight, grads[0].contiguous(), ctx.how
        if how.bias:
            how.arithmetic.accumulator.buffer(how.bias).add_(grid_total(grad, 0))
        if rows is not None:
            _add_weight_gradient(how, rows, grad, ctx.runs)
        of_rows = _input_gradient(how, weight, grad, ctx.runs) if ctx.needs_input_grad[0] else None
        return of_rows, None, None, None, None


def _add_weight_gradient(how: Projection, rows: Tensor, grad: Tensor, runs: Sequence[Run]) -> None:
    """Sums over each run's rows, some of which the other context-parallel ranks hold."""
    accumulator, count = how.arithmetic.accumulator, how.arithmetic.slices
    buffer, cp = accumulator.buffer(how.name), accumulator.sharding.mesh.cp
    first, second = (rows, grad) if how.is_transposed else (grad, rows)
    for number, own in runs if how.counts else ():
        left, right = sliced(first[own].T, count, cp), sliced(second[own].T, count, cp, right=True)
        add_product(buffer[number] if buffer.ndim == 3 else buffer, left, right, cp)


def _input_gradient(how: Projection, weight: Weight, grad: Tensor, runs: Sequence[Run]) -> Tensor:
    """It is already summed over ranks, and the block sums again, so only rank 0 returns it."""
    count, group, matrices = how.arithmetic.slices, how.outputs, how.matrices(weight)
    left = sliced(grad, count, group)
    parts = [
        product(left.rows(own), sliced(matrices[number].T, count, group, right=True), group)
        for number, own in runs
    ]
    return joined(parts) if group.rank == 0 else joined(parts).zero_()


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


@dataclass(frozen=True)
class LinearKernel:
    """Takes the place of a linear layer's kernel."""

    projection: Projection

    def __call__(self, layer: ParallelLinear, features: Tensor) -> Tensor:
        if not features.numel() and features.ndim > 2:  # The model's own call of its head.
            return features.new_empty(*features.shape[:-1], len(layer.weight))
        cache = self.projection.arithmetic.cache
        if cache is not None and not torch.is_grad_enabled():
            return layer.with_adapter(self._cached(layer, features, cache), features)
        # One node takes the gradient of the weight's and the adapter's input, as under FSDP.
        rows = features.reshape(-1, features.shape[-1])
        output = self.projection(
            rows, weight_of(layer, "weight"), layer.bias, [Run(0, slice(None))]
        )
        return layer.with_adapter(output, rows).unflatten(0, features.shape[:-1])

    @unwatched
    def _cached(self, layer: ParallelLinear, features: Tensor, cache: dict[Any, Any]) -> Tensor:
        if layer not in cache:
            weights = _SlicedWeights(layer.siblings)
            cache |= dict.fromkeys(layer.siblings, Siblings(layer.siblings, weights.products))
        output = cache[layer].product(layer, features)
        return output if layer.bias is None else output + layer.bias


class _SlicedWeights:
    """The weights of layers with one input, as one factor."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._how = how = layers[0].kernel.projection
        matrices = [how.matrices(weight_of(each, "weight"))[0] for each in layers]
        self._widths, self._weights = list(map(len, matrices)), how.sliced_weight(joined(matrices))

    def products(self, features: Tensor) -> list[Tensor]:
        rows = self._how.sliced_rows(features.flatten(0, -2))
        output = product(rows, self._weights, self._how.inputs)
        parts = output.view(*features.shape[:-1], output.shape[1]).split_with_sizes(
            self._widths, -1
        )
        return [part.contiguous() for part in parts]
