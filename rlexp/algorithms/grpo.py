"""GRPO: sample a group for each prompt, and push toward the completions that beat their group.

From DeepSeekMath (Shao et al., 2024). DAPO, GSPO and the rest of the family are presets of these
settings in conf/algorithm/. The loss is in policy_loss.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from rlexp import console
from rlexp.algorithms.advantages import custom_advantages, group_advantages, overlong_penalty
from rlexp.algorithms.base import Algorithm
from rlexp.algorithms.policy_loss import PolicyLoss
from rlexp.batching.batch import Batch
from rlexp.chat.encoding import Problem, Reader, encode_problem
from rlexp.config.schema import (
    AlgorithmConfig,
    Config,
    Count,
    HashedAs,
    Name,
    Needs,
    NonNegative,
    Proportion,
    Reference,
    Trait,
)
from rlexp.datasets.items import Item
from rlexp.datasets.rows import Row
from rlexp.errors import UsageError, WorkerLostError
from rlexp.rollouts.records import Draw, Rollouts, Samples, problem_reader
from rlexp.rollouts.scores import prompt_scores, score_metrics
from rlexp.tracking.step_log import StepLog
from rlexp.training.shares import BatchResult
from rlexp.types import Distribution, Metrics, Sample


@dataclass(frozen=True)
class GrpoConfig(AlgorithmConfig):
    """docs/configuration.md explains each of these settings."""

    name: Literal["grpo", "dr_grpo", "dapo", "gspo", "rloo", "cispo"]
    group_size: Annotated[int, Field(ge=2)]
    max_rollouts: Count
    overlong_buffer: Proportion
    overlong_penalty: NonNegative
    mask_truncated: bool
    baseline: Literal["mean", "leave_one_out"]
    scale_advantages: bool
    updates_per_rollout: Count
    surrogate: Literal["clip", "cispo"]
    ratio: Literal["token", "sequence_mean", "sequence_product"]
    clip_low: Proportion
    clip_high: NonNegative
    dual_clip: Annotated[float, Field(gt=1)] | None
    average: Literal["token", "sequence", "max_tokens"]
    entropy_coef: NonNegative
    kl_coef: NonNegative
    correction: Literal["auto", "none", "truncate", "mask"]
    correction_level: Literal["token", "sequence"]
    correction_min: Proportion
    correction_max: Annotated[float, Field(ge=1)]
    reference: Annotated[Name | None, Trait.PATH | Trait.VERIFIED]
    custom_advantages: Annotated[Name | None, Trait.CODE, HashedAs("custom_code")] = None
    custom_loss: Annotated[Name | None, Trait.CODE, HashedAs("custom_code")] = None

    @property
    def needs(self) -> Needs:
        return Needs(
            group_size=self.group_size,
            reference=Reference(self.reference, per_token=True) if self.kl_coef else None,
            batches_per_step=self.max_rollouts,
            minibatches=True,
            staleness=True,
        )

    @property
    def usual_updates(self) -> int:
        """A clip acts from a rollout's second update on, and these three are defined by theirs."""
        needs_several = self.name in ("dapo", "gspo", "cispo") and self.updates_per_rollout == 1
        return 4 if needs_several else 1

    def check(self) -> None:
        if self.dual_clip and self.surrogate != "clip":
            raise UsageError("algorithm.dual_clip applies only to algorithm.surrogate=clip.")
        if self.reference and not self.kl_coef:
            raise UsageError(
                "algorithm.reference has no effect until algorithm.kl_coef is above 0."
            )


