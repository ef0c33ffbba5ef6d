"""KTO (Ethayarajh et al., 2024): raise replies that are labelled good, and lower the bad ones.

A reply's log-ratio is its log-probability under the policy less that under a frozen reference. With
`sign` 1 for a good reply and -1 for a bad one, its loss is

    weight x sigmoid(-sign x beta x (log-ratio - baseline))

The baseline stands for the KL from the reference. It is the mean log-ratio of the batch's replies,
each put after another row's prompt, and at least 0. It has no gradient.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np

from rlexp import console
from rlexp.algorithms.base import Algorithm, Context
from rlexp.algorithms.reference_cache import TIE, ReferenceCache
from rlexp.batching.batch import Batch
from rlexp.chat.encoding import Reader, Replies, encode_replies
from rlexp.config.schema import AlgorithmConfig, Config, Name, Needs, Positive, Reference, Trait
from rlexp.datasets.columns import column_named, plain_name
from rlexp.datasets.forms import VERDICT_COLUMNS, Forms, Item
from rlexp.datasets.rows import Row, UnusableRowError
from rlexp.tracking.folder import REFERENCE
from rlexp.tracking.step_log import Columns, StepLog, ratio_terms
from rlexp.training.loss import Loss
from rlexp.types import Distribution, Example, Sample

if TYPE_CHECKING:
    from torch import Tensor

    from rlexp.training.scored import ScoredBatch

_SIGNS = {"good": 1, "bad": -1}
_SPELLINGS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "desirable"), "good"),
    **dict.fromkeys(("false", "0", "0.0", "-1", "-1.0", "no", "bad", "undesirable"), "bad"),
}
_MOST_IMBALANCE = 2  # between the total weights of good and of bad replies


@dataclass(frozen=True)
class KtoConfig(AlgorithmConfig):
    name: Literal["kto"]
    loss: Annotated[Literal["kto", "apo_zero_unpaired"], Trait.SCORING]
    beta: Annotated[Positive, Trait.SCORING]
    desirable_weight: Annotated[Positive, Trait.SCORING]
    undesirable_weight: Annotated[Positive, Trait.SCORING]
    label_key: Annotated[Name | None, Trait.SCORING]
    reference: Annotated[Name | None, Trait.PATH | Trait.VERIFIED]

    @property
    def needs(self) -> Needs:
        reference = Reference(self.reference, per_token=False)
        return Needs(reference=reference, least_rows=2 if self.loss == "kto" else 1)


@dataclass(frozen=True)
class KtoLoss(Loss):
    """A mean over replies. A reply's sign is its tokens' advantage."""

    config: KtoConfig
    baseline: float

    @property
    def weights(self) -> Mapping[str, float]:
        return {"kto_loss": 1}

    def count(self, batch: Batch) -> Mapping[str, int]:
        good, replies = int((_signs(batch) > 0).sum()), len(batch.lengths)
        by_label = {"log_ratio_good": good, "log_ratio_bad": replies - good}
        return dict.fromkeys(("kto_loss", "accuracy", "margin"), replies) | by_label

    def compute(self, scored: "ScoredBatch") -> dict[str, "Tensor"]:
        policy, batch = scored.sequence_sums(scored.logprobs.sampled.double()), scored.batch
        ratios = policy - scored.tensor(batch.ref_totals, policy.dtype)
        terms = self.terms(ratios, scored.tensor(_signs(batch), policy.dtype))
        return {name: term.sum() for name, term in terms.items()}

    def terms(self, ratios: "Tensor", signs: "Tensor") -> dict[str, "Tensor"]:
        """Returns each reply's part of the metrics, in float64, as log-ratios are small gaps."""
        config, good, lead = self.config, (signs > 0).double(), signs * (ratios - self.baseline)
        weights = good * config.desirable_weight + (1 - good) * config.undesirable_weight
        return {
            "kto_loss": weights * (-config.beta * lead).sigmoid(),
            "accuracy": (lead > TIE).double(),
            "margin": config.beta * lead,
            "log_ratio_good": good * ratios,
            "log_ratio_bad": (1 - good) * ratios,
        }


