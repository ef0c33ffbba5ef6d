"""The cross-rank operations that gradients flow through, and the one that sums them.

Every tensor- or context-parallel rank computes the same loss, so the gradient of a tensor that
all ranks hold whole is already complete on each. That fixes each backward pass below.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlexp.batching.micro_batches import fill
from rlexp.parallel.groups import Group

_BUCKET_VALUES = 2**24
_CPU_BUCKET_VALUES = 2**16  # There, copying more into a bucket takes longer than a collective.


def fan_out(whole: Tensor, group: Group) -> Tensor:
    """Returns its input, and all-reduces the gradient in the backward pass."""
    return whole if group.size == 1 else _FanOut.apply(whole, group)


def sum_parts(part: Tensor, group: Group) -> Tensor:
    return part if group.size == 1 else _SumParts.apply(part, group)


def stack_parts(part: Tensor, group: Group) -> Tensor:
    """Stacks the ranks' equally shaped parts along a new first dimension."""
    return _StackParts.apply(part, group)


def join_parts(part: Tensor, group: Group) -> Tensor:
    """Concatenates the ranks' equally shaped parts along the last dimension."""
    return part if group.size == 1 else torch.cat(stack_parts(part, group).unbind(), dim=-1)


def gather_rows(part: Tensor, group: Group) -> Tensor:
    """All-gathers the ranks' equally many rows. The backward pass sums gradients over ranks."""
    return fan_out(stack_parts(part, group), group).flatten(0, 1)


def exchange(rows: Tensor, sent: Sequence[int], received: Sequence[int], group: Group) -> Tensor:
    """Makes an all-to-all. Each row's gradient goes back to the rank that it came from."""
    return _Exchange.apply(rows, sent, received, group)


def all_reduce_many(tensors: Sequence[Tensor], group: Group, device: torch.device) -> None:
    """Sums each tensor over the ranks, in place. Small ones share a collective."""
    sizes = [tensor.numel() for tensor in tensors] if group.size > 1 else []
    for indices in fill(sizes, _CPU_BUCKET_VALUES if device.type == "cpu" else _BUCKET_VALUES):
        bucket = [tensors[index] for index in indices]
        if len(bucket) == 1 and bucket[0].is_contiguous() and bucket[0].device.type == device.type:
            group.all_reduce(bucket[0])
            continue
        flat = group.all_reduce(torch.cat([tensor.flatten() for tensor in bucket]).to(device))
        for tensor, total in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(total.view_as(tensor))


def _summed(tensor: Tensor, group: Group) -> Tensor:
    return group.all_reduce(tensor.clone(memory_format=torch.contiguous_format))


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _summed(grads[0], ctx.group), None


class _SumParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        return _summed(part, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


class _StackParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        ctx.rank = group.rank
        return group.all_gather(part)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0][ctx.rank], None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: Sequence[int], received: Sequence[int], group: Group
    ) -> Tensor:
        ctx.back, ctx.group = (received, sent), group
        return group.all_to_all(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.group.all_to_all(grads[0], *ctx.back), None, None, None
