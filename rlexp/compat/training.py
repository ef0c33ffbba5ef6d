"""A rank's calls as released: every rank is given the whole batch, and returns the whole result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlexp.compat.batching import MicroBatch, Pack, micro_batches_by_rank, token_count
from rlexp.compat.losses import Likelihood
from rlexp.compat.protocols import Objective
from rlexp.compat.records import Groups, Outcome, tuples
from rlexp.data.batch import Batch
from rlexp.data.packing import PackedBatch
from rlexp.generation.engine import assign_requests
from rlexp.modeling.attention import Attend
from rlexp.modeling.base import LanguageModel
from rlexp.modeling.context import zigzag_rows, zigzag_shard
from rlexp.parallel.groups import Group
from rlexp.parallel.mesh import Mesh
from rlexp.parallel.schedule import run_1f1b
from rlexp.training.loss import Loss
from rlexp.training.scored import ScoredBatch
from rlexp.training.shares import BatchSplit, Share, ShareResult
from rlexp.training.trainer import forward_backward
from rlexp.types import (
    Distribution,
    Example,
    Logprobs,
    Request,
    Sampling,
    TokenLogprobs,
    continuations_of,
)

MicroBatchLoss = Callable[[MicroBatch, TokenLogprobs], Tensor]


class _ObjectiveAsLoss(Loss):
    """Hands an Objective the caller's own examples. `ref_totals` carries their places."""

    def __init__(self, objective: Objective, examples: Sequence[Example]) -> None:
        self.distribution, self.splits_examples = objective.distribution, objective.splits_examples
        self._objective, self._examples = objective, examples
        self._continuations = continuations_of(examples)
        self.batch = replace(Batch.of(examples), ref_totals=np.arange(len(self._continuations)))

    @property
    def weights(self) -> Mapping[str, float]:
        return self._objective.weights

    def count(self, batch: Batch) -> Mapping[str, int]:
        return self._objective.denominators(self._examples)

    def needs_backward(self, batch: Batch) -> np.ndarray:
        return np.array([self._objective.has_gradient(each) for each in self._examples], bool)

    def compute(self, scored: ScoredBatch) -> dict[str, Tensor]:
        examples = []
        for group in scored.batch.groups:
            places = np.asarray(scored.batch.ref_totals)[group.start : group.stop]
            own = tuple(self._continuations[place] for place in places)
            examples.append(Example(self._examples[self.batch.example_of[places[0]]].prompt, own))
        return self._objective.sums(examples, scored.logprobs)


def whole_batch(
    model: LanguageModel,
    budget: int,
    examples: Sequence[Example],
    objective: Objective,
    *,
    backward: bool,
    work: Callable[[Share, Loss], ShareResult] | None = None,
) -> Outcome:
    """Does on every rank what the driver does now: splits the batch, and merges the results."""
    loss, mesh = _ObjectiveAsLoss(objective, examples), model.mesh
    split = BatchSplit(loss.batch, loss, model.batching(budget), backward=backward)
    share = list(split.shares())[mesh.dp_rank]
    own = work(share, loss) if work else forward_backward(model, share, loss)
    results = merge(mesh, {mesh.dp_rank: own})
    merged = split.merge([results[replica] for replica in range(mesh.dp_size)])
    return Outcome(merged.metrics, tuples(loss.batch, merged.logprobs))


def merge(mesh: Mesh, found: dict[Any, Any]) -> dict[Any, Any]:
    parts = mesh.world.all_gather_object(found if mesh.is_last_stage and not mesh.tp.rank else {})
    return {key: value for part in parts for key, value in part.items()}


def score(
    model: LanguageModel, examples: Sequence[Example], distribution: Distribution, budget: int
) -> list[Logprobs]:
    objective: Any = Likelihood(distribution.untruncated)
    return whole_batch(model, budget, examples, objective, backward=False).logprobs


class MergingMesh:
    def merge(self: Any, found: dict[Any, Any]) -> dict[Any, Any]:
        return merge(self, found)


class WholeBatchTrainer:
    def step(self: Any, examples: Sequence[Example], objective: Objective, lr: float) -> Outcome:
        def work(share: Share, loss: Loss) -> ShareResult:
            return self.train_step(share, loss, lr)

        budget = self._config.most_pass_tokens
        outcome = whole_batch(self.model, budget, examples, objective, backward=True, work=work)
        tokens = {"tokens": sum(map(token_count, examples))}
        return replace(outcome, metrics=outcome.metrics | tokens)

    def gradients(
        self: Any, examples: Sequence[Example], objective: Objective
    ) -> tuple[Outcome, dict[str, Tensor]]:
        budget = self._config.most_pass_tokens
        outcome = whole_batch(self.model, budget, examples, objective, backward=True)
        return outcome, self.model.take_gradients()

    def measure(self: Any, examples: Sequence[Example], objective: Objective) -> Outcome:
        budget = self._config.most_pass_tokens
        return whole_batch(self.model, budget, examples, objective, backward=False)


class WholeBatchModel:
    def run(
        self: Any,
        examples: Sequence[Example],
        distribution: Distribution,
        loss: MicroBatchLoss,
        *,
        budget: int,
        split: bool,
    ) -> None:
        own = micro_batches_by_rank(examples, self.batching(budget), split=split)[self.mesh.dp_rank]
        batches = [Batch.of(each.examples) for each in own]

        def forward(index: int, received: Tensor | None) -> Tensor:
            output = self.forward(batches[index], distribution, received)
            if self.mesh.is_last_stage and own[index].places:
                return loss(own[index], TokenLogprobs(*output))
            return 0 * output.sum() if self.mesh.is_last_stage else output

        with self.scoring():
            run_1f1b(self.mesh.pp, len(own), forward, lambda i: self.blank_input(batches[i]))


class ForwardingModel:
    def run(self: Any, *args: Any, **options: Any) -> None:
        WholeBatchModel.run(self, *args, **options)


class WholeBatchEngine:
    def generate(
        self: Any, requests: Sequence[Request], sampling: Sampling, version: int
    ) -> Groups:
        mesh = self.model.mesh
        own = assign_requests(requests, sampling, mesh.data_size)[mesh.data_rank]
        groups = self.complete([requests[index] for index in own], sampling, version)
        done = merge(mesh, dict(zip(own, groups, strict=True)))
        return [done[index] for index in range(len(requests))]


@dataclass(frozen=True)
class Portion:
    ids: list[int]
    positions: list[int]
    attend: Attend
    scored: list[int]
    predicting_rows: list[int]


def portion_of(tokens: Pack, group: Group, device: torch.device) -> Portion:
    ids, positions, rows = map(np.array, (tokens.ids, tokens.positions, tokens.predicting_rows))
    own = zigzag_shard(PackedBatch(ids, positions, tokens.segments, [], rows), group, device)
    lists = own.scored.tolist(), own.predicting_rows.tolist()
    return Portion(own.ids.tolist(), own.positions.tolist(), own.attend, *lists)


def portion_rows(count: int, rank: int, ranks: int) -> list[int]:
    return zigzag_rows(count, rank, ranks).tolist()