class KTO(Algorithm[KtoConfig, Replies]):
    settings_type = KtoConfig
    charts = ("loss", "accuracy", "margin", "baseline")

    def __init__(self, context: Context[Replies]) -> None:
        super().__init__(context)
        self.cache = ReferenceCache(context.folder / REFERENCE)

    @staticmethod
    def row_reader(config: Config) -> Callable[[Row], Item]:
        """Reads a reply with a label, or a preference pair as a good reply and a bad one."""
        forms, settings = Forms(config.dataset), config.algorithm
        assert isinstance(settings, KtoConfig)

        def read(row: Row) -> Item:
            if not settings.label_key and forms.columns.find(row, "rejected"):
                return replace(forms.pair(row), labels=("good", "bad"))
            column = _label_column(row, settings.label_key)
            return replace(forms.reply(row, also_read=column), labels=(_label(row, column),))

        return read

    @staticmethod
    def encode(item: Item, config: Config, policy: Reader, reference: Reader | None) -> Replies:
        assert reference is not None
        replies = encode_replies(item, policy, reference)
        labelled = zip(replies.policy.continuations, item.labels, strict=True)
        signed = tuple(replace(each, advantage=_SIGNS[label]) for each, label in labelled)
        return replace(replies, policy=Example(replies.policy.prompt, signed))

    def start(self) -> None:
        """Has the reference score all that the run will reach, and then frees it."""
        self._warn_of_imbalance()
        sets = (each.held_out for each in (self.dataset, *self.dataset.benchmarks.values()))
        groups = itertools.chain(map(self.dataset.batch, self.context.steps), sets)
        scorer = self.clients.reference
        self.cache.score([each for rows in groups for each in self._for_reference(rows)], scorer)
        scorer.release()

    def step(self, step: int, lr: float, log: StepLog) -> None:
        rows = self.dataset.batch(step)
        with log.timed("train"):
            loss = self._loss(rows)
            result = self.clients.trainer.train(self.cache.batch(rows), loss, lr)
        log.add("train", result.metrics | {"baseline": loss.baseline})

    def evaluate(self, step: int, log: StepLog) -> Sequence[Sample]:
        loss = self._loss(self.dataset.held_out)
        for section, indices, items in self.held_out_sets():
            batch = self.cache.batch([self.dataset.held_out[index] for index in indices])
            result = self.clients.trainer.measure(batch, loss)
            log.add(section, result.metrics | {"baseline": loss.baseline})
            log.add_row_scores(section, items, _by_row(loss, batch, result.logprobs))
        return ()

    def _loss(self, rows: Sequence[Replies]) -> KtoLoss:
        """Measures the baseline on the whole batch, so that no split of it changes the loss."""
        if not (mismatched := list(filter(None, self._mismatched(rows)))):
            return KtoLoss(self.settings, 0.0)
        batch = self.cache.batch(mismatched)
        ratios = _log_ratios(batch, self.clients.trainer.logprobs(batch, Distribution()))
        return KtoLoss(self.settings, max(math.fsum(ratios) / len(ratios), 0.0))

    def _mismatched(self, rows: Sequence[Replies]) -> list[Replies | None]:
        """Gives each prompt the replies of the nearest earlier row that has another prompt."""

        def of(index: int, row: Replies) -> Replies | None:
            earlier = (rows[index - back] for back in range(1, len(rows)))
            other = next((r for r in earlier if r.policy.prompt != row.policy.prompt), None)
            return other and row.with_replies_of(other)

        return [of(*pair) if self.settings.loss == "kto" else None for pair in enumerate(rows)]

    def _for_reference(self, rows: Sequence[Replies]) -> Iterator[list[Example]]:
        """Yields batches in which each row stands beside its mismatch, to share their prompt."""
        pairs, size = list(zip(rows, self._mismatched(rows), strict=True)), self.dataset.batch_size
        for start in range(0, len(pairs), size):
            yield [row.reference for pair in pairs[start : start + size] for row in pair if row]

    def _warn_of_imbalance(self) -> None:
        counts = Counter(label for item in self.dataset.train_items for label in item.labels)
        good = counts["good"] * self.settings.desirable_weight
        bad = counts["bad"] * self.settings.undesirable_weight
        if not self.context.steps or max(good, bad) <= _MOST_IMBALANCE * min(good, bad):
            return
        key, rare, usual = (
            ("desirable", "good", "bad") if good < bad else ("undesirable", "bad", "good")
        )
        advice = "KTO needs both kinds."
        if counts[rare]:
            even = max(good, bad) / counts[rare]
            advice = f"algorithm.{key}_weight={even:.2g} would make the two count alike."
        console.warn(
            f"{counts[usual]:,} replies are {usual}, and {counts[rare]:,} {rare}. {advice}"
        )


def _label_column(row: Row, key: str | None) -> str:
    if key:
        return column_named(row, key, "algorithm.label_key")
    found = [name for name in row.columns if plain_name(name) in map(plain_name, VERDICT_COLUMNS)]
    if len(found) != 1:
        raise row.error(
            f"KTO needs one column that says good or bad, among {list(row.columns)}. Call it "
            "label, or name it with algorithm.label_key."
        )
    return found[0]


def _label(row: Row, column: str) -> str:
    if (text := str(cell := row.cell(column)).strip().lower()) in ("", "none", "nan"):
        raise UnusableRowError("with no label")
    if text not in _SPELLINGS:
        raise row.error(f"the {column} {cell!r:.40} is neither good nor bad. Write true or false.")
    return _SPELLINGS[text]


def _signs(batch: Batch) -> np.ndarray:
    assert batch.advantages is not None
    return batch.advantages[batch.lengths.cumsum() - 1]


def _log_ratios(batch: Batch, logprobs: np.ndarray) -> np.ndarray:
    return batch.totals(logprobs) - batch.ref_totals


def _by_row(loss: KtoLoss, batch: Batch, logprobs: np.ndarray) -> Columns:
    """Returns each row's own value of the metrics that are means over all replies."""
    import torch

    terms = loss.terms(*map(torch.from_numpy, (_log_ratios(batch, logprobs), _signs(batch))))
    columns: Columns = {
        name: ratio_terms(
            [float(terms[name][own].sum()) for own in batch.groups], batch.group_sizes.tolist()
        )
        for name in ("kto_loss", "accuracy", "margin")
    }
    return columns | {"loss": columns["kto_loss"]}