class GRPO(Algorithm[GrpoConfig, Problem]):
    settings_type: ClassVar[type[GrpoConfig]] = GrpoConfig
    charts = ("reward", "token_mult_prob_error")
    loss_type: ClassVar[type[PolicyLoss]] = PolicyLoss

    @staticmethod
    def row_reader(config: Config) -> Callable[[Row], Item]:
        return problem_reader(config)

    @staticmethod
    def encode(item: Item, config: Config, policy: Reader, reference: Reader | None) -> Problem:
        return encode_problem(item, policy, config.sampling.max_new_tokens)

    def start(self) -> None:
        if self.config.train.staleness and self.settings.correction == "none":
            console.warn(
                "With algorithm.correction=none, the loss does not correct for train.staleness. "
                "algorithm.correction=truncate does."
            )

    def step(self, step: int, lr: float, log: StepLog) -> None:
        with self.supply.step(step, log) as sampled:
            rollouts = self._select(sampled, log)
            batch = replace(rollouts.batch, advantages=self._advantages(rollouts))
            if self.settings.kl_coef:
                with log.timed("reference"):
                    whole = rollouts.distribution.untruncated
                    scores = self.clients.reference.logprobs(batch, whole)
                batch = replace(batch, ref_logprobs=scores)
            self._train(rollouts, batch, lr, log)

    def evaluate(self, step: int, log: StepLog) -> Sequence[Sample]:
        return Samples(self._score_held_out(step, log))

    def _score_held_out(self, step: int, log: StepLog) -> Rollouts:
        settings, draw = self.config.eval, Draw.for_evaluation(self.config)
        self.supply.catch_up()
        rollouts = self.collector.collect_held_out(self.dataset.held_out, draw, step)
        log.add("validation", rollouts.metrics)
        for section, groups, items in self.held_out_sets():
            own = rollouts.select(groups)
            log.add(section, score_metrics(own, settings))
            log.add_row_scores(section, items, prompt_scores(own, settings))
        return rollouts

    def _select(self, rollouts: Rollouts, log: StepLog) -> Rollouts:
        """Returns the groups to train on. Dynamic sampling leaves out those of equal rewards."""
        wanted, tries = self.config.train.batch_size, self.settings.max_rollouts
        flat = len(rollouts) - len(rollouts.varied)
        log.add("train", rollouts.metrics | {"flat_groups": flat / len(rollouts)})
        if tries == 1:
            return rollouts
        log.add("train", {"rollouts": len(rollouts.gradings)})
        return rollouts.select((rollouts.varied or range(len(rollouts)))[:wanted])

    def _advantages(self, rollouts: Rollouts) -> np.ndarray:
        """Returns each token's advantage, from the rewards less DAPO's penalty on length."""
        settings, limit = self.settings, self.config.sampling.max_new_tokens
        shaped = list(rollouts.rewards)
        for index, length in enumerate(rollouts.lengths):
            if (reward := shaped[index]) is not None:
                excess = overlong_penalty(length, limit, settings.overlong_buffer)
                shaped[index] = reward - settings.overlong_penalty * excess
        if function := self.context.functions.get("custom_advantages"):
            return custom_advantages(function, rollouts, shaped)
        advantages = np.zeros(len(shaped), np.float32)
        for peers in self._peers(rollouts):
            advantages[peers] = group_advantages(
                [shaped[index] for index in peers],
                scale=settings.scale_advantages,
                leave_one_out=settings.baseline == "leave_one_out",
            )
        return rollouts.by_token(advantages)

    def _peers(self, rollouts: Rollouts) -> Sequence[Sequence[int]]:
        """Returns the sets of completions whose rewards are compared with each other."""
        return rollouts.groups

    def _train(self, rollouts: Rollouts, batch: Batch, lr: float, log: StepLog) -> np.ndarray:
        """Makes and logs the step's updates. Returns the log-probabilities from before them."""
        if self.settings.mask_truncated and batch.truncated is not None:
            finished = ~batch.truncated.repeat(batch.lengths)
            batch = replace(batch, loss_mask=batch.loss_mask & finished)
        with log.timed("train"):
            result = self._update(batch, rollouts.distribution, lr, log)
        log.add("train", result.metrics)
        self.supply.compare(rollouts, batch, result.logprobs, log)
        return result.logprobs

    def _loss(self, distribution: Distribution) -> PolicyLoss:
        settings = self.settings
        if settings.correction == "auto":
            is_off_policy = self.config.train.staleness or self.context.in_16_bits
            settings = replace(settings, correction="truncate" if is_off_policy else "none")
        return self.loss_type(
            settings,
            replace(distribution, with_entropy=settings.entropy_coef > 0),
            self.config.sampling.max_new_tokens,
            self.context.functions.get("custom_loss"),
        )

    def _update(
        self, batch: Batch, distribution: Distribution, lr: float, log: StepLog
    ) -> BatchResult:
        """Goes over the mini-batches `updates_per_rollout` times, with an optimizer step on each.

        Returns the updates' mean metrics, and the log-probabilities from before the first. If a
        later update fails, the step ends with those before it, so that the run can be saved.
        """
        trainer, loss = self.clients.trainer, self._loss(distribution)
        minibatches = batch.split(self.config.train.minibatches)
        # The first update finds its own old log-probabilities. The others need a pass before it.
        old = [trainer.logprobs(each, distribution) for each in minibatches[1:]]
        first = trainer.train(minibatches[0], loss, lr)
        old, metrics = [first.logprobs, *old], [first.metrics]

        scored = [replace(b, old_logprobs=o) for b, o in zip(minibatches, old, strict=True)]
        updates = scored * self.settings.updates_per_rollout
        try:
            for minibatch in updates[1:]:
                metrics.append(trainer.train(minibatch, loss, lr).metrics)
        except Exception as fault:
            if isinstance(fault, WorkerLostError) or trainer.updates_at_rest() is None:
                raise
            console.warn(f"The step ends after {len(metrics)} of its {len(updates)} updates.")
            log.fault = fault
        return BatchResult(np.concatenate(old), _mean(metrics) | {"tokens": batch.token_count})


def _mean(updates: Sequence[Metrics]) -> Metrics:
    means = {name: fmean(update[name] for update in updates) for name in updates[0]}
    return means | {"skipped_updates": updates[-1]["skipped_updates"]}  # That is a running count.
