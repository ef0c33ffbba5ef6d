"""Lets several ranks share one GPU, so that a single card can try every layout over NCCL."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from rlexp.runtime.host import Host


class _SharingHost(Host):
    """NCCL refuses two ranks on one GPU unless it takes them for different machines."""

    def settle(self, address: str, threads: int, nccl: Mapping[str, str], gpu: str | None) -> str:
        os.environ["NCCL_HOSTID"] = str(os.getpid())
        return super().settle(address, threads, nccl, os.environ["RLEXP_SHARED_GPU"])


@contextmanager
def enough_gpus(count: int) -> Iterator[None]:
    """Where there are fewer, the ranks share the first, and NCCL runs over loopback."""
    with ExitStack() as stack:
        if 0 < torch.cuda.device_count() < count:
            stack.enter_context(mock.patch("rlexp.runtime.launch.Host", _SharingHost))
            stack.enter_context(mock.patch("rlexp.plan.planner.check_fit"))
            stack.enter_context(mock.patch.dict(os.environ))
            # Ray would refuse to count more GPUs than this variable lists.
            visible = os.environ.pop("CUDA_VISIBLE_DEVICES", "0")
            os.environ["RLEXP_SHARED_GPU"] = visible.partition(",")[0]
        yield
