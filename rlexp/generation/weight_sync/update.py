"""One weight update, from the trainer's ranks to the generator's, with no help from the driver.

The two sides below go through the same steps, and meet on a channel after each:

1. They compare versions, and stop if the generator is up to date. If all its ranks still hold a
   frozen base, only the adapter will travel.
2. The trainer makes room for one bucket. A colocated generator maps that memory.
3. For each bucket, the trainer fills it and announces its contents, and the generator loads it.
   While a generator on other devices loads one, the trainer fills the next.
4. The generator checks that nothing is missing, and the trainer frees the bucket.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch

from rlexp.errors import RunError
from rlexp.generation.weight_sync.buckets import BucketEntry, bucket_bytes, fill, plan_buckets
from rlexp.generation.weight_sync.links import Broadcast, Channel, Handle, shared_bytes
from rlexp.modeling.lora.adapter import factors_in
from rlexp.parallel.gather import Gatherer
from rlexp.parallel.rendezvous import Rendezvous
from rlexp.parallel.sharding import Sharding
from rlexp.process import heartbeat

if TYPE_CHECKING:
    from rlexp.generation.weight_sync.receiver import Receiver


class Sender:
    def __init__(self, sharding: Sharding, dtype: torch.dtype, limit: int) -> None:
        self._sharding, self._device = sharding, sharding.mesh.device
        # An adapter goes first, in buckets of its own, so that an update can end after it.
        base = dict(sharding.catalogue)
        adapter = {name: base.pop(name) for name in factors_in(sharding.catalogue)}
        self._adapter_buckets = plan_buckets(adapter, dtype, limit) if adapter else []
        self.buckets = self._adapter_buckets + plan_buckets(base, dtype, limit)
        self._memory = torch.empty(0)
        self._gather = Gatherer(sharding)

    def connect(self, rendezvous: Rendezvous) -> None:
        self._broadcast = Broadcast(rendezvous, 0, self._device)

    def start_update(self, shared: bool, with_base: bool = True) -> tuple[int, Handle | None]:
        """Returns the number of buckets, and how a generator on this device can read them."""
        torch.cuda.empty_cache()  # a colocated generator is about to wake
        buckets = self.buckets if with_base else self._adapter_buckets
        size, handle = max(map(bucket_bytes, buckets)), None
        if shared:
            self._memory, handle = shared_bytes(size, self._device)
        else:
            self._memory = torch.empty(size, dtype=torch.uint8, device=self._device)
        return len(buckets), handle

    def fill(self, index: int) -> list[BucketEntry]:
        """Gathers a bucket. Reading the checksums synchronises the device, so it is then ready."""
        return fill(self._memory, self.buckets[index], self._sharding, self._gather)

    def send(self, entries: list[BucketEntry]) -> None:
        self._broadcast(self._memory[: bucket_bytes(entries)])

    def finish_update(self) -> None:
        self._memory = torch.empty(0)
        if self._device.type == "cuda":
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()


@dataclass(frozen=True)
class SyncPlan:
    """What both sides must agree on. On the channel, the trainer's ranks come first."""

    endpoint: str | tuple[str, int]
    trainer: list[str]  # the ranks' names
    generator: list[str]
    colocated: bool  # if so, generator rank i reads each bucket where trainer rank i gathered it
    dtype: str
    bucket_bytes: int
    timeout: float

    @property
    def channel(self) -> Rendezvous:
        return Rendezvous(self.endpoint, "weight sync", self.trainer + self.generator, self.timeout)

    @property
    def broadcast(self) -> Rendezvous:
        members = self.trainer[:1] + self.generator
        return Rendezvous(self.endpoint, "weight update", members, self.timeout)


class WeightSource:
    """The sending side of a weight update, on a trainer rank."""

    def __init__(self, sender: Sender, plan: SyncPlan, rank: int) -> None:
        self._sender, self._channel = sender, Channel(plan.channel, rank)
        self._is_first = rank == 0
        self._shares_memory = plan.colocated and rank < len(plan.generator)
        self._overlaps = not plan.colocated  # A colocated generator still reads the bucket.
        self._broadcasts = self._is_first and not plan.colocated
        if self._broadcasts:
            sender.connect(plan.broadcast)

    def send(self, version: int) -> None:
        sender, channel = self._sender, self._channel
        if len(set(channel.all_gather_object(version))) == 1:
            return
        with_base = any(channel.all_gather_object(False))
        count, handle = sender.start_update(self._shares_memory, with_base)
        channel.all_gather_object((count, handle))
        ahead = None
        for index in range(count):
            entries = ahead or sender.fill(index)
            channel.all_gather_object(entries if self._is_first else None)
            if self._broadcasts:
                sender.send(entries)
            ahead = sender.fill(index + 1) if self._overlaps and index + 1 < count else None
            if not channel.all_succeeded():
                return
            heartbeat.beat()
        if channel.all_succeeded():
            sender.finish_update()
            channel.all_succeeded()


class WeightSink:
    """The receiving side of a weight update, on a generator rank."""

    def __init__(self, receiver: Receiver, plan: SyncPlan, rank: int) -> None:
        self._receiver, self._rank = receiver, rank
        self._channel = Channel(plan.channel, len(plan.trainer) + rank)
        self._colocated = plan.colocated
        self._version: int | None = None
        if not plan.colocated:
            receiver.connect(plan.broadcast, 1 + rank)

    def receive(self, *, forced: bool) -> None:
        """Receives new weights if the versions differ, or if `forced` says that they were freed."""
        receiver, channel = self._receiver, self._channel
        versions = channel.all_gather_object(None if forced else self._version)
        if len(set(versions)) == 1:
            return
        has_base = receiver.keeps_base and self._version is not None and not forced
        with_base, self._version = any(channel.all_gather_object(not has_base)), None
        offers = channel.all_gather_object(None)
        count, _ = offers[0]
        receiver.start_update(offers[self._rank][1] if self._colocated else None, with_base)
        for _ in range(count):
            entries = channel.all_gather_object(None)[0]
            if not self._with_all_ranks(partial(receiver.receive, entries)):
                return
        if self._with_all_ranks(partial(receiver.finish_update, versions[0])):
            channel.all_succeeded()  # Only after this is the bucket's memory free.
            receiver.wake()
            self._version = versions[0]

    def _with_all_ranks(self, step: Callable[[], None]) -> bool:
        """Runs a step, and says whether it succeeded on all ranks. A rank that fails raises."""
        try:
            step()
        except RunError:
            self._channel.announce_failure()
            raise
        return self._channel.all_succeeded()
