"""Each weight's gradient over a step, and their norm."""

import math
from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from rlexp.modeling.exact.fusion import Fused
from rlexp.modeling.exact.sums import scale_of
from rlexp.modeling.lora.adapter import block_of
from rlexp.parallel.groups import ProcessGroup
from rlexp.parallel.sharding import Sharding, Tensors

_BITS, _BLOCK = 21, 2**20  # A sum of 2^20 squares of 21-bit integers fits in an int64.


class GradientAccumulator:
    """Sums gradients in float64, in place of autograd and FSDP, which would do so in float32.

    Every term is on a fixed grid, so it makes no difference which rank or pass brought it. Under
    FSDP only one layer's sums are whole. They are shared out when the backward pass moves on, so
    all ranks must ask for the same buffers, in the same order of layers.
    """

    def __init__(self, sharding: Sharding) -> None:
        self.sharding = sharding
        self._sums: dict[str, Tensor] = {}  # this rank's shards
        self._unshared: dict[str, Tensor] = {}

    def buffer(self, name: str) -> Tensor:
        """Returns the tensor to add to, for a weight's whole tensor-parallel part."""
        weight = self.sharding.tensors[name]
        if not isinstance(weight, DTensor) or (ranks := weight.device_mesh.size()) == 1:
            return self._sum(name)
        if name not in self._unshared:
            if any(block_of(other) != block_of(name) for other in self._unshared):
                self._share_out()
            rows, *others = weight.shape
            self._unshared[name] = self._zeros(rows + -rows % ranks, *others)
        return self._unshared[name][: len(weight)]

    def reduce(self) -> dict[str, Tensor]:
        """Completes the sums over ranks, and empties them. Returns this rank's shards."""
        self._share_out()
        weights, tensors = self.sharding.weights(), self.sharding.tensors
        gradients = {name: self._sum(name) for name in weights if tensors[name].requires_grad}
        self._sums = {}
        self.sharding.completed(gradients)
        return {name: gradients.pop(name).to(weights[name]) for name in list(gradients)}

    def _sum(self, name: str) -> Tensor:
        if name not in self._sums:
            self._sums[name] = self._zeros(*map(len, self.sharding.shards[name].held))
        return self._sums[name]

    def _share_out(self) -> None:
        mesh, tensors = self.sharding.mesh, self.sharding.tensors
        for name in sorted(self._unshared):
            whole, own = self._unshared.pop(name), self._sum(name)
            ranks = cast(DTensor, tensors[name]).device_mesh.size()
            sharers = mesh.fsdp if ranks == mesh.fsdp.size else mesh.expert_fsdp
            assert isinstance(sharers, ProcessGroup)
            part = whole.new_empty(len(whole) // sharers.size, *whole.shape[1:])
            sharers.reduce_scatter(part, whole)
            own += part[: len(own)]

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self.sharding.mesh.device)


def norm(sharding: Sharding, gradients: Tensors) -> Tensor:
    """Returns the gradient norm. Elements are rounded to one scale, and squared as integers."""
    mesh, owned = sharding.mesh, sharding.owned(gradients).values()
    blocks = [block for each in owned if each.numel() for block in each.flatten().split(_BLOCK)]
    peaks = [torch.zeros((), device=mesh.device), *(_peak(b).to(mesh.device) for b in blocks)]
    unit = scale_of(mesh.world.all_gather(torch.stack(peaks).amax()).amax()) * 2.0 ** (1 - _BITS)
    if not unit.isfinite():
        return torch.tensor(math.nan, device=mesh.device)
    squares = [_squares(block, unit.to(block.device)) for block in blocks]
    total = sum(mesh.world.all_gather_object(sum(map(int, squares))))
    return torch.tensor(math.sqrt(total) * unit.item(), device=mesh.device)


@Fused
def _peak(values: Tensor) -> Tensor:
    return values.abs().amax()


@Fused
def _squares(values: Tensor, unit: Tensor) -> Tensor:
    integers = (values * (1 / unit)).round().long()
    return (integers * integers).sum()
