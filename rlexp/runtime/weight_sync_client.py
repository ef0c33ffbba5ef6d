"""Weight sync, as an algorithm sees it from the driver. No weight passes through here."""

from rlexp.errors import RunError
from rlexp.generation.weight_sync.receiver import Receiver
from rlexp.generation.weight_sync.update import SyncPlan, WeightSink, WeightSource
from rlexp.runtime.ray_group import RayWorkerGroup
from rlexp.runtime.worker import TrainerWorker
from rlexp.runtime.worker_group import WorkerGroup


class WeightSyncClient:
    """Serves a trainer whose own ranks generate, so that there is nothing to copy.

    `RemoteWeightSyncClient`, below, does the copying for a generator with weights of its own.
    """

    def __init__(self, trainer: WorkerGroup[TrainerWorker]) -> None:
        self._trainer = trainer

    def push(self) -> None:
        """Brings the generator up to date with the trainer's weights."""

    def free_devices(self) -> None:
        """Waits until a generator that shares the trainer's devices has given up their memory."""

    def expected_version(self) -> int:
        """Asks for the trainer's count of updates, which the next samples must come from."""
        return self._trainer.run(lambda worker: worker.trainer.progress.updates)


class RemoteWeightSyncClient(WeightSyncClient):
    """Serves a generator that has ranks and a copy of the weights of its own."""

    def __init__(
        self,
        trainer: RayWorkerGroup[TrainerWorker],
        generator: RayWorkerGroup[Receiver],
        plan: SyncPlan,
    ) -> None:
        super().__init__(trainer)
        self._sources, self._sinks, self._colocated = trainer, generator, plan.colocated
        self._awake, self.has_weights = True, False

        def connect_source(worker: TrainerWorker, rank: int) -> None:
            worker.start_sender(plan.dtype, plan.bucket_bytes)
            worker.weight_source = WeightSource(worker.sender, plan, rank)

        def connect_sink(worker: Receiver, rank: int) -> None:
            worker.weight_sink = WeightSink(worker, plan, rank)

        trainer.finish(trainer.submit(connect_source) | generator.submit(connect_sink))
        self.free_devices()

    def push(self) -> None:
        forced, self._awake, self.has_weights = not self.has_weights, True, True
        sending = self._sources.submit(lambda worker, _: worker.send_weights())
        receiving = self._sinks.submit(lambda worker, _: worker.weight_sink.receive(forced=forced))
        self._sources.finish(sending | receiving)

    def free_devices(self) -> None:
        if self._colocated and self._awake:
            self._sinks.run(lambda worker: worker.sleep())
            self._awake = self.has_weights = False

    def expected_version(self) -> int:
        version = super().expected_version()
        if not self.has_weights:
            raise RunError(f"The generator has no weights: update {version} was skipped.")
        return version
