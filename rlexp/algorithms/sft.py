"""Supervised fine-tuning on assistant turns."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlexp.algorithms.loop import Policy, StepLog
from rlexp.algorithms.losses import SftLoss
from rlexp.data.dataset import Dataset
from rlexp.data.encoding import Demonstration
from rlexp.types import Example


@dataclass
class Sft:
    dataset: Dataset[Demonstration]
    policy: Policy

    def step(self, step: int, lr: float, log: StepLog) -> None:
        with log.timed("train"):
            outcome = self.policy.train(_examples(self.dataset.batch(step)), SftLoss(), lr)
        log.add("train", outcome.metrics)

    def evaluate(self, step: int, log: StepLog) -> None:
        outcome = self.policy.measure(_examples(self.dataset.held_out), SftLoss())
        log.add("validation", outcome.metrics)


def _examples(rows: Sequence[Demonstration]) -> list[Example]:
    return [example for row in rows for example in row.examples]
