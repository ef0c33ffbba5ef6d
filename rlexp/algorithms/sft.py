"""Supervised fine-tuning: the loss is the mean of -logprobs over the step's assistant tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from rlexp.algorithms.base import Algorithm
from rlexp.batching.batch import Batch
from rlexp.chat.encoding import Demonstration, Reader, encode_demonstration
from rlexp.config.schema import AlgorithmConfig, Config, Needs
from rlexp.datasets.forms import Forms, Item
from rlexp.datasets.rows import Row
from rlexp.tracking.step_log import StepLog, ratio_terms
from rlexp.training.loss import Loss
from rlexp.types import Distribution, Sample

if TYPE_CHECKING:
    from torch import Tensor

    from rlexp.training.scored import ScoredBatch


@dataclass(frozen=True)
class SftConfig(AlgorithmConfig):
    name: Literal["sft"]

    @property
    def needs(self) -> Needs:
        return Needs(own_loss=True)


@dataclass(frozen=True)
class CrossEntropyLoss(Loss):
    distribution: Distribution = field(default_factory=Distribution)

    @property
    def weights(self) -> Mapping[str, float]:
        return {"sft_loss": 1}

    def count(self, batch: Batch) -> Mapping[str, int]:
        return {"sft_loss": int(batch.loss_mask.sum())}

    def compute(self, scored: "ScoredBatch") -> dict[str, "Tensor"]:
        return {"sft_loss": -scored.masked(scored.logprobs.sampled).sum()}


class SFT(Algorithm[SftConfig, Demonstration]):
    settings_type = SftConfig

    @staticmethod
    def row_reader(config: Config) -> Callable[[Row], Item]:
        return Forms(config.dataset).demonstration

    @staticmethod
    def encode(
        item: Item, config: Config, policy: Reader, reference: Reader | None
    ) -> Demonstration:
        return encode_demonstration(item, policy)

    def step(self, step: int, lr: float, log: StepLog) -> None:
        batch = _batch(self.dataset.batch(step))
        with log.timed("train"):
            result = self.clients.trainer.train(batch, CrossEntropyLoss(), lr)
        log.add("train", result.metrics)

    def evaluate(self, step: int, log: StepLog) -> Sequence[Sample]:
        for section, indices, items in self.held_out_sets():
            rows = [self.dataset.held_out[index] for index in indices]
            result = self.clients.trainer.measure(batch := _batch(rows), CrossEntropyLoss())
            log.add(section, result.metrics)
            row_of = np.repeat(range(len(rows)), [len(row.examples) for row in rows])
            owners = row_of[batch.example_of].repeat(batch.lengths)[batch.loss_mask]
            sums = np.bincount(owners, -result.logprobs[batch.loss_mask], len(rows))
            terms = ratio_terms(sums.tolist(), np.bincount(owners, minlength=len(rows)).tolist())
            log.add_row_scores(section, items, {"loss": terms, "sft_loss": terms})
        return ()


def _batch(rows: Sequence[Demonstration]) -> Batch:
    return Batch.of([example for row in rows for example in row.examples])
