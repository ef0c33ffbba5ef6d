"""Ranks as Ray actors in a placement group."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rlexp.errors import RunError, UsageError
from rlexp.parallel.groups import Group, Processes
from rlexp.runtime.local_ray import local_ray


@dataclass(frozen=True)
class Placement:
    ranks: int
    device: str
    threads: int  # per rank
    timeout: float  # seconds


class _Rank:
    """Joins the process group, then hosts an object and forwards calls to it."""

    def join(self, rank: int, placement: Placement, meeting_file: str) -> None:
        torch.set_num_threads(placement.threads)
        cuda = placement.device == "cuda"
        dist.init_process_group(
            "nccl" if cuda else "gloo",
            # A file, because torch's TCP store would listen on every interface.
            store=dist.FileStore(meeting_file, placement.ranks),
            rank=rank,
            world_size=placement.ranks,
            timeout=timedelta(seconds=placement.timeout),
            device_id=torch.device("cuda", 0) if cuda else None,  # Ray shows an actor one GPU
        )

    def host(self, build: Callable[[Group], Any]) -> None:
        self._hosted = build(Processes())

    def call(self, method: str, *args: Any) -> Any:
        result = getattr(self._hosted, method)(*args)
        return result if dist.get_rank() == 0 else None


class Actors:
    """Every rank runs every call. They all come to the same result, and the first returns it."""

    def __init__(self, ray: Any, placement: Placement, scratch: Path) -> None:
        self._ray = ray
        gpus = int(placement.device == "cuda")
        # Tensor-parallel ranks talk several times per layer, so they share a node.
        bundles = ray.util.placement_group(
            [{"CPU": 1, "GPU": gpus}] * placement.ranks, "STRICT_PACK"
        )
        in_bundle = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        actor = ray.remote(num_cpus=1, num_gpus=gpus)(_Rank)
        self._ranks = [
            actor.options(scheduling_strategy=in_bundle(bundles, rank)).remote()
            for rank in range(placement.ranks)
        ]
        meeting = str(Path(tempfile.mkdtemp(dir=scratch), "store"))
        self._finish(
            [a.join.remote(rank, placement, meeting) for rank, a in enumerate(self._ranks)]
        )

    def host(self, build: Callable[[Group], Any]) -> None:
        self._finish([rank.host.remote(build) for rank in self._ranks])

    def call(self, method: str, *args: Any) -> Any:
        return self._finish([rank.call.remote(method, *args) for rank in self._ranks])

    def _finish(self, calls: list[Any]) -> Any:
        """Raises as soon as one rank fails, since the others may be waiting for it."""
        pending = calls
        while pending:
            (done,), pending = self._ray.wait(pending)
            try:
                self._ray.get(done)
            except self._ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), UsageError | RunError):
                    raise cause from None
                raise RunError(f"Rank {calls.index(done)} failed: {error}") from None
        return self._ray.get(calls[0])


@contextmanager
def start_actors(placement: Placement) -> Iterator[Actors]:
    gpus = placement.ranks if placement.device == "cuda" else 0
    with local_ray(placement.ranks, gpus) as (ray, scratch):
        yield Actors(ray, placement, scratch)
