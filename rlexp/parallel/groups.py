"""Groups of ranks that compute together, behind the few collectives that rlexp uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, Protocol, TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
Transfer = tuple[Tensor, int]  # a contiguous tensor, and the rank that it goes to or comes from


class Group(Protocol):
    rank: int
    size: int

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replaces a contiguous tensor with the sum over ranks, and returns it."""

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Returns every rank's tensor, stacked along a new first dimension."""

    def all_gather_object(self, value: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks."""

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Sends each rank its run of the rows, and joins the runs that come. Both are counts."""

    def send_recv(self, send: Transfer | None = None, receive: Transfer | None = None) -> None:
        """Sends and receives at once, so two ranks that send to each other cannot deadlock."""

    def split(self, parts: Sequence[Sequence[int]]) -> "Group":
        """Returns this rank's part of a partition, which every rank must pass alike."""


@dataclass
class FakeGroup:
    """A rank with no peers, for working out what it would hold. Only results' shapes are right."""

    rank: int
    size: int

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor.expand(self.size, *tensor.shape)

    def all_gather_object(self, value: T) -> list[T]:
        return [value] * self.size

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        return rows if self.size == 1 else rows.new_zeros(sum(received), *rows.shape[1:])

    def send_recv(self, send: Transfer | None = None, receive: Transfer | None = None) -> None:
        assert send is receive is None

    def split(self, parts: Sequence[Sequence[int]]) -> Group:
        mine = next(part for part in parts if self.rank in part)
        return FakeGroup(mine.index(self.rank), len(mine))


class SingleGroup(FakeGroup):
    """The group of one rank, in which every collective returns its input."""

    def __init__(self) -> None:
        super().__init__(rank=0, size=1)


class ProcessGroup:
    """A torch.distributed group: gloo on CPU, NCCL on CUDA."""

    def __init__(self, group: Any = None, timeout: timedelta | None = None) -> None:
        self.handle, self._timeout = group or dist.group.WORLD, timeout
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self.handle)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        stacked = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(stacked), tensor.contiguous(), group=self.handle)
        return stacked

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> None:
        """Leaves each rank with its own part of the sum."""
        dist.reduce_scatter(part, list(whole.view(self.size, *part.shape)), group=self.handle)

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self.handle)
        return values

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), list(received), list(sent), self.handle)
        return arrived

    def send_recv(self, send: Transfer | None = None, receive: Transfer | None = None) -> None:
        transfers = [
            dist.P2POp(start, end[0], group=self.handle, group_peer=end[1])
            for start, end in ((dist.isend, send), (dist.irecv, receive))
            if end
        ]
        for transfer in dist.batch_isend_irecv(transfers) if transfers else ():
            transfer.wait()

    def split(self, parts: Sequence[Sequence[int]]) -> Group:
        if len(parts) == 1:
            return self
        if len(parts) == self.size:
            return SingleGroup()
        return self._subgroup(own_subgroup(self.handle, tuple(map(tuple, parts)), self._timeout))

    def _subgroup(self, handle: Any) -> "ProcessGroup":
        return ProcessGroup(handle)


@cache
def own_subgroup(_world: Any, parts: tuple[tuple[int, ...], ...], timeout: timedelta | None) -> Any:
    """Makes a partition once, since ranks outlive their models and a group holds GPU memory."""
    return dist.new_subgroups_by_enumeration(list(map(list, parts)), timeout)[0]
