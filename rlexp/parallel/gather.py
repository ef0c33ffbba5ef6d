"""Puts whole tensors together on every rank, from the parts that their owners hold."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rlexp.parallel.sharding import Box, Shard, Sharding, Tensors, index_of, part_of

ALIGNMENT = 16  # bytes


class Gatherer:
    """All ranks build it together, and call it together.

    Each copy of the weights gathers its own, so nothing passes between `shard_size` groups.
    """

    def __init__(self, sharding: Sharding) -> None:
        self._sharding, mesh = sharding, sharding.mesh
        self._group = mesh.copy
        owned = {n: shard.owned for n, shard in sharding.shards.items() if shard.owned is not None}
        # Only the first copy has owners. In the others, their twins stand in for them.
        self._boxes = self._group.all_gather_object(mesh.replicas.all_gather_object(owned)[0])
        stages = mesh.pp.all_gather_object({name for boxes in self._boxes for name in boxes})
        self._stage_of = {name: stage for stage, names in enumerate(stages) for name in names}

    def __call__(self, wholes: Tensors) -> None:
        """Fills contiguous tensors of the weights' true shapes, in whichever dtype they have."""
        boxes = [{name: own[name] for name in wholes if name in own} for own in self._boxes]
        for name, box in boxes[self._group.rank].items():
            part = Shard(self._sharding.shards[name].held, box).owned_part(
                self._sharding.weight(name)
            )
            wholes[name][index_of(box)] = part.to(wholes[name])
        if self._group.size > 1 and any(boxes):
            self._exchange(wholes, boxes)
        self._pass_between_stages(wholes)

    def _exchange(self, wholes: Tensors, boxes: Sequence[Mapping[str, Box]]) -> None:
        blanks = [
            [wholes[n].new_empty(tuple(map(len, box)), device="meta") for n, box in own.items()]
            for own in boxes
        ]
        size, rank = max(_starts(each)[-1] for each in blanks), self._group.rank
        outgoing = torch.empty(size, dtype=torch.uint8, device=self._sharding.mesh.device)
        for place, name in zip(_places(outgoing, blanks[rank]), boxes[rank], strict=True):
            place.copy_(part_of(wholes[name], boxes[rank][name]))
        for other, incoming in enumerate(self._group.all_gather(outgoing)):
            for place, name in zip(_places(incoming, blanks[other]), boxes[other], strict=True):
                wholes[name][index_of(boxes[other][name])] = place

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
