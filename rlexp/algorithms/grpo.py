"""GRPO: sample a group for each prompt, and push toward the completions that beat their group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from rlexp import console
from rlexp.algorithms.advantages import group_advantages, overlong_penalty
from rlexp.algorithms.grpo_loss import GrpoLoss
from rlexp.algorithms.loop import Policy, StepLog
from rlexp.algorithms.mismatch import mismatch_metrics
from rlexp.algorithms.rollouts import Group, Rollout, Sampler
from rlexp.algorithms.scores import score_metrics
from rlexp.config.schema import Config, GrpoConfig
from rlexp.data.dataset import Dataset
from rlexp.data.encoding import Problem
from rlexp.types import Continuation, Distribution, Example, Outcome, annotate

_TRAINING, _EVALUATION = 0, 1  # random streams


@dataclass
class Grpo:
    config: Config
    settings: GrpoConfig
    dataset: Dataset[Problem]
    policy: Policy
    sampler: Sampler

    def step(self, step: int, lr: float, log: StepLog) -> None:
        with log.timed("refit"):
            self.policy.refit()
        rollout, groups = self._roll_out(step, log)
        examples, distribution = list(map(self._example, groups)), rollout.sampling.distribution
        if self.settings.kl_coef:
            with log.timed("reference"):
                reference = self.policy.score_reference(examples, distribution)
            examples = annotate(examples, ref_logprobs=reference)
        with log.timed("train"):
            outcome = self._update(examples, distribution, lr)

        generated = [c.logprobs for group in groups for c in group.completions]
        log.add("train", outcome.metrics | rollout.metrics)
        log.add("train", mismatch_metrics(generated, outcome.logprobs))
        log.add("train", {"flat_groups": fmean(group.is_flat for group in rollout.groups)})
        for index, group in enumerate(groups):
            log.samples.extend(group.samples(outcome.logprobs[index * rollout.size :]))

    def evaluate(self, step: int, log: StepLog) -> None:
        settings, problems = self.config.eval, self.dataset.held_out
        rollout = self.sampler.begin((_EVALUATION, 0), settings.samples, settings.temperature)
        size = max(1, self.config.backend.max_sequences // settings.samples)
        if self.config.numerics == "exact":  # a mean of batches' means rounds by their size
            size = max(1, len(problems))
        self.policy.refit()
        with console.progress("evaluating", "prompt", total=len(problems)) as bar:
            for start in range(0, len(problems), size):
                self.sampler.extend(rollout, problems[start : start + size], step, StepLog())
                bar.update(len(rollout.groups) - start)
        rewards = [group.rewards for group in rollout.groups]
        log.add("validation", rollout.metrics | score_metrics(rewards, settings.pass_reward))
        if not self.config.train.steps:  # a training run's samples are those that it trained on
            log.samples.extend(sample for group in rollout.groups for sample in group.samples())

    def _roll_out(self, step: int, log: StepLog) -> tuple[Rollout, list[Group]]:
        """With the groups to train on. Dynamic sampling draws more in place of the flat ones."""
        wanted, tries = self.config.train.batch_size, self.settings.max_rollouts
        temperature = self.config.sampling.temperature
        rollout = self.sampler.begin((_TRAINING, step), self.settings.group_size, temperature)
        self.sampler.extend(rollout, self.dataset.batch(step), step - 1, log)
        if tries == 1:
            return rollout, rollout.groups
        while sum(not g.is_flat for g in rollout.groups) < wanted and len(rollout.graded) < tries:
            self.sampler.extend(rollout, self.dataset.another_batch(step), step - 1, log)
        log.add("train", {"rollouts": len(rollout.graded)})
        return rollout, ([g for g in rollout.groups if not g.is_flat] or rollout.groups)[:wanted]

    def _example(self, group: Group) -> Example:
        settings, limit = self.settings, self.config.sampling.max_new_tokens
        penalties = (
            settings.overlong_penalty
            * overlong_penalty(len(c.ids), limit, settings.overlong_buffer)
            for c in group.completions
        )
        advantages = group_advantages(
            [None if r is None else r - p for r, p in zip(group.rewards, penalties, strict=True)],
            scale=settings.scale_advantages,
            leave_one_out=settings.baseline == "leave_one_out",
        )
        continuations = (
            Continuation(
                c.ids,
                loss_mask=(False,) * len(c.ids)
                if settings.mask_truncated and c.truncated
                else None,
                kept=c.kept,
                advantage=advantage,
                generator_logprobs=c.logprobs,
            )
            for c, advantage in zip(group.completions, advantages, strict=True)
        )
        return Example(group.problem.ids, tuple(continuations))

    def _update(self, groups: Sequence[Example], distribution: Distribution, lr: float) -> Outcome:
        """The updates' mean figures, with the log-probabilities from before the first."""
        distribution = replace(distribution, with_entropy=self.settings.entropy_coef > 0)
        loss = GrpoLoss(self.settings, distribution, self.config.sampling.max_new_tokens)
        first = self.policy.train(groups, loss, lr)
        groups = annotate(groups, old_logprobs=first.logprobs)
        later = range(1, self.settings.updates_per_rollout)
        updates = [first, *(self.policy.train(groups, loss, lr) for _ in later)]
        means = {name: fmean(update.metrics[name] for update in updates) for name in first.metrics}
        means["skipped_updates"] = updates[-1].metrics["skipped_updates"]  # a running count
        return Outcome(means, first.logprobs)
