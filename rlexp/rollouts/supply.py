"""Where each step's rollouts come from, when they are sampled from the weights that it trains."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rlexp.batching.batch import Batch
from rlexp.chat.encoding import Problem
from rlexp.checkpoints.folder import InFlight
from rlexp.config.schema import Config
from rlexp.datasets.dataset import Dataset
from rlexp.process.background import Stopwatch
from rlexp.rollouts.collector import RolloutCollector
from rlexp.rollouts.mismatch import batch_mismatch, worst_sequence
from rlexp.rollouts.records import Draw, Rollouts, Samples
from rlexp.tracking.step_log import StepLog

if TYPE_CHECKING:
    from rlexp.runtime.clients import Clients
    from rlexp.runtime.worker import TrainerWorker


@dataclass
class RolloutSupply:
    """`StaleSupply`, in staleness.py, samples ahead of the trainer instead."""

    config: Config
    dataset: Dataset[Problem]
    clients: Clients[TrainerWorker]
    collector: RolloutCollector
    generating: Stopwatch | None = None  # of a generator that has devices of its own

    @contextmanager
    def step(self, step: int, log: StepLog) -> Iterator[Rollouts]:
        """Yields all of a step's graded groups. It is to be trained inside."""
        start, earlier = time.perf_counter(), self.generating.seconds if self.generating else 0
        yield self._take(step, log)
        if self.generating:
            busy = self.generating.seconds - earlier + log.seconds("refit")
            idle = {"generator_idle": time.perf_counter() - start - busy}
            log.add("timing", idle | {"trainer_idle": self._trainer_idle(log)})

    def compare(self, rollouts: Rollouts, batch: Batch, logprobs: np.ndarray, log: StepLog) -> None:
        """Logs the samples, and how far the trainer's `logprobs` are from the generator's."""
        log.add("train", batch_mismatch(batch, logprobs))
        log.samples = samples = Samples(rollouts, logprobs)
        log.worst = samples.of_sequence(worst_sequence(batch, logprobs))

    def catch_up(self) -> None:
        """Leaves generator and grader free, and the generator with the trainer's weights."""
        self.settle()
        self.clients.weight_sync.push()

    def settle(self) -> None:
        """Waits until all that is in flight has been sampled and graded."""

    def save(self, step: int, folder: Path) -> list[InFlight]:
        """Adds what was in flight after a step to its checkpoint."""
        return []

    def _take(self, step: int, log: StepLog) -> Rollouts:
        with log.timed("refit"):
            self.clients.weight_sync.push()
        return self._collect(self.collector, self.dataset, step, step - 1, log)

    def _collect(
        self,
        collector: RolloutCollector,
        rows: Dataset[Problem],
        step: int,
        done: int,
        log: StepLog,
    ) -> Rollouts:
        """Samples and grades one step's rollouts.

        DAPO's dynamic sampling draws further rows for groups whose rewards are all equal.
        """
        config, draw = self.config, Draw.for_training(self.config, step)
        wanted, tries = config.train.batch_size, config.algorithm.needs.batches_per_step
        rollouts = collector.collect(rows.batch(step), draw, done, log)
        while len(rollouts.varied) < wanted and len(rollouts.gradings) < tries:
            draw = replace(draw, first=len(rollouts))
            more = collector.collect(rows.another_batch(step), draw, done, log)
            rollouts = Rollouts.concatenate([rollouts, more])
        return rollouts

    def _trainer_idle(self, log: StepLog) -> float:
        return log.seconds("generate") + log.seconds("reward")
