"""The generator, as an algorithm sees it from the driver."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from rlexp.data.batch import Batch
from rlexp.errors import RunError
from rlexp.generation.engine import assign_requests
from rlexp.runtime.futures import Future
from rlexp.runtime.weight_sync_client import WeightSyncClient
from rlexp.runtime.worker_group import Replicas, WorkerGroup
from rlexp.types import Completion, Request, Sampling


class GeneratingWorker(Protocol):
    """A `TrainerWorker`, or the `Receiver` of a generator that has its own copy of the weights."""

    def complete(
        self, requests: Sequence[Request], sampling: Sampling
    ) -> list[list[Completion]]: ...


class GeneratorClient:
    def __init__(
        self,
        workers: WorkerGroup[GeneratingWorker],
        replicas: Replicas,
        weight_sync: WeightSyncClient,
    ) -> None:
        self._workers, self._replicas, self._weight_sync = workers, replicas, weight_sync

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Future[Batch]:
        """Samples a group of completions for each request, as one example of the batch.

        It fails unless they come from the trainer's weights as those are when it is called.
        """
        version = self._weight_sync.expected_version()
        assigned = assign_requests(requests, sampling, self._replicas.count)
        replies = self._workers.scatter(
            lambda worker, own: Batch.of_completions(
                [request.prompt for request in own], worker.complete(own, sampling)
            ),
            ([requests[index] for index in indices] for indices in assigned),
            self._replicas,
            "generate",
        )

        def merge(batches: list[Batch]) -> Batch:
            for batch in batches:
                _check_version(batch, version.result())
            return Batch.concatenate(batches).select(np.argsort(np.concatenate(assigned)))

        return replies.then(merge)


def _check_version(batch: Batch, expected: int) -> None:
    assert batch.weight_versions is not None
    if len(stale := batch.weight_versions[batch.weight_versions != expected]):
        raise RunError(
            f"The generator sampled from weights of version {stale.min()}, and the trainer's "
            f"are of version {expected}: a weight update was skipped."
        )
