"""A trainer rank's bucket: the memory in which it gathers weights for the generator."""

import torch

from rlexp.generation.buckets import Entry, bucket_bytes, fill, plan_buckets
from rlexp.generation.links import Broadcast, Handle, shared_bytes
from rlexp.modeling.lora import factors_in
from rlexp.parallel.gather import Gatherer
from rlexp.parallel.rendezvous import Rendezvous
from rlexp.parallel.sharding import Sharding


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

    def fill(self, index: int) -> list[Entry]:
        """Gathers a bucket. Reading the checksums synchronises the device, so it is then ready."""
        return fill(self._memory, self.buckets[index], self._sharding, self._gather)

    def send(self, entries: list[Entry]) -> None:
        self._broadcast(self._memory[: bucket_bytes(entries)])

    def finish_update(self) -> None:
        self._memory = torch.empty(0)
        if self._device.type == "cuda":
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()
