"""Sums and gathers between CPU ranks on one machine, through memory that they all map.

Decoding under tensor parallelism sums twice in every layer, and gloo's sockets take as long for
that as the layer's own work.
"""

import mmap
import os
import platform
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlexp.parallel.groups import ProcessGroup

_FOLDER = Path("/dev/shm")
_SLOT_BYTES = 2**19  # small enough to stay in the cache between a write and its reads
_LINE = 64  # bytes; each rank's counter has a cache line to itself
_MOST_RANKS = 8  # larger groups use gloo, since each rank reads what all others wrote
_SPIN_SECONDS = 0.02  # a waiting rank spins this long, and then sleeps between polls


def connect(handle: Any = None, timeout: timedelta | None = None) -> ProcessGroup:
    """Wraps a torch.distributed group, with shared memory if possible. All its ranks call it."""
    plain = ProcessGroup(handle, timeout)
    if dist.get_backend(plain.handle) != "gloo" or not 1 < plain.size <= _MOST_RANKS:
        return plain
    memory = _map(plain)
    return SharedMemoryGroup(handle, timeout, memory) if memory else plain


class SharedMemoryGroup(ProcessGroup):
    def __init__(self, handle: Any, timeout: timedelta | None, memory: mmap.mmap) -> None:
        super().__init__(handle, timeout)
        header = self.size * _LINE
        self._turns = memoryview(memory)[:header].cast("q")[:: _LINE // 8]
        slots = torch.frombuffer(memory, dtype=torch.uint8, offset=header)
        # Two sets take turns, so that no rank writes to the one that another still reads.
        self._slots = slots.view(2, self.size, _SLOT_BYTES)
        self._views = lru_cache(maxsize=256)(self._slots_as)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            return super().all_reduce(tensor)
        for piece in _pieces(tensor.detach().view(-1)):
            _add_up(self._post(piece), piece)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            return super().all_gather(tensor)
        stacked = tensor.new_empty(self.size, *tensor.shape)
        self.all_gather_into(stacked, tensor)
        return stacked

    def all_gather_into(self, whole: Tensor, part: Tensor) -> None:
        rows = whole.view(self.size, part.numel())
        rows[self.rank] = part.detach().reshape(-1)  # FSDP's is there already, and is not copied.
        for pieces in zip(*map(_pieces, rows), strict=True):
            for rank, posted in enumerate(self._post(pieces[self.rank])):
                if rank != self.rank:
                    pieces[rank].copy_(posted)

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> None:
        """In each round, a rank posts a piece for one other rank. It adds its own first."""
        rows = whole.view(self.size, part.numel())
        for total, *pieces in zip(*map(_pieces, (part.view(-1), *rows)), strict=True):
            for ahead in range(1, self.size):
                posted = self._post(pieces[(self.rank + ahead) % self.size])[self.rank - ahead]
                torch.add(pieces[self.rank] if ahead == 1 else total, posted, out=total)

    def _subgroup(self, handle: Any) -> ProcessGroup:
        return connect(handle, self._timeout)

    def _post(self, piece: Tensor) -> Sequence[Tensor]:
        """Returns every rank's piece. They hold until the next post."""
        turn = self._turns[self.rank] + 1
        posted = self._views(turn % 2, piece.dtype, len(piece))
        posted[self.rank].copy_(piece)
        self._turns[self.rank] = turn
        self._wait(turn)
        return posted

    def _slots_as(self, side: int, dtype: torch.dtype, count: int) -> Sequence[Tensor]:
        with torch.inference_mode(False):  # Its views could not be written to in training.
            return self._slots[side, :, : count * dtype.itemsize].view(dtype).unbind()

    def _wait(self, turn: int) -> None:
        start, limit = time.monotonic(), self._timeout or dist.default_pg_timeout
        while min(self._turns) < turn:
            waited = time.monotonic() - start
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            elif waited < limit.total_seconds():
                time.sleep(0.0005)
            else:
                raise dist.DistError(f"Another rank did not come within {waited:.0f} seconds.")


def _pieces(flat: Tensor) -> Sequence[Tensor]:
    return flat.split(_SLOT_BYTES // flat.element_size()) if len(flat) else ()


def _add_up(parts: Sequence[Tensor], total: Tensor) -> None:
    """Sums the parts in rank order, so that all ranks get the same bits."""
    torch.add(parts[0], parts[1], out=total)
    for part in parts[2:]:
        total += part


def _map(group: ProcessGroup) -> mmap.mmap | None:
    """Maps one shared file on all ranks, or returns None if any rank cannot.

    The file is unlinked at once, so its memory is freed when the last rank exits.
    """
    size, memory = group.size * (_LINE + 2 * _SLOT_BYTES), None
    path = _FOLDER / group.all_gather_object(f"rlexp-{secrets.token_hex(16)}")[0]
    try:
        if group.rank == 0:
            with suppress(OSError), open(path, "xb", opener=_private) as file:
                os.posix_fallocate(file.fileno(), 0, size)  # or a full disk would be a SIGBUS
        group.all_gather_object(None)
        # Only x86 promises that a rank which sees a counter also sees what was written before it.
        if platform.machine() == "x86_64":
            with suppress(OSError, ValueError), path.open("r+b") as file:
                memory = mmap.mmap(file.fileno(), size)
        return memory if all(group.all_gather_object(memory is not None)) else None
    finally:
        with suppress(OSError):
            path.unlink()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
