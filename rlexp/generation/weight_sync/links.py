"""The links from trainer to generator: a channel for messages, and two ways to move a bucket."""

import os
import pickle
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from rlexp.parallel.rendezvous import Rendezvous

Handle = Callable[[], Tensor]  # small to send; called in another process, it maps the memory


class Channel:
    """Carries small messages between all ranks of both sides.

    It runs on gloo even beside GPUs, since NCCL refuses two ranks on one device.
    """

    def __init__(self, rendezvous: Rendezvous, rank: int) -> None:
        self._size, timeout = len(rendezvous.members), timedelta(seconds=rendezvous.timeout)
        self._group: Any = dist.ProcessGroupGloo(rendezvous.join(rank), rank, self._size, timeout)

    def all_gather_object(self, value: object) -> list[Any]:
        """Returns every rank's value. torch's own takes only subgroups of the default group."""
        message = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        longest = max(int(size) for size in self._all_gather(torch.tensor([len(message)])))
        padded = self._all_gather(F.pad(message, (0, longest - len(message))))
        return [pickle.loads(each.numpy().tobytes()) for each in padded]

    def all_succeeded(self) -> bool:
        """Waits for all ranks, and says whether none has announced a failure instead."""
        failures = torch.zeros(1)
        self._group.allreduce([failures]).wait()
        return not failures.item()

    def announce_failure(self) -> None:
        """Signals a failure without waiting, so the driver hears of it even if a rank is stuck."""
        self._announcement = self._group.allreduce([torch.ones(1)])

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        gathered = [torch.empty_like(tensor) for _ in range(self._size)]
        self._group.allgather([gathered], [tensor]).wait()
        return gathered


class Broadcast:
    """Sends from the first trainer rank to every generator rank: NCCL on CUDA, gloo on CPU.

    It is no subgroup, since trainer and generator each have a default group of their own.
    """

    def __init__(self, rendezvous: Rendezvous, rank: int, device: torch.device) -> None:
        arguments = rendezvous.join(rank), rank, len(rendezvous.members)
        timeout = timedelta(seconds=rendezvous.timeout)
        self._group: Any
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._group = dist.ProcessGroupNCCL(*arguments, options)
        else:
            self._group = dist.ProcessGroupGloo(*arguments, timeout)

    def __call__(self, bucket: Tensor) -> Tensor:
        self._group.broadcast(bucket, 0).wait()
        return bucket


def shared_bytes(size: int, device: torch.device) -> tuple[Tensor, Handle]:
    """Allocates memory that two processes on one device share, as NCCL cannot link them."""
    if device.type == "cuda":
        with plain_segments():
            memory = torch.empty(size, dtype=torch.uint8, device=device)
        rebuild, arguments = reduce_tensor(memory)
        return memory, partial(rebuild, *arguments)
    descriptor = os.memfd_create("rlexp")  # it has no name to leave behind after a crash
    os.ftruncate(descriptor, size)
    handle = partial(_map_file, f"/proc/{os.getpid()}/fd/{descriptor}", size)
    memory = handle()
    weakref.finalize(memory, os.close, descriptor)
    return memory, handle


@contextmanager
def plain_segments() -> Iterator[None]:
    """Turns torch's `expandable_segments` off for a while.

    Such memory is shared through a system call that most containers forbid.
    """
    chosen = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    if "expandable_segments:True" not in chosen.replace(" ", ""):
        yield
        return
    # The call resets every option that it is not given.
    torch._C._accelerator_setAllocatorSettings(f"{chosen},expandable_segments:False")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(chosen)


def _map_file(path: str, size: int) -> Tensor:
    return torch.from_file(path, shared=True, size=size, dtype=torch.uint8)
