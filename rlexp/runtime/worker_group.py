"""A worker group: one worker on each rank, all of which run the same functions in the same order.

Work is a function of the worker, such as `lambda worker: worker.trainer.progress`. So mypy checks
it, and go-to-definition leads from the driver's code into the rank's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from rlexp.parallel.mesh import Mesh
from rlexp.runtime.memory import explained_exhaustion, release_memory

W = TypeVar("W", covariant=True)
A = TypeVar("A")
T = TypeVar("T")


@dataclass(frozen=True)
class Replicas:
    """Says which ranks work on the same data: rank = (stage x count + replica) x width + index."""

    count: int
    width: int = 1  # ranks in each stage of a replica
    stages: int = 1

    @classmethod
    def for_training(cls, mesh: Mesh) -> "Replicas":
        return cls(mesh.dp_size, mesh.cp.size * mesh.tp.size, mesh.pp.size)

    @classmethod
    def for_generation(cls, mesh: Mesh) -> "Replicas":
        """Counts context-parallel ranks as replicas, since decoding has no sequence to split."""
        return cls(mesh.data_size, mesh.tp.size, mesh.pp.size)

    def of_rank(self, rank: int) -> int:
        return rank // self.width % self.count

    @property
    def reporters(self) -> range:
        """The ranks that answer for the replicas: the first of each one's last stage."""
        per_stage = self.count * self.width
        return range((self.stages - 1) * per_stage, self.stages * per_stage, self.width)


class WorkerGroup(ABC, Generic[W]):
    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def scatter(
        self, work: Callable[[W, A], T], shares: Iterable[A], replicas: Replicas, activity: str
    ) -> list[T]:
        """Calls `work(worker, share)` on every rank, with the share of the rank's replica.

        It returns one result for each replica. `activity` names the work if memory runs out.
        """

    def run(self, work: Callable[[W], T], activity: str = "train") -> T:
        """Calls `work(worker)` on every rank, and returns the first rank's result."""
        return self.scatter(lambda w, _: work(w), [None], Replicas(1, self.size), activity)[0]

    def is_idle_within(self, seconds: float) -> bool:
        """Waits for work that a failure or a stop has left running, and says whether it ended."""
        return True


class LocalWorkerGroup(WorkerGroup[W]):
    """A single worker in the driver's process."""

    def __init__(self, worker: W) -> None:
        self.worker = worker

    @property
    def size(self) -> int:
        return 1

    def scatter(
        self, work: Callable[[W, A], T], shares: Iterable[A], replicas: Replicas, activity: str
    ) -> list[T]:
        with explained_exhaustion(activity):
            return [work(self.worker, share) for share in shares]

    def close(self) -> None:
        """Frees the worker's memory for a sweep's next job, whoever still holds the group."""
        del self.worker
        release_memory()
