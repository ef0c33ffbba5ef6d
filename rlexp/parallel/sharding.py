"""What each rank holds of each tensor, and the sums over ranks that follow from it."""

import hashlib
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from rlexp.parallel.collectives import all_reduce_many
from rlexp.parallel.cuts import Cut
from rlexp.parallel.mesh import Mesh

# The indices along each dimension of a tensor's true shape. They are a range, except along the
# dimension in which a fused weight, such as [q; k; v], is cut part by part.
Box = tuple[Sequence[int], ...]
Tensors = Mapping[str, Tensor]


def index_of(box: Box) -> tuple[slice | list[int], ...]:
    return tuple(slice(r.start, r.stop) if isinstance(r, range) else list(r) for r in box)


def part_of(whole: Tensor, box: Box) -> Tensor:
    return whole[index_of(box)]


@dataclass(frozen=True)
class Shard:
    """A rank's part of a tensor. Several ranks may hold an element, and exactly one owns it."""

    held: Box
    owned: Box | None
    partial: bool = False  # whether several tensor-parallel ranks add to an element's gradient

    @classmethod
    def whole(cls, shape: torch.Size, *, owned: bool) -> "Shard":
        box = tuple(map(range, shape))
        return cls(box, box if owned else None)

    @classmethod
    def cut(cls, shape: torch.Size, dim: int, *parts: Cut) -> "Shard":
        """Cuts a dimension that consists of these parts, one after the other."""
        starts = list(itertools.accumulate((part.total for part in parts), initial=0))

        def box(runs: Sequence[range]) -> Box:
            indices = (start + i for start, run in zip(starts, runs, strict=False) for i in run)
            along = runs[0] if len(runs) == 1 else tuple(indices)
            return (*map(range, shape[:dim]), along, *map(range, shape[dim + 1 :]))

        held, owned = box([part.held for part in parts]), box([part.owned for part in parts])
        return cls(held, owned if owned[dim] else None, any(part.overlaps for part in parts))

    def chunk(self, rank: int, ranks: int) -> "Shard":
        """Returns a rank's FSDP shard of this part, cut along dimension 0 as torch.chunk does."""
        size = -(-len(self.held[0]) // ranks)
        return self.rows(range(rank * size, (rank + 1) * size))

    def rows(self, kept: range) -> "Shard":
        """Returns some of this part's rows, given by their places in it."""
        rows = self.held[0][kept.start : kept.stop]
        held, owned = (rows, *self.held[1:]), self.owned
        if owned is None or not rows:
            return replace(self, held=held, owned=None)
        common = owned[0][bisect_left(owned[0], rows[0]) : bisect_right(owned[0], rows[-1])]
        return replace(self, held=held, owned=(common, *owned[1:]) if common else None)

    def held_part(self, whole: Tensor) -> Tensor:
        return part_of(whole, self.held)

    def owned_part(self, local: Tensor) -> Tensor:
        assert self.owned is not None
        return part_of(local, tuple(map(_places, self.owned, self.held)))


def _places(some: Sequence[int], among: Sequence[int]) -> Sequence[int]:
    if some == among:
        return range(len(among))
    if isinstance(some, range):
        return range(some.start - among[0], some.stop - among[0])
    return [bisect_left(among, index) for index in some]


@dataclass(frozen=True)
class Sharding:
    """How a model's tensors are sharded, by name. A tied pair has the embedding's name."""

    mesh: Mesh
    catalogue: Tensors  # every weight and stored buffer of every stage, with no data
    shards: Mapping[str, Shard]
    tensors: Tensors  # this rank's, as the module has them
    bridged: str | None  # the tied weight, where the first and last stage each hold a copy
    uncut: frozenset[str] = frozenset()  # Each tp rank holds these, and gets their whole gradient.
    everywhere: frozenset[str] = frozenset()  # Each stage holds these, and adds to their gradient.

    def weights(self) -> dict[str, Tensor]:
        """Returns this rank's shards as plain local tensors, which share the weights' memory."""
        return {name: self.weight(name) for name in self.tensors}

    def weight(self, name: str) -> Tensor:
        return _local(self.tensors[name])

    def take_gradients(self) -> dict[str, Tensor]:
        """Returns this rank's gradients, summed where ranks share a weight, and clears `.grad`."""
        gradients = {}
        for name, parameter in self.tensors.items():
            if parameter.requires_grad:
                # With no gradient AdamW would skip it, and the update would depend on which
                # backward passes were saved.
                found, parameter.grad = parameter.grad, None
                gradients[name] = (
                    torch.zeros_like(_local(parameter)) if found is None else _local(found)
                )
        return self.completed(gradients)

    def completed(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """Sums, in place, the gradients of weights that several ranks hold.

        All who hold an element end with the same bits, so that their copies never drift apart.
        """
        mesh, complete = self.mesh, {}
        for name, gradient in gradients.items():
            if self.shards[name].partial:
                self._sum_partial(name, gradient)
            else:
                complete[name] = gradient
        all_reduce_many(list(complete.values()), mesh.replicas, mesh.device)
        # Each tp rank has summed these over its own NCCL ring, and so has rounded in its own way.
        uncut = [gradient for name, gradient in complete.items() if name in self.uncut]
        for gradient in uncut if mesh.tp.rank else ():
            gradient.zero_()
        all_reduce_many(uncut, mesh.tp, mesh.device)
        shared = [gradients[name] for name in sorted(self.everywhere & gradients.keys())]
        all_reduce_many(shared, mesh.pp, mesh.device)
        if self.bridged is not None and self.bridged in gradients:
            self._sum_bridged(gradients[self.bridged])
        return gradients

    def norm(self, gradients: Tensors) -> Tensor:
        """Returns the global gradient norm. Each element counts once, on the rank that owns it."""
        squares = torch.zeros((), dtype=torch.float64, device=self.mesh.device)
        for owned in self.owned(gradients).values():
            # Row by row, because one float32 sum over millions of terms loses digits.
            squares += torch.linalg.vector_norm(owned, dim=-1).double().square().sum()
        return self.mesh.world.all_reduce(squares).sqrt().float()

    def owned(self, parts: Tensors) -> dict[str, Tensor]:
        shards = {name: self.shards[name] for name in parts}
        return {n: s.owned_part(parts[n]) for n, s in shards.items() if s.owned is not None}

    def whole(self, name: str, parts: Tensors) -> Tensor:
        """Gathers a weight or its gradient into its true shape, on every rank."""
        whole = torch.zeros_like(self.catalogue[name], device=self.mesh.device)
        if name in parts and (shard := self.shards[name]).owned is not None:
            whole[index_of(shard.owned)] = shard.owned_part(parts[name]).to(whole)
        return self.mesh.world.all_reduce(whole)

    def digest(self) -> str:
        """Returns the SHA-256 of all unsharded weights, which is the same under any layout."""
        weights, digest = self.weights(), hashlib.sha256()
        for name in self.catalogue:
            # Summing over ranks turns -0 into 0, and so does adding 0.
            digest.update((self.whole(name, weights) + 0).cpu().numpy().data)
        return digest.hexdigest()

    def _sum_partial(self, name: str, gradient: Tensor) -> None:
        shard, shape = self.shards[name], self.catalogue[name].shape
        whole = gradient.new_zeros(shape, device=self.mesh.device)
        whole[index_of(shard.held)] = gradient.to(whole)
        gradient.copy_(shard.held_part(self.mesh.stage.all_reduce(whole)))

    def _sum_bridged(self, gradient: Tensor) -> None:
        """Sums a tied weight's gradient over the first and last stage. Both get the same bits."""
        ours, twin = gradient.to(self.mesh.device), self.mesh.pp.size - 1 - self.mesh.pp.rank
        theirs = torch.empty_like(ours)
        self.mesh.pp.send_recv((ours, twin), (theirs, twin))
        gradient += theirs.to(gradient.device)


def _local(tensor: Tensor | None) -> Tensor:
    assert tensor is not None
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
