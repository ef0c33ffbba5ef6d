"""The generator, as an algorithm sees it from the driver."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace

import numpy as np

from rlexp.batching.batch import Batch
from rlexp.generation.engine import assign_requests
from rlexp.generation.session import SessionHost
from rlexp.process.background import Stopwatch
from rlexp.runtime.futures import Future
from rlexp.runtime.generator_session import GeneratorSession, OnDemandSession, check_versions
from rlexp.runtime.ray_group import RayWorkerGroup
from rlexp.runtime.weight_sync_client import WeightSyncClient
from rlexp.runtime.worker_group import Replicas, WorkerGroup
from rlexp.types import Request, Sampling


@dataclass(frozen=True)
class GeneratorClient:
    """Sampling fails unless it is from the trainer's weights, as those are when it starts."""

    workers: WorkerGroup[SessionHost]
    replicas: Replicas
    weight_sync: WeightSyncClient
    capacity: int | None = None  # If replicas take work on demand, the turns that each decodes.
    version: int | None = None  # of the weights to insist on, in place of the trainer's
    busy: Stopwatch = field(default_factory=Stopwatch)  # It runs while turns are sampled.

    def pinned(self) -> "GeneratorClient":
        """Returns a client that insists on the trainer's present weights, however it trains on."""
        return replace(self, version=self._expected_version().result())

    def session(self, sampling: Sampling) -> AbstractContextManager[GeneratorSession]:
        """Opens a session on every rank, in which a rollout's turns are sampled."""
        workers, version = self.workers, self._expected_version().result()
        workers.run(lambda worker: worker.begin_session(sampling), "generate").result()
        if not self.capacity:
            return closing(GeneratorSession(workers, self.replicas, version, self.busy))
        assert isinstance(workers, RayWorkerGroup)
        return closing(OnDemandSession(workers, self.replicas, version, self.busy, self.capacity))

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Future[Batch]:
        """Samples a group of completions for each request, as one example of the batch."""
        version = self._expected_version()
        assigned = assign_requests(requests, sampling, self.replicas.count)
        replies = self.workers.scatter(
            lambda worker, own: Batch.of_completions(
                [request.prompt for request in own], worker.complete(own, sampling)
            ),
            ([requests[index] for index in indices] for indices in assigned),
            self.replicas,
            "generate",
        )

        def merge(batches: list[Batch]) -> Batch:
            for batch in batches:
                assert batch.weight_versions is not None
                check_versions(np.unique(batch.weight_versions), version.result())
            return Batch.concatenate(batches).select(np.argsort(np.concatenate(assigned)))

        return replies.then(merge)

    def _expected_version(self) -> Future[int]:
        if self.version is None:
            return self.weight_sync.expected_version()
        return Future.of(self.version)
