"""Packs whole weight tensors into buckets of bounded size, to send to a generator."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlexp.batching.packing import rows_of
from rlexp.errors import RunError
from rlexp.kernels.transfer import to_device
from rlexp.parallel.fsdp import stays_float32
from rlexp.parallel.gather import ALIGNMENT, Gatherer
from rlexp.parallel.sharding import Box, Sharding, Tensors


@dataclass(frozen=True)
class BucketEntry:
    """One tensor's place in a bucket."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    span: range  # bytes
    checksum: int = 0

    def view(self, bucket: Tensor) -> Tensor:
        return bucket[self.span.start : self.span.stop].view(self.dtype).view(self.shape)


def plan_buckets(catalogue: Tensors, dtype: torch.dtype, limit: int) -> list[list[BucketEntry]]:
    """Assigns tensors to buckets of at most `limit` bytes. A larger tensor gets its own.

    Trained weights are sent as `dtype`. Rates of decay and other tensors keep their own.
    """
    buckets: list[list[BucketEntry]] = [[]]
    for name, tensor in catalogue.items():
        kind = dtype if tensor.requires_grad and not stays_float32(name) else tensor.dtype
        size = tensor.numel() * kind.itemsize
        if buckets[-1] and bucket_bytes(buckets[-1]) + size > limit:
            buckets.append([])
        start = bucket_bytes(buckets[-1])
        buckets[-1].append(BucketEntry(name, tuple(tensor.shape), kind, range(start, start + size)))
    return buckets


def bucket_bytes(entries: Sequence[BucketEntry]) -> int:
    end = max((entry.span.stop for entry in entries), default=0)
    return end + -end % ALIGNMENT


def fill(
    bucket: Tensor, entries: Sequence[BucketEntry], sharding: Sharding, gather: Gatherer
) -> list[BucketEntry]:
    """Gathers tensors into the bucket on every trainer rank, and returns entries with checksums.

    Checksums come from the parts as their owners hold them, so they also cover the gathering.
    """
    gather({entry.name: entry.view(bucket) for entry in entries})
    sums = []
    for entry in entries:
        part, box = bucket[:0], None
        if (shard := sharding.shards.get(entry.name)) and (box := shard.owned) is not None:
            part = shard.owned_part(sharding.weight(entry.name)).to(bucket.device, entry.dtype)
        sums.append(placed_checksum(part, box))
    totals = sharding.mesh.world.all_reduce(torch.stack(sums)).tolist()
    return [replace(e, checksum=total % 2**32) for e, total in zip(entries, totals, strict=True)]


def unpack(bucket: Tensor, entries: Sequence[BucketEntry]) -> Iterator[tuple[str, Tensor]]:
    sums = torch.stack([placed_checksum(entry.view(bucket)) for entry in entries]).tolist()
    for entry, found in zip(entries, sums, strict=True):
        if found != entry.checksum:
            raise RunError(
                f"{entry.name} reached the generator corrupted: its checksum is "
                f"{found:08x}, and the trainer's is {entry.checksum:08x}."
            )
        yield entry.name, entry.view(bucket)


def checksum(tensor: Tensor) -> Tensor:
    """Sums the elements' bits modulo 2^32. Sharding or reordering does not change the total."""
    return _bits(tensor).sum(dtype=torch.int32)


def placed_checksum(part: Tensor, box: Box | None = None) -> Tensor:
    """Returns a checksum weighted by position. The shards' checksums sum to the whole's."""
    total = checksum(part).long()
    for dim, indices in enumerate(box or map(range, part.shape)):
        others = [other for other in range(part.ndim) if other != dim]
        sums = _bits(part).sum(others, dtype=torch.int32) if others else _bits(part)
        places = to_device(rows_of([indices]), part.device)
        # An even factor keeps each element's weight odd, so a single change shows modulo 2^32.
        total += (sums * places * (2 + 4 * dim)).sum()
    return total % 2**32


def _bits(tensor: Tensor) -> Tensor:
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return tensor.detach().view(bits)
