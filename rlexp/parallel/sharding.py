"""What each rank holds of each parameter, and the sums over ranks that follow from it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from rlexp.parallel.groups import Group
from rlexp.parallel.shares import Cut


@dataclass(frozen=True)
class Shard:
    """A parameter's part on this rank: a cut of one dimension of its true shape."""

    dim: int
    cut: Cut

    def held_part(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.dim, self.cut.held.start, len(self.cut.held))

    def owned_part(self, local: Tensor) -> Tensor:
        skipped = self.cut.owned.start - self.cut.held.start
        return local.narrow(self.dim, skipped, len(self.cut.owned))

    def blank_whole(self, local: Tensor) -> Tensor:
        shape = list(local.shape)
        shape[self.dim] = self.cut.total
        return local.new_zeros(shape)


@dataclass(frozen=True)
class Sharding:
    """Parameters are plain local tensors; one with no entry in `shards` is whole on every rank."""

    group: Group
    shards: dict[Tensor, Shard] = field(default_factory=dict)

    def sum_shared_gradients(self) -> None:
        """Completes the gradient of weights that several ranks use, each for its own heads."""
        for parameter, shard in self.shards.items():
            if shard.cut.overlaps and parameter.grad is not None:
                whole = shard.blank_whole(parameter.grad)
                shard.held_part(whole).copy_(parameter.grad)
                parameter.grad.copy_(shard.held_part(self.group.sum_(whole)))

    def gradient_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        """The unsharded model's norm: each weight counts once, on the rank that owns it."""
        squares = parameters[0].new_zeros((), dtype=torch.float64)
        for gradient in self._owned_gradients(parameters):
            # Row by row, because one float32 sum over millions of terms loses digits.
            squares += torch.linalg.vector_norm(gradient, dim=-1).double().square().sum()
        return self.group.sum_(squares).sqrt().float()

    def whole(self, parameter: nn.Parameter, local: Tensor) -> Tensor:
        """Gathers a parameter's value or gradient into its true shape."""
        if (shard := self.shards.get(parameter)) is None:
            return local.detach().clone()
        whole = shard.blank_whole(local)
        shard.owned_part(shard.held_part(whole)).copy_(shard.owned_part(local.detach()))
        return self.group.sum_(whole)

    def _owned_gradients(self, parameters: list[nn.Parameter]) -> Iterator[Tensor]:
        for parameter in parameters:
            if parameter.grad is None:
                continue
            if shard := self.shards.get(parameter):
                yield shard.owned_part(parameter.grad)
            elif self.group.rank == 0:
                yield parameter.grad
