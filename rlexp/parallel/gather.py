"""Puts whole tensors together on every rank, from the parts that their owners hold."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from rlexp.parallel.sharding import Shard, Sharding, Tensors, part_of

ALIGNMENT = 16  # bytes


class Gatherer:
    """All ranks build it together, and call it together.

    Each copy of the weights gathers its own, so nothing passes between `shard_size` groups.
    """

    def __init__(self, sharding: Sharding) -> None:
        self._sharding, mesh = sharding, sharding.mesh
        self._group = mesh.copy or mesh.stage
        owned = {n: shard.owned for n, shard in sharding.shards.items() if shard.owned is not None}
        # Only the first copy has owners. In the others, their twins stand in for them.
        self._boxes = self._group.all_gather_object(mesh.replicas.all_gather_object(owned)[0])
        stages = mesh.pp.all_gather_object({name for boxes in self._boxes for name in boxes})
        self._stage_of = {name: stage for stage, names in enumerate(stages) for name in names}

    def __call__(self, wholes: Tensors) -> None:
        """Fills contiguous tensors of the weights' true shapes, in whichever dtype they have."""
        regions = [
            {name: part_of(whole, boxes[name]) for name, whole in wholes.items() if name in boxes}
            for boxes in self._boxes
        ]
        rank, sharding = self._group.rank, self._sharding
        for name, region in regions[rank].items():
            shard = Shard(sharding.shards[name].held, self._boxes[rank][name])
            region.copy_(shard.owned_part(sharding.weight(name)))
        if self._group.size > 1 and any(regions):
            self._exchange([list(each.values()) for each in regions])
        self._pass_between_stages(wholes)

    def _exchange(self, regions: Sequence[Sequence[Tensor]]) -> None:
        size, own = max(_starts(each)[-1] for each in regions), regions[self._group.rank]
        outgoing = torch.empty(size, dtype=torch.uint8, device=self._sharding.mesh.device)
        for place, region in zip(_places(outgoing, own), own, strict=True):
            place.copy_(region)
        for incoming, theirs in zip(self._group.all_gather(outgoing), regions, strict=True):
            for place, region in zip(_places(incoming, theirs), theirs, strict=True):
                region.copy_(place)

    def _pass_between_stages(self, wholes: Tensors) -> None:
        stages = self._sharding.mesh.pp
        for name, whole in wholes.items():
            if (owner := self._stage_of[name]) != stages.rank:
                stages.send_recv(receive=(whole, owner))
                continue
            for other in range(stages.size):
                if other != owner:
                    stages.send_recv(send=(whole, other))


def _starts(regions: Sequence[Tensor]) -> list[int]:
    sizes = (region.nbytes + -region.nbytes % ALIGNMENT for region in regions)
    return list(itertools.accumulate(sizes, initial=0))


def _places(buffer: Tensor, regions: Sequence[Tensor]) -> list[Tensor]:
    """Lays tensors like `regions` out in a buffer of bytes."""
    return [
        buffer[start : start + region.nbytes].view(region.dtype).view(region.shape)
        for start, region in zip(_starts(regions), regions, strict=False)
    ]
