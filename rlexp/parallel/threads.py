"""Ranks as threads of this process, to try a layout before starting it."""

import copy
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import torch
from torch import Tensor

from rlexp.parallel.groups import Group, Transfer

T = TypeVar("T")


def on_threads(size: int, work: Callable[[Group], T]) -> list[T]:
    """Runs `work` as `size` CPU ranks."""
    mail = _Mail()

    def run(rank: int) -> T:
        try:
            return work(_Threads(tuple(range(size)), rank, mail))
        except BaseException:
            mail.closed.set()  # or the other ranks would wait for ever
            raise

    with ThreadPoolExecutor(size) as pool:
        ranks = [pool.submit(run, rank) for rank in range(size)]
    ranks.sort(key=lambda rank: isinstance(rank.exception(), _AbandonedError))
    return [rank.result() for rank in ranks]


class _AbandonedError(Exception):
    """Another rank failed first."""


class _Mail:
    def __init__(self) -> None:
        self.closed = threading.Event()
        self._boxes: dict[object, SimpleQueue[Any]] = {}

    def put(self, route: object, value: Any) -> None:
        self._boxes.setdefault(route, SimpleQueue()).put(value)

    def take(self, route: object) -> Any:
        while not self.closed.is_set():
            with suppress(Empty):
                return self._boxes.setdefault(route, SimpleQueue()).get(timeout=0.1)
        raise _AbandonedError


class _Threads:
    def __init__(self, members: tuple[int, ...], rank: int, mail: _Mail) -> None:
        self.rank, self.size = rank, len(members)
        self._members, self._mail = members, mail

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(self.all_gather(tensor).sum(0))

    def all_gather(self, tensor: Tensor) -> Tensor:
        return torch.stack(self.all_gather_object(tensor.detach()))

    def all_gather_object(self, value: T) -> list[T]:
        value = copy.deepcopy(value)
        for other in range(self.size):
            self._mail.put((self._members, self.rank, other), value)
        return [self._mail.take((self._members, other, self.rank)) for other in range(self.size)]

    def send_recv(self, send: Transfer | None = None, receive: Transfer | None = None) -> None:
        if send:
            self._mail.put((self._members, self.rank, send[1]), send[0].clone())
        if receive:
            receive[0].copy_(self._mail.take((self._members, receive[1], self.rank)))

    def split(self, parts: Sequence[Sequence[int]]) -> Group:
        mine = next(part for part in parts if self.rank in part)
        return _Threads(tuple(self._members[r] for r in mine), mine.index(self.rank), self._mail)
