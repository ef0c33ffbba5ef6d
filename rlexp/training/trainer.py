"""Passes over a batch in micro-batches, and the optimizer step."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from rlexp.config.schema import TrainConfig
from rlexp.data.packing import micro_batches
from rlexp.errors import RunError
from rlexp.modeling.base import LanguageModel
from rlexp.types import Distribution, Example, Logprobs, Objective, Outcome, continuations_of


class Trainer:
    def __init__(self, model: LanguageModel, config: TrainConfig) -> None:
        self.model, self._config = model, config
        self._parameters = list(model.module.parameters())
        self._optimizer = torch.optim.AdamW(
            self._parameters,
            betas=config.betas,
            eps=config.eps,
            weight_decay=config.weight_decay,
            fused=True,
        )

    def step(self, examples: Sequence[Example], objective: Objective, lr: float) -> Outcome:
        outcome = self.gradients(examples, objective)
        norm = self.model.sharding.gradient_norm(self._parameters)
        if not norm.isfinite():
            raise RunError(
                f"The gradient norm is {norm.item()}, so training stopped before this update. "
                "Try a lower train.lr."
            )
        if self._config.max_grad_norm is not None:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, self._config.max_grad_norm, norm)
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        return Outcome(outcome.metrics | {"grad_norm": norm.item(), "lr": lr}, outcome.logprobs)

    def gradients(self, examples: Sequence[Example], objective: Objective) -> Outcome:
        """Leaves the gradient of the step's loss on the parameters."""
        outcome = self._pass(examples, objective, [objective.has_gradient(e) for e in examples])
        for parameter in self._parameters:
            # AdamW would skip it, and so make the update depend on which passes were saved.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self.model.sharding.sum_shared_gradients()
        return outcome

    def measure(self, examples: Sequence[Example], objective: Objective) -> Outcome:
        return self._pass(examples, objective, [False] * len(examples))

    def _pass(
        self, examples: Sequence[Example], objective: Objective, backward: Sequence[bool]
    ) -> Outcome:
        denominators = objective.denominators(examples)
        budget, split = self._config.micro_batch_tokens, objective.splits_examples
        means: dict[str, Tensor | float] = defaultdict(float)
        scored: dict[bool, list[Tensor]] = {True: [], False: []}
        for learn in scored:
            chosen = [e for e, wanted in zip(examples, backward, strict=True) if wanted == learn]
            for batch in micro_batches(chosen, budget, split=split):
                with torch.set_grad_enabled(learn):
                    logprobs = self.model.logprobs(batch, objective.distribution)
                    sums = objective.sums(batch, logprobs)
                    shares = {name: sums[name] / max(denominators[name], 1) for name in sums}
                    terms = [weight * shares[name] for name, weight in objective.weights.items()]
                    shares["loss"] = torch.stack(terms).sum()
                if learn:
                    shares["loss"].backward()
                for name, share in shares.items():
                    means[name] += share.detach().double()
                scored[learn] += _per_continuation(logprobs.sampled.detach(), batch)
        queues = {learn: iter(tensors) for learn, tensors in scored.items()}
        ordered = [
            tuple(next(queues[learn]).tolist())
            for example, learn in zip(examples, backward, strict=True)
            for _ in example.continuations
        ]
        return Outcome({name: float(mean) for name, mean in means.items()}, ordered)


@torch.no_grad()
def score(
    model: LanguageModel, examples: Sequence[Example], distribution: Distribution, budget: int
) -> list[Logprobs]:
    """Each continuation's untruncated log-probabilities under a model that is not being trained."""
    return [
        tuple(logprobs.tolist())
        for batch in micro_batches(examples, budget, split=True)
        for logprobs in _per_continuation(model.logprobs(batch, distribution).untruncated, batch)
    ]


def _per_continuation(flat: Tensor, examples: Sequence[Example]) -> Sequence[Tensor]:
    return flat.split([len(continuation.ids) for continuation in continuations_of(examples)])
