"""The driver's side of a pass over a batch: it splits the batch, and merges what comes back."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from rlexp.batching.batch import Batch
from rlexp.batching.micro_batches import Batching, Chunks, MicroBatch, micro_batch
from rlexp.batching.picture_ids import Pictures
from rlexp.errors import UsageError
from rlexp.training.loss import Loss
from rlexp.types import Metrics

if TYPE_CHECKING:
    from rlexp.modeling.vision.features import EncodedPicture


@dataclass(frozen=True)
class Share:
    """The part of a batch that is sent to one data-parallel replica."""

    with_backward: list[MicroBatch]
    forward_only: list[MicroBatch]
    denominators: Mapping[str, int]  # counted over the whole batch
    encoded: Mapping[int, "EncodedPicture"] = field(default_factory=dict)  # its pictures, by code
    learning: Pictures = field(default_factory=dict)  # those from which the tower learns


@dataclass(frozen=True, eq=False)
class ShareResult:
    """What one data-parallel replica returns for its share."""

    logprobs: np.ndarray  # [tokens], in the order of its micro-batches
    terms: dict[str, list[float]]  # what each micro-batch adds to each mean
    update: Metrics = field(default_factory=dict)  # the same on every replica, such as the norm
    fault: UsageError | None = None  # of the user's loss, for the driver to raise
    load: np.ndarray | None = None  # with `flips`, as in `Routed`, where the model has experts
    flips: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class BatchResult:
    logprobs: np.ndarray  # [tokens], in the batch's order, from before any update
    metrics: Metrics


class BatchSplit:
    """One batch's assignment to replicas and micro-batches."""

    def __init__(self, batch: Batch, loss: Loss, batching: Batching, *, backward: bool) -> None:
        self._batch, self._split = batch, loss.splits_examples
        self._denominators = loss.count(batch)
        learns = loss.needs_backward(batch) if backward else np.zeros(len(batch), bool)
        with_backward, forward_only = (
            batching.plan(batch, np.flatnonzero(chosen).tolist(), split=self._split)
            for chosen in (learns, ~learns)
        )
        self._plans = list(zip(with_backward, forward_only, strict=True))

    def shares(
        self, encoded: Mapping[int, "EncodedPicture"] = {}, *, trains_tower: bool = False
    ) -> Iterator[Share]:
        """Yields each replica's share, one at a time so that the driver need not hold them all."""
        for plans in self._plans:
            with_backward, forward_only = map(self._copy, plans)
            shown = (code for each in with_backward + forward_only for code in each.batch.pictures)
            teaching = (each.batch.pictures for each in with_backward if trains_tower)
            yield Share(
                with_backward,
                forward_only,
                self._denominators,
                {code: encoded[code] for code in shown},
                {code: picture.in_memory() for own in teaching for code, picture in own.items()},
            )

    def merge(self, results: Sequence[ShareResult]) -> BatchResult:
        """Merges the replicas' results, given in replica order, into the batch's result."""
        if fault := next((result.fault for result in results if result.fault), None):
            raise fault
        logprobs = np.empty(len(self._batch.ids), np.float32)
        terms = defaultdict[str, list[float]](list)
        for (with_backward, forward_only), result in zip(self._plans, results, strict=True):
            start = 0
            for chunk in (chunk for chunks in with_backward + forward_only for chunk in chunks):
                place = logprobs[self._batch.tokens_of(chunk)]
                place[:] = result.logprobs[start : start + len(place)]
                start += len(place)
            for name, values in result.terms.items():
                terms[name] += values
        means = {name: exact_sum(values) for name, values in terms.items()}
        return BatchResult(logprobs, means | _routing_metrics(results) | results[0].update)

    def _copy(self, plan: Sequence[Chunks]) -> list[MicroBatch]:
        return [micro_batch(self._batch, chunks, split=self._split) for chunks in plan]


def _routing_metrics(results: Sequence[ShareResult]) -> Metrics:
    if not (loads := [each.load for each in results if each.load is not None]):
        return {}
    load = np.sum(loads, 0)
    flipped, compared = np.sum([each.flips for each in results if each.flips is not None], 0)
    metrics = {
        "expert_load_max": float((load.max(1) / load.mean(1)).mean()),
        "experts_idle": float((load == 0).mean()),
    }
    return metrics | ({"route_flips": float(flipped / compared)} if compared else {})


def exact_sum(values: Sequence[float]) -> float:
    """Sums independently of order, so that the split over replicas cannot change the result."""
    return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)
