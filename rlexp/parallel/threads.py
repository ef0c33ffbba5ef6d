"""Ranks as threads of this process, to try a layout before starting it."""

import copy
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from rlexp.parallel.groups import Group, Transfer

T = TypeVar("T")


def on_threads(size: int, work: Callable[[Group], T], *, in_turn: bool = False) -> list[T]:
    """Runs `work` as `size` CPU ranks.

    With `in_turn`, a rank runs alone until it waits for another through its group. That is quicker
    on small tensors, since threads would otherwise trade the GIL at every operation.
    """
    mail = _Mail()
    groups = [_Threads(tuple(range(size)), rank, mail) for rank in range(size)]
    with ThreadPoolExecutor(size) as pool:
        calls = (partial(work, group) for group in groups)
        return results_of([pool.submit(mail.attend, call, in_turn=in_turn) for call in calls])


def results_of(ranks: Sequence[Future[T]]) -> list[T]:
    """Waits for all ranks, and raises the error that came first."""
    in_order = sorted(ranks, key=lambda rank: isinstance(rank.exception(), _AbandonedError))
    return [rank.result() for rank in in_order]


class _AbandonedError(Exception):
    """Another rank failed first."""


class _Mail:
    def __init__(self) -> None:
        self._turn, self._closed = threading.Condition(), False
        self._boxes = defaultdict[object, deque[Any]](deque)

    def attend(self, rank: Callable[[], T], *, in_turn: bool) -> T:
        try:
            with self._turn if in_turn else nullcontext():
                return rank()
        except BaseException:
            with self._turn:  # The other ranks would wait for ever.
                self._closed = True
                self._turn.notify_all()
            raise

    def put(self, route: object, value: Any) -> None:
        with self._turn:
            self._boxes[route].append(value)
            self._turn.notify_all()

    def take(self, route: object) -> Any:
        with self._turn:
            self._turn.wait_for(lambda: self._closed or self._boxes[route])
            if self._closed:
                raise _AbandonedError
            return self._boxes[route].popleft()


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

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        runs = self.all_gather_object([run.clone() for run in rows.detach().split(list(sent))])
        return torch.cat([theirs[self.rank] for theirs in runs])

    def send_recv(self, send: Transfer | None = None, receive: Transfer | None = None) -> None:
        if send:
            self._mail.put((self._members, self.rank, send[1]), send[0].clone())
        if receive:
            receive[0].copy_(self._mail.take((self._members, receive[1], self.rank)))

    def split(self, parts: Sequence[Sequence[int]]) -> Group:
        mine = next(part for part in parts if self.rank in part)
        return _Threads(tuple(self._members[r] for r in mine), mine.index(self.rank), self._mail)
