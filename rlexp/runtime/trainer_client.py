"""The trainer and the scorer, as an algorithm sees them from the driver."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from rlexp.checkpoints.folder import Checkpoint
from rlexp.data.batch import Batch
from rlexp.modeling.base import LanguageModel
from rlexp.runtime.futures import Future
from rlexp.runtime.weight_sync_client import WeightSyncClient
from rlexp.runtime.worker import TrainerWorker
from rlexp.runtime.worker_group import Replicas, WorkerGroup
from rlexp.training.loss import Loss, NoLoss
from rlexp.training.shares import BatchResult, BatchSplit, Share, ShareResult
from rlexp.training.state import load_weights, restore_state, save_state
from rlexp.training.trainer import forward_backward
from rlexp.types import Distribution, Progress

W = TypeVar("W", bound=TrainerWorker, covariant=True)


class ModelClient(Generic[W]):
    """Sends batches to one of the models that the trainer's ranks hold."""

    def __init__(
        self,
        workers: WorkerGroup[W],
        weight_sync: WeightSyncClient,
        model_of: Callable[[W], LanguageModel],
    ) -> None:
        self._workers, self._weight_sync, self._model_of = workers, weight_sync, model_of
        self._batching, self._replicas = workers.run(
            lambda worker: worker.describe(model_of(worker))
        ).result()

    def measure(self, batch: Batch, loss: Loss) -> Future[BatchResult]:
        """Computes the loss and the log-probabilities, with no gradient and no update."""
        model_of = self._model_of
        return self.dispatch(
            lambda worker, share: forward_backward(model_of(worker), share, loss),
            batch,
            loss,
            backward=False,
        )

    def logprobs(self, batch: Batch, distribution: Distribution) -> Future[np.ndarray]:
        """Computes the log-probability of each of the batch's tokens."""
        return self.measure(batch, NoLoss(distribution)).then(lambda result: result.logprobs)

    def dispatch(
        self, work: Callable[[W, Share], ShareResult], batch: Batch, loss: Loss, *, backward: bool
    ) -> Future[BatchResult]:
        """Splits the batch, has each replica work on its share, and merges the results."""
        self._weight_sync.free_devices()
        split = BatchSplit(batch, loss, self._batching, backward=backward)
        results = self._workers.scatter(work, split.shares(), self._replicas, "train")
        return results.then(split.merge)


class TrainerClient(ModelClient[W]):
    """The policy: the model that is being trained."""

    def __init__(self, workers: WorkerGroup[W], weight_sync: WeightSyncClient) -> None:
        super().__init__(workers, weight_sync, lambda worker: worker.trainer.model)
        self.updates_submitted = 0

    def train(self, batch: Batch, loss: Loss, lr: float) -> Future[BatchResult]:
        """Makes one optimizer step on the batch."""
        self.updates_submitted += 1
        step = self.dispatch(
            lambda worker, share: worker.trainer.train_step(share, loss, lr),
            batch,
            loss,
            backward=True,
        )
        tokens = {"tokens": batch.token_count}
        return step.then(lambda result: replace(result, metrics=result.metrics | tokens))

    def progress(self) -> Future[Progress]:
        return self._workers.run(lambda worker: worker.trainer.progress)

    def holds_update(self, updates: int, patience: float) -> bool:
        """After a failure, says whether all ranks are idle, with the weights of that update."""

        def holds(worker: TrainerWorker, _: None) -> bool:
            return worker.trainer.progress.updates == updates and not worker.trainer.is_updating

        ranks, deadline = self._workers.size, time.monotonic() + patience
        answers = self._workers.scatter(holds, [None] * ranks, Replicas(ranks), "save")
        while not answers.done() and time.monotonic() < deadline:
            time.sleep(0.05)
        return answers.done() and all(answers.result())

    def digest(self) -> Future[str]:
        """Computes the SHA-256 of the weights, which is the same under any layout."""
        self._weight_sync.free_devices()
        return self._workers.run(lambda worker: worker.trainer.model.sharding.digest())

    def save(self, folder: Path) -> Future[tuple[dict[str, str], Progress]]:
        """Writes the weights and the optimizer. The future has the digest of each file."""
        return self._workers.run(
            lambda worker: (save_state(worker.trainer, folder), worker.trainer.progress), "save"
        )

    def restore(self, checkpoint: Checkpoint, *, optimizer: bool = True) -> Future[None]:
        self._weight_sync.free_devices()
        return self._workers.run(
            lambda worker: restore_state(worker.trainer, checkpoint, optimizer=optimizer), "load"
        )

    def load(self, folder: Path, progress: Progress) -> Future[None]:
        """Takes stored weights, and leaves the optimizer as it is."""
        self._weight_sync.free_devices()
        return self._workers.run(lambda w: load_weights(w.trainer, folder, progress), "load")

    def keep_copies(self, steps: Collection[int], done: int) -> Future[None]:
        """Has each rank do `WeightCopies.keep`."""
        return self._workers.run(lambda worker: worker.copies.keep(steps, done), "save")

    def save_copy(self, step: int, folder: Path) -> Future[int]:
        return self._workers.run(lambda worker: worker.copies.save(step, folder), "save")


class ScorerClient(ModelClient[TrainerWorker]):
    """A frozen model, such as the reference of a KL penalty or of DPO."""

    def __init__(self, workers: WorkerGroup[TrainerWorker], weight_sync: WeightSyncClient) -> None:
        super().__init__(workers, weight_sync, lambda worker: worker.reference)

    def measure(self, batch: Batch, loss: Loss) -> Future[BatchResult]:
        return self.dispatch(
            lambda worker, share: worker.score(share, loss), batch, loss, backward=False
        )

    def release(self) -> Future[None]:
        """Frees the model's memory. Nothing can be scored afterwards."""
        return self._workers.run(lambda worker: worker.release_reference())
