"""The trainer and the scorer, as an algorithm sees them from the driver."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from rlexp.batching.batch import Batch
from rlexp.batching.picture_ids import Pictures
from rlexp.checkpoints.folder import Checkpoint
from rlexp.modeling.base import LanguageModel
from rlexp.modeling.vision.features import EncodedPicture
from rlexp.runtime.feature_cache import FROZEN, FeatureCache
from rlexp.runtime.weight_sync_client import WeightSyncClient
from rlexp.runtime.worker import TrainerWorker
from rlexp.runtime.worker_group import Replicas, WorkerGroup
from rlexp.training.loss import Balanced, Loss, NoLoss
from rlexp.training.shares import BatchResult, BatchSplit, Share, ShareResult
from rlexp.training.state import load_weights, restore_state, save_state
from rlexp.training.trainer import forward_backward
from rlexp.types import Distribution, Progress

W = TypeVar("W", bound=TrainerWorker, covariant=True)
A = TypeVar("A")
T = TypeVar("T")
SETTLING_SECONDS = 10  # After an error, a rank that is busy for longer is stuck in a collective.


class ModelClient(Generic[W]):
    """Sends batches to one of the models that the trainer's ranks hold."""

    def __init__(
        self,
        workers: WorkerGroup[W],
        weight_sync: WeightSyncClient,
        features: FeatureCache,
        model_of: Callable[[W], LanguageModel],
    ) -> None:
        self._workers, self._weight_sync, self._model_of = workers, weight_sync, model_of
        self._features = features
        self._batching, self._replicas = workers.run(
            lambda worker: worker.describe(model_of(worker))
        )
        self.trains_tower = workers.run(lambda worker: worker.trains_tower)

    def measure(self, batch: Batch, loss: Loss) -> BatchResult:
        """Computes the loss and the log-probabilities, with no gradient and no update."""
        model_of = self._model_of
        return self.dispatch(
            lambda worker, share: forward_backward(model_of(worker), share, loss),
            batch,
            loss,
            backward=False,
        )

    def logprobs(self, batch: Batch, distribution: Distribution) -> np.ndarray:
        """Computes the log-probability of each of the batch's tokens."""
        return self.measure(batch, NoLoss(distribution)).logprobs

    def dispatch(
        self, work: Callable[[W, Share], ShareResult], batch: Batch, loss: Loss, *, backward: bool
    ) -> BatchResult:
        """Splits the batch, has each replica work on its share, and merges the results."""
        split = self._split(batch, loss, backward=backward)
        return split.merge(self._scatter(work, self._shares(batch, split)))

    def _split(self, batch: Batch, loss: Loss, *, backward: bool) -> BatchSplit:
        self._weight_sync.free_devices()
        return BatchSplit(batch, loss, self._batching, backward=backward)

    def _shares(self, batch: Batch, split: BatchSplit) -> Iterator[Share]:
        encoded = self._encoded(batch.pictures) if batch.pictures else {}
        return split.shares(encoded, trains_tower=self.trains_tower)

    def _encoded(self, pictures: Pictures) -> Mapping[int, EncodedPicture]:
        """Returns the features that the policy's tower gives pictures."""
        workers = self._workers
        tower = workers.run(lambda w: w.trainer.progress.updates) if self.trains_tower else FROZEN
        return self._features.encoded(pictures, tower, workers, lambda w, own: w.encode(own))

    def _scatter(self, work: Callable[[W, A], T], shares: Iterable[A]) -> list[T]:
        return self._workers.scatter(work, shares, self._replicas, "train")


