"""The Ray actor behind every rank. It joins a group, then hosts objects and forwards calls."""

import operator
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from rlexp.parallel.groups import Group, Processes
from rlexp.parallel.meeting import Meeting, serve_store
from rlexp.parallel.nccl_environment import apply_variables


class Host:
    def settle(self, address: str, threads: int, nccl: Mapping[str, str], gpu: str | None) -> str:
        """Comes before anything else. Returns the GPU that the rank sees."""
        torch.set_num_threads(threads)
        apply_variables(nccl)
        if gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        # Left alone, gloo goes by the host's name, which often means loopback, and vLLM asks for
        # a route to the internet.
        for interface, assigned in psutil.net_if_addrs().items():
            if any(each.address == address for each in assigned):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("VLLM_HOST_IP", address)
        return os.environ.get("CUDA_VISIBLE_DEVICES", "")

    def serve_store(self, address: str) -> int:
        self._store = serve_store(address)
        return self._store.port

    def join(self, meeting: Meeting, rank: int, device: str) -> None:
        self._timeout = timedelta(seconds=meeting.timeout)
        dist.init_process_group(
            "nccl" if device == "cuda" else "gloo",
            store=meeting.attend(rank),
            rank=rank,
            world_size=len(meeting.members),
            timeout=self._timeout,
            device_id=torch.device("cuda", 0) if device == "cuda" else None,  # it sees one GPU
        )

    def host(self, build: Callable[[Group], Any]) -> None:
        self._hosted = None  # the old one's memory first
        self._hosted = build(Processes(timeout=self._timeout))

    def call(self, method: str, arguments: tuple[Any, ...], answers: bool) -> Any:
        result = operator.attrgetter(method)(self._hosted)(*arguments)
        return result if answers else None
