"""How a bucket gets from trainer to generator: by broadcast, or in memory that they share."""

import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from rlexp.parallel.meeting import Meeting

Handle = Callable[[], Tensor]  # small to send; called in another process, it maps the memory


class Broadcast:
    """From the first trainer rank to every generator rank: NCCL on CUDA, gloo on CPU.

    It is no subgroup, since trainer and generator each have a default group of their own.
    """

    def __init__(self, meeting: Meeting, rank: int, device: torch.device) -> None:
        arguments = meeting.attend(rank), rank, len(meeting.members)
        timeout = timedelta(seconds=meeting.timeout)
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
    """For two processes on one device. NCCL refuses two ranks on one GPU."""
    if device.type == "cuda":
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        rebuild, arguments = reduce_tensor(memory)
        return memory, partial(rebuild, *arguments)
    descriptor = os.memfd_create("rlexp")  # it has no name to leave behind after a crash
    os.ftruncate(descriptor, size)
    handle = partial(_map_file, f"/proc/{os.getpid()}/fd/{descriptor}", size)
    memory = handle()
    weakref.finalize(memory, os.close, descriptor)
    return memory, handle


def _map_file(path: str, size: int) -> Tensor:
    return torch.from_file(path, shared=True, size=size, dtype=torch.uint8)
