"""Passes over a batch in micro-batches, and the optimizer step."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from rlexp.config.schema import TrainConfig
from rlexp.data.batching import MicroBatch, token_count
from rlexp.errors import RunError
from rlexp.modeling.base import LanguageModel
from rlexp.types import (
    Distribution,
    Example,
    Logprobs,
    Metrics,
    Objective,
    Outcome,
    Progress,
    TokenLogprobs,
    continuations_of,
)


class Trainer:
    """Every rank is given the whole batch, takes its share, and returns the whole result."""

    def __init__(self, model: LanguageModel, config: TrainConfig) -> None:
        self.model, self._config = model, config
        self.progress = Progress()
        # Plain local tensors, so that the optimizer and its state are the same under any layout.
        sharding = model.sharding
        self.weights = {
            name: part
            for name, part in sharding.weights().items()
            if sharding.tensors[name].requires_grad and part.numel()
        }
        self.optimizer = model.optimizer(
            self.weights.values(),
            betas=config.betas,
            eps=config.eps,
            weight_decay=config.weight_decay,
            fused=True,
        )

    def step(self, examples: Sequence[Example], objective: Objective, lr: float) -> Outcome:
        outcome, gradients = self.gradients(examples, objective)
        norm = self.model.norm(gradients)
        # Both figures are the same on all ranks, so all take the same branch.
        if norm.isfinite() and math.isfinite(outcome.metrics["loss"]):
            self._update(gradients, norm, lr)
        else:
            self._skip(outcome.metrics["loss"], norm.item())
        figures = {"grad_norm": norm.item(), "lr": lr, "skipped_updates": self.progress.skipped}
        figures["tokens"] = sum(map(token_count, examples))
        return Outcome(outcome.metrics | figures, outcome.logprobs)

    def gradients(
        self, examples: Sequence[Example], objective: Objective
    ) -> tuple[Outcome, dict[str, Tensor]]:
        """With this rank's part of the gradient of the step's loss."""
        outcome = self._passes(examples, objective, [objective.has_gradient(e) for e in examples])
        return outcome, self.model.take_gradients()

    def measure(self, examples: Sequence[Example], objective: Objective) -> Outcome:
        return self._passes(examples, objective, [False] * len(examples))

    def _update(self, gradients: dict[str, Tensor], norm: Tensor, lr: float) -> None:
        for name, weight in self.weights.items():
            weight.grad = gradients[name]
        if (limit := self._config.max_grad_norm) is not None:
            torch.nn.utils.clip_grads_with_norm_(self.weights.values(), limit, norm)
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.progress = Progress(self.progress.updates + 1, self.progress.skipped, 0)

    def _skip(self, loss: float, norm: float) -> None:
        before = self.progress
        self.progress = Progress(before.updates, before.skipped + 1, before.skipped_in_a_row + 1)
        if self.progress.skipped_in_a_row > self._config.max_skipped_updates:
            raise RunError(
                f"The loss is {loss} and the gradient norm is {norm}. That makes "
                f"{self.progress.skipped_in_a_row} updates in a row that are not finite, more than "
                "train.max_skipped_updates. Try a lower train.lr, or model.dtype=float32."
            )

    def _passes(
        self, examples: Sequence[Example], objective: Objective, backward: Sequence[bool]
    ) -> Outcome:
        denominators = objective.denominators(examples)
        shares: list[dict[str, Tensor]] = []
        scored: dict[bool, dict[int, Tensor]] = {True: {}, False: {}}

        def loss(batch: MicroBatch, logprobs: TokenLogprobs) -> Tensor:
            sums = objective.sums(batch.examples, logprobs)
            share = {name: sums[name] / max(denominators[name], 1) for name in sums}
            terms = [weight * share[name] for name, weight in objective.weights.items()]
            share["loss"] = torch.stack(terms).sum()
            shares.append({name: value.detach() for name, value in share.items()})
            scored[torch.is_grad_enabled()] |= _by_place(batch, logprobs.sampled)
            return share["loss"]

        budget, split = self._config.micro_batch_tokens, objective.splits_examples
        for learn in scored:
            chosen = [e for e, wanted in zip(examples, backward, strict=True) if wanted == learn]
            with torch.set_grad_enabled(learn):
                self.model.run(chosen, objective.distribution, loss, budget=budget, split=split)
        queues = {learn: iter(_in_order(self.model, found)) for learn, found in scored.items()}
        ordered = [
            next(queues[learn])
            for example, learn in zip(examples, backward, strict=True)
            for _ in example.continuations
        ]
        return Outcome(self._totals(shares), ordered)

    def _totals(self, shares: Sequence[dict[str, Tensor]]) -> Metrics:
        """`fsum` makes them independent of how micro-batches were dealt to ranks."""
        mesh, parts = self.model.mesh, defaultdict[str, list[float]](list)
        values = iter(_fetched([value for share in shares for value in share.values()]))
        own = [(name, next(values)) for share in shares for name in share]
        for replica in mesh.merge({mesh.dp_rank: own}).values():
            for name, value in replica:
                parts[name].append(value)
        return {name: _total(values) for name, values in parts.items()}


@torch.no_grad()
def score(
    model: LanguageModel, examples: Sequence[Example], distribution: Distribution, budget: int
) -> list[Logprobs]:
    """Each continuation's untruncated log-probabilities under a model that is not being trained."""
    scored: dict[int, Tensor] = {}

    def note(batch: MicroBatch, logprobs: TokenLogprobs) -> Tensor:
        scored.update(_by_place(batch, logprobs.untruncated))
        return logprobs.untruncated

    whole = Distribution(distribution.temperature, vocab_size=distribution.vocab_size)
    model.run(examples, whole, note, budget=budget, split=True)
    return _in_order(model, scored)


def _by_place(batch: MicroBatch, flat: Tensor) -> dict[int, Tensor]:
    lengths = [len(continuation.ids) for continuation in continuations_of(batch.examples)]
    return dict(zip(batch.places, flat.detach().split(lengths), strict=True))


def _in_order(model: LanguageModel, scored: dict[int, Tensor]) -> list[Logprobs]:
    values = iter(_fetched(list(scored.values())))
    own = {place: tuple(islice(values, len(each))) for place, each in scored.items()}
    merged = model.mesh.merge(own)
    return [merged[place] for place in range(len(merged))]


def _fetched(tensors: Sequence[Tensor]) -> list[float]:
    """All their values, for one wait on the device."""
    return torch.cat([tensor.flatten() for tensor in tensors]).tolist() if tensors else []


def _total(values: Sequence[float]) -> float:
    return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)
