"""The Ray actor behind every rank. It joins a process group, then hosts a worker."""

import faulthandler
import importlib
import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from rlexp.parallel.groups import Group
from rlexp.parallel.nccl_environment import apply_variables
from rlexp.parallel.rendezvous import Rendezvous, serve_store
from rlexp.parallel.shared_memory import connect
from rlexp.process import heartbeat
from rlexp.process.imports import paused_gc
from rlexp.runtime.contention import ContentionWatch
from rlexp.runtime.environment import adopt
from rlexp.runtime.memory import explained_exhaustion, release_memory
from rlexp.runtime.ray_session import Pulse, assigned_gpu


class Host:
    _shares_device = False

    def settle(self, address: str, threads: int, nccl: Mapping[str, str], gpu: str | None) -> str:
        """Sets the rank's threads and environment, before all else. Returns the GPU it sees.

        `nccl` has the driver's variables, NCCL's among them. Without a `gpu`, it takes Ray's.
        """
        torch.set_num_threads(threads)
        # gloo's network thread spins while a sender holds its lock, so it must not push the sender
        # off the core. Threads inherit this policy, which makes a small sum ten times faster.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        apply_variables({name: value for name, value in nccl.items() if name.startswith("NCCL_")})
        adopt(nccl)
        # A cluster may have told Ray not to set this, and every rank would then take the first GPU.
        if (gpu := assigned_gpu() if gpu is None else gpu) is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        # Left alone, gloo goes by the host's name, which often means loopback, and vLLM asks for
        # a route to the internet.
        for interface, assigned in psutil.net_if_addrs().items():
            if any(each.address == address for each in assigned):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("VLLM_HOST_IP", address)
        return os.environ.get("CUDA_VISIBLE_DEVICES", "")

    def share_device(self) -> None:
        """Has the rank give up its cached GPU memory after each call, for a reward model to use."""
        self._shares_device = True

    def report_progress(self, pulse: Pulse, interval: float) -> None:
        heartbeat.listen(pulse.beat, interval)

    def keep_stderr(self, log: Path) -> bool:
        """Redirects stderr to a file that outlives Ray's own logs. Says whether it could."""
        try:
            descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
        except OSError:  # This node does not see the run folder.
            return False
        os.dup2(descriptor, 2)
        sys.stderr = open(descriptor, "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
        faulthandler.enable()
        return True

    def serve_store(self, address: str) -> int:
        self._store = serve_store(address)
        return self._store.port

    def join(self, rendezvous: Rendezvous, rank: int, device: str) -> None:
        self._timeout = timedelta(seconds=rendezvous.timeout)
        self._contention = ContentionWatch(device)
        dist.init_process_group(
            # Over NCCL, Python objects and a checkpoint's plans would take GPU memory for good.
            "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo",
            store=rendezvous.join(rank),
            rank=rank,
            world_size=len(rendezvous.members),
            timeout=self._timeout,
            device_id=torch.device("cuda", 0) if device == "cuda" else None,  # it sees one GPU
        )
        with paused_gc():  # Ray would import it anyway, to unpickle the worker.
            importlib.import_module("rlexp.runtime.worker")

    def host(self, build: Callable[[Group], Any]) -> None:
        self._hosted = None  # The old worker's memory must be free first.
        with explained_exhaustion("load"):
            self._hosted = build(connect(timeout=self._timeout))

    def dismiss(self) -> None:
        self._hosted = None
        release_memory()

    def execute(
        self, work: Callable[[Any, Any], Any], argument: Any, activity: str, answers: bool
    ) -> Any:
        with explained_exhaustion(activity):
            result = work(self._hosted, argument)
        if self._shares_device:
            torch.cuda.empty_cache()
        return result if answers else None

    def sees(self, file: Path) -> bool:
        """Says whether a file appears within 5 seconds, as a network file system may lag."""
        deadline = time.monotonic() + 5
        while not file.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        return file.exists()
