"""Ranks that compute together."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
Parcel = tuple[Tensor, int]  # a contiguous tensor, and the rank that it goes to or comes from


class Group(Protocol):
    rank: int
    size: int

    def sum_(self, tensor: Tensor) -> Tensor:
        """Replaces a contiguous tensor with the sum over ranks, and returns it."""

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dimension."""

    def collect(self, value: T) -> list[T]:
        """Every rank's value."""

    def exchange(self, send: Parcel | None = None, receive: Parcel | None = None) -> None:
        """Does both at once, so that two ranks that send to each other cannot block."""

    def split(self, parts: Sequence[Sequence[int]]) -> "Group":
        """Every rank calls it with the same partition, and gets the part that it is in."""


@dataclass
class Imagined:
    """A rank with no peers to talk to, for working out what it would hold."""

    rank: int
    size: int

    def sum_(self, tensor: Tensor) -> Tensor:
        return self.stack(tensor)[0]

    def stack(self, tensor: Tensor) -> Tensor:
        return self.collect(tensor)[0][None]

    def collect(self, value: T) -> list[T]:
        assert self.size == 1
        return [value]

    def exchange(self, send: Parcel | None = None, receive: Parcel | None = None) -> None:
        assert send is receive is None

    def split(self, parts: Sequence[Sequence[int]]) -> Group:
        mine = next(part for part in parts if self.rank in part)
        return Imagined(mine.index(self.rank), len(mine))


class Alone(Imagined):
    def __init__(self) -> None:
        super().__init__(rank=0, size=1)


class Processes:
    """A torch.distributed group: gloo on CPU, NCCL on CUDA."""

    def __init__(self, group: Any = None, timeout: timedelta | None = None) -> None:
        self.handle, self._timeout = group or dist.group.WORLD, timeout
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)

    def sum_(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self.handle)
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        stacked = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(stacked), tensor.contiguous(), group=self.handle)
        return stacked

    def collect(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self.handle)
        return values

    def exchange(self, send: Parcel | None = None, receive: Parcel | None = None) -> None:
        transfers = [
            dist.P2POp(start, parcel[0], group=self.handle, group_peer=parcel[1])
            for start, parcel in ((dist.isend, send), (dist.irecv, receive))
            if parcel
        ]
        for transfer in dist.batch_isend_irecv(transfers) if transfers else ():
            transfer.wait()

    def split(self, parts: Sequence[Sequence[int]]) -> Group:
        if len(parts) == 1:
            return self
        if len(parts) == self.size:
            return Alone()
        lists = [list(part) for part in parts]
        return self._subgroup(dist.new_subgroups_by_enumeration(lists, self._timeout)[0])

    def _subgroup(self, handle: Any) -> "Processes":
        return Processes(handle)
