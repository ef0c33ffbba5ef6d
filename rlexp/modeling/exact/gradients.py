"""Each weight's gradient over a step, and their norm."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from rlexp.modeling.exact.arithmetic import scale_of
from rlexp.parallel.sharding import Shard, Sharding, Tensors

_BITS, _BLOCK = 21, 2048  # a sum of 2,048 squares of 21-bit integers is exact in float64


class GradientAccumulator:
    """Sums gradients in float64, in place of autograd, which would do so in float32.

    Every term is on a fixed grid, so it makes no difference which rank or pass brought it.
    """

    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self._buffers: dict[str, Tensor] = {}

    def buffer(self, name: str) -> Tensor:
        """Returns a weight's running sum, for its whole tensor-parallel part even under FSDP."""
        if name not in self._buffers:
            shape, device = self._sharding.tensors[name].shape, self._sharding.mesh.device
            self._buffers[name] = torch.zeros(shape, dtype=torch.float64, device=device)
        return self._buffers[name]

    def reduce(self) -> dict[str, Tensor]:
        """Sums the buffers over ranks and empties them. Returns this rank's shards."""
        sharding, sharers, gradients = self._sharding, self._sharding.mesh.fsdp, {}
        weights = sharding.weights()
        for name in weights:
            if sharding.tensors[name].requires_grad:
                gradient = sharers.all_reduce(self.buffer(name))
                del self._buffers[name]
                if isinstance(sharding.tensors[name], DTensor):
                    whole = Shard.whole(gradient.shape, owned=True)
                    gradient = whole.chunk(sharers.rank, sharers.size).held_part(gradient)
                gradients[name] = gradient
        sharding.completed(gradients)
        return {name: gradients.pop(name).to(weights[name]) for name in list(gradients)}


def norm(sharding: Sharding, gradients: Tensors) -> Tensor:
    """Returns the gradient norm. Elements are rounded to one scale, and squared as integers."""
    mesh, owned = sharding.mesh, [g for g in sharding.owned(gradients).values() if g.numel()]
    peaks = [part.abs().max().to(mesh.device) for part in owned]
    peaks.append(torch.zeros((), device=mesh.device))
    unit = scale_of(torch.stack(peaks), mesh.world).item() * 2.0 ** (1 - _BITS)
    if not math.isfinite(unit):
        return torch.tensor(math.nan, device=mesh.device)
    squares = 0
    for part in owned:
        integers = F.pad((part.flatten() / unit).round_(), (0, -part.numel() % _BLOCK)).double()
        squares += sum(integers.mul_(integers).view(-1, _BLOCK).sum(-1).long().tolist())
    return torch.tensor(
        math.sqrt(sum(mesh.world.all_gather_object(squares))) * unit, device=mesh.device
    )