class TrainerClient(ModelClient[W]):
    """The policy: the model that is being trained."""

    def __init__(
        self, workers: WorkerGroup[W], weight_sync: WeightSyncClient, features: FeatureCache
    ) -> None:
        super().__init__(workers, weight_sync, features, lambda worker: worker.trainer.model)
        self.updates_submitted = 0
        self._router_loss_coef = workers.run(lambda worker: worker.spec.policy.router_loss_coef)
        self._pre_update_hook: Callable[[], None] | None = None

    def before_next_update(self, action: Callable[[], None]) -> None:
        """Has `train` call it once, at the last moment at which the weights are as they are now."""
        self._pre_update_hook = action

    def train(self, batch: Batch, loss: Loss, lr: float) -> BatchResult:
        """Makes one optimizer step on the batch."""
        self.updates_submitted += 1
        if self._router_loss_coef:
            loss = Balanced(loss, self._router_loss_coef)
        split, tokens = self._split(batch, loss, backward=True), {"tokens": batch.token_count}
        shares = self._shares(batch, split)
        if action := self._pre_update_hook:
            self._pre_update_hook = None
            self._scatter(lambda w, own: w.trainer.find_gradients(own, loss), shares)
            action()
            nothing = [None] * self._replicas.count
            step = self._scatter(lambda w, _: w.trainer.apply_gradients(lr), nothing)
        else:
            step = self._scatter(lambda w, own: w.trainer.train_step(own, loss, lr), shares)
        result = split.merge(step)
        return replace(result, metrics=result.metrics | tokens)

    def progress(self) -> Progress:
        return self._workers.run(lambda worker: worker.trainer.progress)

    def updates_at_rest(self, patience: float = SETTLING_SECONDS) -> int | None:
        """Returns the count of updates after a failure, if all ranks are idle and agree on it."""

        def updates(worker: TrainerWorker, _: None) -> int | None:
            return None if worker.trainer.is_updating else worker.trainer.progress.updates

        if not self._workers.is_idle_within(patience):
            return None
        ranks = self._workers.size
        counts = set(self._workers.scatter(updates, [None] * ranks, Replicas(ranks), "save"))
        return counts.pop() if len(counts) == 1 else None

    def digest(self) -> str:
        """Computes the SHA-256 of the weights, which is the same under any layout."""
        self._weight_sync.free_devices()
        return self._workers.run(lambda worker: worker.trainer.model.sharding.digest())

    def save(self, folder: Path, *, flush: bool = True) -> tuple[dict[str, str], Progress]:
        """Writes the weights and the optimizer. Returns the digest of each file."""
        return self._workers.run(
            lambda w: (save_state(w.trainer, folder, flush=flush), w.trainer.progress), "save"
        )

    def restore(self, checkpoint: Checkpoint, *, optimizer: bool = True) -> None:
        self._weight_sync.free_devices()
        self._features.clear()
        return self._workers.run(
            lambda worker: restore_state(worker.trainer, checkpoint, optimizer=optimizer), "load"
        )

    def load(self, folder: Path, progress: Progress) -> None:
        """Takes stored weights, and leaves the optimizer as it is."""
        self._weight_sync.free_devices()
        return self._workers.run(lambda w: load_weights(w.trainer, folder, progress), "load")

    def keep_copies(self, steps: Collection[int], done: int) -> None:
        """Has each rank do `WeightCopies.keep`."""
        return self._workers.run(lambda worker: worker.copies.keep(steps, done), "save")

    def save_copy(self, step: int, folder: Path) -> int:
        return self._workers.run(lambda worker: worker.copies.save(step, folder), "save")


class ScorerClient(ModelClient[TrainerWorker]):
    """A frozen model, such as the reference of a KL penalty or of DPO."""

    def __init__(
        self,
        workers: WorkerGroup[TrainerWorker],
        weight_sync: WeightSyncClient,
        features: FeatureCache,
    ) -> None:
        super().__init__(workers, weight_sync, features, lambda worker: worker.reference)
        is_start = workers.run(lambda worker: worker.spec.reference == worker.spec.policy)
        self._tower = FROZEN if is_start and not self.trains_tower else "reference"

    def measure(self, batch: Batch, loss: Loss) -> BatchResult:
        batch = replace(batch, prompt_routes=None, routes=None)  # They are the policy's.
        return self.dispatch(
            lambda worker, share: worker.score(share, loss), batch, loss, backward=False
        )

    def release(self) -> None:
        """Frees the model's memory. Nothing can be scored afterwards."""
        return self._workers.run(lambda worker: worker.release_reference())

    def _encoded(self, pictures: Pictures) -> Mapping[int, EncodedPicture]:
        return self._features.encoded(
            pictures, self._tower, self._workers, lambda w, own: w.encode_as_reference(own)
        )
