"""Ranks that compute together: one alone, processes, or threads."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Group(Protocol):
    rank: int
    size: int

    def sum_(self, tensor: Tensor) -> Tensor:
        """Replaces a contiguous tensor with the sum over ranks, and returns it."""

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dimension."""


class Alone:
    rank = 0
    size = 1

    def sum_(self, tensor: Tensor) -> Tensor:
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        return tensor[None]


class Processes:
    """A torch.distributed group: gloo on CPU, NCCL on CUDA."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)

    def sum_(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self._group)
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        stacked = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(stacked), tensor.contiguous(), group=self._group)
        return stacked


class _Threads:
    def __init__(self, rank: int, posted: list[Tensor], barrier: threading.Barrier) -> None:
        self.rank, self.size = rank, barrier.parties
        self._posted, self._barrier = posted, barrier

    def sum_(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(self.stack(tensor).sum(0))

    def stack(self, tensor: Tensor) -> Tensor:
        self._posted[self.rank] = tensor.detach()
        self._barrier.wait()
        stacked = torch.stack(self._posted)
        self._barrier.wait()
        return stacked


def on_threads(size: int, work: Callable[[Group], T]) -> list[T]:
    """Runs `work` as `size` CPU ranks inside this process, to try a layout before starting it."""
    posted = [torch.empty(0)] * size
    barrier = threading.Barrier(size)

    def run(rank: int) -> T:
        try:
            return work(_Threads(rank, posted, barrier))
        except BaseException:
            barrier.abort()  # or the other ranks would wait for ever
            raise

    with ThreadPoolExecutor(size) as pool:
        ranks = [pool.submit(run, rank) for rank in range(size)]
    ranks.sort(key=lambda rank: isinstance(rank.exception(), threading.BrokenBarrierError))
    return [rank.result() for rank in ranks]
