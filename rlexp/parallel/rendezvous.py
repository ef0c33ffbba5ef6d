"""The rendezvous that comes before any process group forms, and names the ranks that are late."""

import json
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from rlexp.errors import WorkerLostError
from rlexp.parallel.nccl_environment import check_agreement, seen_variables


@dataclass(frozen=True)
class Rendezvous:
    """Where and how the ranks of one process group find each other."""

    endpoint: str | tuple[str, int]  # a file on one machine, or a store's host and port
    label: str  # unique within the endpoint
    members: Sequence[str]  # the ranks' names, in order
    timeout: float

    def join(self, rank: int) -> dist.Store:
        """Returns a store for the group once all have come with the same NCCL environment."""
        store = dist.PrefixStore(self.label, self._open())
        store.set(self.members[rank], json.dumps(seen_variables()))
        deadline = time.monotonic() + self.timeout
        while not store.check(list(self.members)):
            if time.monotonic() > deadline:
                absent = [name for name in self.members if not store.check([name])]
                raise WorkerLostError(
                    f"{', '.join(absent)} did not join the {self.label} group within "
                    f"{self.timeout:g} seconds (cluster.timeout)."
                )
            time.sleep(0.02)
        check_agreement({name: json.loads(store.get(name)) for name in self.members})
        return store

    def _open(self) -> dist.Store:
        timeout = timedelta(seconds=self.timeout)
        if isinstance(self.endpoint, str):
            store = dist.FileStore(self.endpoint, -1)
            store.set_timeout(timeout)
            return store
        return dist.TCPStore(*self.endpoint, timeout=timeout)


def serve_store(host: str) -> dist.TCPStore:
    """Serves on a socket of our own, because torch's would listen on every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
