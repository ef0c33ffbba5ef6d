"""What each rank holds of each tensor, and the sums over ranks that follow from it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from rlexp.parallel.collectives import all_reduce_many
from rlexp.parallel.cuts import Cut
from rlexp.parallel.mesh import Mesh

Box = tuple[range, ...]  # one range for each dimension of a tensor's true shape
Tensors = Mapping[str, Tensor]


def part_of(whole: Tensor, box: Box) -> Tensor:
    return whole[tuple(slice(r.start, r.stop) for r in box)]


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
    def cut(cls, shape: torch.Size, dim: int, cut: Cut) -> "Shard":
        box = tuple(map(range, shape))
        held, owned = ((*box[:dim], part, *box[dim + 1 :]) for part in (cut.held, cut.owned))
        return cls(held, owned if cut.owned else None, cut.overlaps)

    def chunk(self, rank: int, ranks: int) -> "Shard":
        """Returns a rank's FSDP shard of this part, cut along dimension 0 as torch.chunk does."""
        size = -(-len(self.held[0]) // ranks)
        rows = self.held[0][rank * size : (rank + 1) * size]
        held = (rows, *self.held[1:])
        if self.owned is None:
            return replace(self, held=held)
        owned = range(max(rows.start, self.owned[0].start), min(rows.stop, self.owned[0].stop))
        return replace(self, held=held, owned=(owned, *self.owned[1:]) if owned else None)

    def held_part(self, whole: Tensor) -> Tensor:
        return part_of(whole, self.held)

    def owned_part(self, local: Tensor) -> Tensor:
        assert self.owned is not None
        pairs = zip(self.owned, self.held, strict=True)
        return local[tuple(slice(o.start - h.start, o.stop - h.start) for o, h in pairs)]


@dataclass(frozen=True)
class Sharding:
    """How a model's tensors are sharded, by name. A tied pair has the embedding's name."""

    mesh: Mesh
    catalogue: Tensors  # every weight and stored buffer of every stage, with no data
    shards: Mapping[str, Shard]
    tensors: Tensors  # this rank's, as the module has them
    bridged: str | None  # the tied weight, where the first and last stage each hold a copy
    uncut: frozenset[str] = frozenset()  # Each tp rank holds these, and gets their whole gradient.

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

    def contribute(self, name: str, parts: Tensors, whole: Tensor) -> Tensor:
        """Writes what this rank owns into a tensor of the true shape, and returns that region."""
        if name not in parts or (shard := self.shards[name]).owned is None:
            return whole.new_empty(0)
        return shard.owned_part(shard.held_part(whole)).copy_(shard.owned_part(parts[name]))

    def whole(self, name: str, parts: Tensors) -> Tensor:
        """Gathers a weight or its gradient into its true shape, on every rank."""
        whole = torch.zeros_like(self.catalogue[name], device=self.mesh.device)
        self.contribute(name, parts, whole)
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
        shard.held_part(whole).copy_(gradient)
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
