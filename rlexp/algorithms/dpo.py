"""DPO (Rafailov et al., 2023): raise the chosen response over the rejected one.

A response's log-ratio is its log-probability under the policy less that under a frozen reference.
With `lead` the chosen response's log-ratio less the rejected one's, a pair's loss is

    sigmoid  -log sigmoid(beta x lead)
    ipo      (lead - 1 / (2 beta))^2      (Azar et al., 2023)
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field

from rlexp.algorithms.base import Algorithm, Context
from rlexp.algorithms.reference_cache import TIE, ReferenceCache
from rlexp.batching.batch import Batch
from rlexp.chat.encoding import Reader, Replies, encode_replies
from rlexp.config.schema import (
    AlgorithmConfig,
    Config,
    Name,
    Needs,
    NonNegative,
    Positive,
    Reference,
    Trait,
)
from rlexp.datasets.corpus import Corpus
from rlexp.datasets.forms import Forms, Item
from rlexp.datasets.rows import Row
from rlexp.errors import UsageError
from rlexp.tracking.folder import REFERENCE
from rlexp.tracking.step_log import Columns, StepLog, ratio_terms
from rlexp.training.loss import Loss
from rlexp.types import Sample

if TYPE_CHECKING:
    from torch import Tensor

    from rlexp.training.scored import ScoredBatch

_PER_PAIR = (
    *("preference_loss", "accuracy", "margin", "saturation"),
    *("logp_chosen", "logp_rejected", "ref_logp_chosen", "ref_logp_rejected"),
)


@dataclass(frozen=True)
class DpoConfig(AlgorithmConfig):
    name: Literal["dpo"]
    loss: Annotated[Literal["sigmoid", "ipo"], Trait.SCORING]
    beta: Annotated[Positive, Trait.SCORING]
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)]
    sft_coef: NonNegative
    length_average: Annotated[bool, Trait.SCORING]
    reference: Annotated[Name | None, Trait.PATH | Trait.VERIFIED]

    @property
    def needs(self) -> Needs:
        return Needs(reference=Reference(self.reference, per_token=False), sequences_per_pass=2)

    def check(self) -> None:
        if self.loss == "ipo" and self.label_smoothing:
            raise UsageError("algorithm.label_smoothing applies only to algorithm.loss=sigmoid.")


@dataclass(frozen=True)
class PreferenceLoss(Loss):
    """A mean over pairs, plus an optional mean over the chosen responses' tokens."""

    config: DpoConfig
    splits_examples = False

    @property
    def weights(self) -> Mapping[str, float]:
        return {"preference_loss": 1, "sft_loss": self.config.sft_coef}

    def count(self, batch: Batch) -> Mapping[str, int]:
        chosen_tokens = int(batch.count_by_sequence(batch.loss_mask)[::2].sum())
        return dict.fromkeys(_PER_PAIR, len(batch)) | {"sft_loss": chosen_tokens}

    def compute(self, scored: "ScoredBatch") -> dict[str, "Tensor"]:
        # These are [pairs, 2], in float64 because they are large sums whose small gaps matter.
        policy = scored.sequence_sums(scored.logprobs.sampled.double()).view(-1, 2)
        reference = scored.tensor(scored.batch.ref_totals, policy.dtype).view(-1, 2)
        lengths = scored.tensor(scored.trained_lengths, policy.dtype).view(-1, 2)
        terms = self._terms(policy, reference, lengths)
        return {name: term.double().sum() for name, term in terms.items()}

    def by_pair(self, batch: Batch, logprobs: np.ndarray) -> Columns:
        """Returns each pair's own value of the metrics."""
        import torch

        lengths = batch.count_by_sequence(batch.loss_mask)
        sums = np.array([batch.totals(logprobs), batch.ref_totals, lengths], np.float64)
        terms = self._terms(*torch.from_numpy(sums).view(3, -1, 2))
        columns = {name: term.double().tolist() for name, term in terms.items()}
        columns["sft_loss"] = ratio_terms(columns["sft_loss"], lengths[::2].tolist())
        loss = np.sum([np.multiply(columns[name], w) for name, w in self.weights.items()], 0)
        return {**columns, "loss": loss.tolist()}

    def _terms(
        self, policy: "Tensor", reference: "Tensor", lengths: "Tensor"
    ) -> dict[str, "Tensor"]:
        ratios = policy - reference
        if self.config.length_average:  # Both models get one length, whatever their tokenizers.
            ratios = ratios / lengths
        lead = ratios[:, 0] - ratios[:, 1]
        return {
            "preference_loss": self._preference(lead),
            "sft_loss": -policy[:, 0],
            "accuracy": lead > TIE,
            "margin": self.config.beta * lead,
            "saturation": (self.config.beta * lead).abs() > 3,  # The sigmoid is past 95%.
            "logp_chosen": policy[:, 0],
            "logp_rejected": policy[:, 1],
            "ref_logp_chosen": reference[:, 0],
            "ref_logp_rejected": reference[:, 1],
        }

    def _preference(self, lead: "Tensor") -> "Tensor":
        from torch.nn.functional import logsigmoid

        beta, flipped = self.config.beta, self.config.label_smoothing
        if self.config.loss == "ipo":
            return (lead - 1 / (2 * beta)).square()
        return -(1 - flipped) * logsigmoid(beta * lead) - flipped * logsigmoid(-beta * lead)


class DPO(Algorithm[DpoConfig, Replies]):
    settings_type = DpoConfig
    charts = ("loss", "accuracy", "margin")

    def __init__(self, context: Context[Replies]) -> None:
        super().__init__(context)
        self.loss = PreferenceLoss(self.settings)
        self.cache = ReferenceCache(context.folder / REFERENCE)

    @staticmethod
    def row_reader(config: Config) -> Callable[[Row], Item]:
        return Forms(config.dataset).pair

    @staticmethod
    def encode(item: Item, config: Config, policy: Reader, reference: Reader | None) -> Replies:
        assert reference is not None
        return encode_replies(item, policy, reference)

    @staticmethod
    def data_notes(corpus: Corpus) -> list[str]:
        if not (first := next((i.prompt for i in corpus.train if i.prompt.verbatim), None)):
            return []
        return [
            "There is no prompt column, so the prompt is the common start of chosen and rejected, "
            f"such as {first.question[:80]!r}. If there is one, name it with dataset.prompt_key."
        ]

    def start(self) -> None:
        """Scores the pairs that the run will reach, and no others, then frees the reference."""
        size = self.dataset.batch_size
        sets = (each.held_out for each in (self.dataset, *self.dataset.benchmarks.values()))
        batches = [rows[at : at + size] for rows in sets for at in range(0, len(rows), size)]
        # Two epochs' worth of steps hold one whole epoch, wherever they start.
        steps = self.context.steps[: 2 * self.dataset.period // size + 2]
        batches += map(self.dataset.batch, steps)
        scorer = self.clients.reference
        self.cache.score([[pair.reference for pair in batch] for batch in batches], scorer)
        scorer.release()

    def step(self, step: int, lr: float, log: StepLog) -> None:
        batch = self.cache.batch(self.dataset.batch(step))
        with log.timed("train"):
            result = self.clients.trainer.train(batch, self.loss, lr)
        log.add("train", result.metrics)

    def evaluate(self, step: int, log: StepLog) -> Sequence[Sample]:
        for section, indices, items in self.held_out_sets():
            batch = self.cache.batch([self.dataset.held_out[index] for index in indices])
            result = self.clients.trainer.measure(batch, self.loss)
            log.add(section, result.metrics)
            log.add_row_scores(section, items, self.loss.by_pair(batch, result.logprobs))
        return ()
