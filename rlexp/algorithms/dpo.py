"""DPO: raise the chosen response over the rejected one, relative to a frozen reference."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlexp.algorithms.loop import Policy, StepLog
from rlexp.algorithms.losses import DpoLoss
from rlexp.algorithms.reference_cache import ReferenceCache
from rlexp.data.dataset import Dataset
from rlexp.data.encoding import Pair
from rlexp.types import Example, annotate


@dataclass
class Dpo:
    loss: DpoLoss
    dataset: Dataset[Pair]
    policy: Policy
    reference: ReferenceCache

    def score_reference(self, steps: range) -> None:
        """Scores the pairs that the run will reach, and no others, then frees the reference."""
        held_out, size = self.dataset.held_out, self.dataset.batch_size
        batches = [held_out[start : start + size] for start in range(0, len(held_out), size)]
        batches += map(self.dataset.batch, steps)
        self.reference.fill([[pair.reference for pair in batch] for batch in batches], self.policy)
        self.policy.release_reference()

    def step(self, step: int, lr: float, log: StepLog) -> None:
        with log.timed("train"):
            outcome = self.policy.train(self._examples(self.dataset.batch(step)), self.loss, lr)
        log.add("train", outcome.metrics)

    def evaluate(self, step: int, log: StepLog) -> None:
        outcome = self.policy.measure(self._examples(self.dataset.held_out), self.loss)
        log.add("validation", outcome.metrics)

    def _examples(self, pairs: Sequence[Pair]) -> list[Example]:
        totals = [(total,) for pair in pairs for total in self.reference[pair.reference]]
        return annotate([pair.policy for pair in pairs], ref_logprobs=totals)
