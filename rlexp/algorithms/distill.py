"""On-policy distillation: the student samples, and a teacher scores each token.

From GKD (Agarwal et al., 2023), as a policy gradient. With q the student and p the teacher, a
token's advantage is log p - log q. Since E_q[grad log q] = 0,

    E_q[-(log p - log q) grad log q] = grad KL(q || p)

at each position, with the tokens before it held fixed. That is the reverse KL. A k3 penalty toward
the teacher estimates the same number, but its gradient is the forward KL's.

The tokens that end a reply count as one. A student that ends with another than its teacher would
otherwise learn not to end at all.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np

from rlexp.algorithms.grpo import GRPO, GrpoConfig
from rlexp.algorithms.policy_loss import PolicyLoss
from rlexp.batching.batch import Batch
from rlexp.config.schema import Count, Name, Needs, NonNegative, Reference, Trait
from rlexp.errors import UsageError
from rlexp.rollouts.records import Draw, Rollouts, Samples
from rlexp.tracking.step_log import StepLog, mean_with_error, ratio_terms
from rlexp.types import Distribution, Sample

if TYPE_CHECKING:
    from torch import Tensor

    from rlexp.training.scored import ScoredBatch

_GAIN = "pooling_gain"  # It reaches the driver as a mean, to complete teacher_kl.


@dataclass(frozen=True)
class DistillConfig(GrpoConfig):
    name: Literal["distill"]  # type: ignore[assignment]
    group_size: Count
    teacher: Annotated[Name, Trait.PATH | Trait.VERIFIED] = field(kw_only=True)
    reward_coef: NonNegative = field(kw_only=True)

    @property
    def needs(self) -> Needs:
        teacher = Reference(self.teacher, per_token=True, role="teacher", in_evaluation=True)
        return replace(super().needs, reference=teacher, reward=False)

    def check(self) -> None:
        if self.kl_coef or self.reference:
            raise UsageError(
                "algorithm=distill holds the student to algorithm.teacher, and loads no second "
                "frozen model. Leave algorithm.kl_coef and algorithm.reference out."
            )
        if self.max_rollouts > 1:
            raise UsageError(
                "algorithm.max_rollouts replaces groups that teach nothing, and under a teacher "
                "there are none. Leave it at 1."
            )
        super().check()


@dataclass(frozen=True)
class DistillLoss(PolicyLoss):
    """Adds the teacher's term here, where the student's log-probabilities cost no further pass."""

    def needs_backward(self, batch: Batch) -> np.ndarray:
        return np.array([batch.loss_mask[batch.tokens_of(each)].any() for each in batch.groups])

    def advantages(self, scored: ScoredBatch, old: Tensor) -> Tensor:
        student = old + self._pooling_gain(scored, old)
        return super().advantages(scored, old) + (
            scored.tensor(scored.batch.ref_logprobs) - student
        )

    def count(self, batch: Batch) -> Mapping[str, int]:
        return {**super().count(batch), _GAIN: int(batch.sampled.sum())}

    def compute(self, scored: ScoredBatch) -> dict[str, Tensor]:
        gain = self._pooling_gain(scored, scored.logprobs.sampled.detach())
        return super().compute(scored) | {_GAIN: gain.sum()}

    def _pooling_gain(self, scored: ScoredBatch, own: Tensor) -> Tensor:
        """Returns how much likelier ending is than the one token that ended, and 0 elsewhere."""
        ends = np.isin(scored.batch.ids, self.distribution.pooled or ()) & scored.batch.sampled
        return (scored.logprobs.untruncated.detach() - own).where(scored.tensor(ends).bool(), 0)


class Distill(GRPO):
    settings_type = DistillConfig
    settings: DistillConfig
    charts = ("teacher_kl", "token_mult_prob_error")
    loss_type = DistillLoss

    def step(self, step: int, lr: float, log: StepLog) -> None:
        with self.supply.step(step, log) as rollouts:
            with log.timed("teacher"):
                teacher = self._teacher_logprobs(rollouts.batch, rollouts.distribution)
            advantages = self._advantages(rollouts)
            batch = replace(rollouts.batch, advantages=advantages, ref_logprobs=teacher)
            student = self._train(rollouts, batch, lr, log)
        gaps = student - teacher
        if self.config.train.staleness:  # An older student drew the tokens.
            gaps *= np.exp(student - batch.generator_logprobs)
        kl = fmean(kl_terms(batch, gaps, range(len(batch)))) + log.metrics.pop(f"train/{_GAIN}", 0)
        log.add("train", rollouts.metrics | {"teacher_kl": kl})

    def evaluate(self, step: int, log: StepLog) -> Sequence[Sample]:
        rollouts = self._score_held_out(step, log)
        batch, distribution = rollouts.batch, rollouts.distribution
        if not distribution.temperature:  # Greedy tokens are no sample of the student.
            temperature = self.config.sampling.temperature
            draw = replace(Draw.for_evaluation(self.config), temperature=temperature)
            batch = self.collector.sample_held_out(self.dataset.held_out, draw, step)
            distribution = self.collector.sampling(draw.temperature).distribution
        student = self.clients.trainer.logprobs(batch, self._pooled(distribution))
        gaps = student - self._teacher_logprobs(batch, distribution)
        for section, groups, items in self.held_out_sets():
            terms = kl_terms(batch, gaps, groups)
            log.add(section, mean_with_error("teacher_kl", terms))
            log.add_row_scores(section, items, {"teacher_kl": terms})
        return Samples(rollouts)

    def _teacher_logprobs(self, batch: Batch, distribution: Distribution) -> np.ndarray:
        """Scores by the teacher with no top-p or top-k, which could cut a sampled token."""
        pooled = self._pooled(distribution.untruncated, of_teacher=True)
        return self.clients.reference.logprobs(batch, pooled)

    def _pooled(self, distribution: Distribution, *, of_teacher: bool = False) -> Distribution:
        """Counts the tokens that end a reply as one. The student may lack some of the teacher's."""
        chats = filter(None, (self.collector.chat, self.context.reference_chat))
        ends = sorted({token for chat in chats for token in chat.reply_end_ids})
        own = [token for token in ends if of_teacher or token < self.collector.chat.vocab_size]
        return replace(distribution, pooled=tuple(own)) if len(ends) > 1 else distribution

    def _loss(self, distribution: Distribution) -> PolicyLoss:
        return super()._loss(self._pooled(distribution))

    def _advantages(self, rollouts: Rollouts) -> np.ndarray:
        return self.settings.reward_coef * super()._advantages(rollouts)

    def _peers(self, rollouts: Rollouts) -> Sequence[Sequence[int]]:
        """Returns the groups to compare within. With no groups, those are the sources of a mix."""
        if self.settings.group_size > 1:
            return super()._peers(rollouts)
        by_source: dict[str, list[int]] = {}
        for index, problem in enumerate(rollouts.problems):
            by_source.setdefault(problem.item.source, []).append(index)
        return list(by_source.values())


def kl_terms(batch: Batch, gaps: np.ndarray, groups: Sequence[int]) -> list[float]:
    """Returns each prompt's term of the mean over tokens of `gaps`, log q - log p."""
    spans = (batch.tokens_of(batch.groups[index]) for index in groups)
    parts = [gaps[span][batch.sampled[span]].astype(np.float64) for span in spans]
    return ratio_terms([float(part.sum()) for part in parts], list(map(len, parts)))
