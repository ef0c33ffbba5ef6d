"""GRPO: sample a group for each prompt, and push toward the completions that beat their group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from rlexp import console
from rlexp.algorithms.advantages import group_advantages
from rlexp.algorithms.loop import Policy, StepLog
from rlexp.algorithms.losses import GrpoLoss
from rlexp.algorithms.mismatch import mismatch_metrics
from rlexp.config.schema import Config, GrpoConfig
from rlexp.data.chat import ChatFormat
from rlexp.data.dataset import Dataset
from rlexp.data.encoding import Problem
from rlexp.rewards.calling import Submission
from rlexp.rewards.grader import Grader, Grades
from rlexp.types import (
    Completion,
    Continuation,
    Distribution,
    Example,
    Logprobs,
    Metrics,
    Outcome,
    Request,
    Sample,
    Sampling,
    annotate,
)

_TRAINING, _EVALUATION = 0, 1  # random streams


@dataclass
class Grpo:
    config: Config
    settings: GrpoConfig
    dataset: Dataset[Problem]
    chat: ChatFormat
    policy: Policy
    grader: Grader

    def step(self, step: int, lr: float, log: StepLog) -> None:
        problems, size = self.dataset.batch(step), self.settings.group_size
        sampling = self._sampling(self.config.sampling.temperature)
        with log.timed("refit"):
            self.policy.refit()
        with log.timed("generate"):
            completions = self._generate(problems, (_TRAINING, step), size, sampling)
        with log.timed("reward"):
            submissions = self._submissions(problems, completions)
            grades = self.grader.grade(submissions, step - 1)
        groups = self._groups(problems, completions, grades)
        if self.settings.kl_coef:
            with log.timed("reference"):
                reference = self.policy.score_reference(groups, sampling.distribution)
            groups = annotate(groups, ref_logprobs=reference)
        with log.timed("train"):
            outcome = self._update(groups, GrpoLoss(self.settings, sampling.distribution), lr)

        log.add("train", outcome.metrics | grades.metrics | _length_metrics(completions))
        log.add("train", mismatch_metrics([c.logprobs for c in completions], outcome.logprobs))
        log.add("train", {"flat_groups": fmean(map(_is_flat, groups))})
        log.samples.extend(_samples(groups, submissions, completions, grades, outcome.logprobs))

    def evaluate(self, step: int) -> Metrics:
        problems, size = self.dataset.held_out, self.config.backend.max_sequences
        sampling = self._sampling(self.config.eval.temperature)
        completions: list[Completion] = []
        self.policy.refit()
        with console.progress("evaluating", "prompt", total=len(problems)) as bar:
            for start in range(0, len(problems), size):
                batch = problems[start : start + size]
                completions += self._generate(batch, (_EVALUATION, 0), 1, sampling, first=start)
                bar.update(len(batch))
        # No call is larger than a training step's, so that one time limit suits both.
        per_call = self.config.train.batch_size * self.settings.group_size
        grades = self.grader.grade(self._submissions(problems, completions), step, per_call)
        metrics = grades.metrics | _length_metrics(completions)
        if len(rewards := [reward for reward in grades.rewards if reward is not None]) > 1:
            metrics["reward_stderr"] = stdev(rewards) / math.sqrt(len(rewards))
        return metrics

    def _sampling(self, temperature: float) -> Sampling:
        settings = self.config.sampling
        distribution = Distribution(temperature, vocab_size=self.chat.vocab_size)
        if temperature:
            distribution = replace(distribution, top_p=settings.top_p, top_k=settings.top_k)
        return Sampling(distribution, settings.max_new_tokens, self.chat.stop_ids)

    def _generate(
        self,
        problems: Sequence[Problem],
        occasion: tuple[int, int],
        samples: int,
        sampling: Sampling,
        first: int = 0,
    ) -> list[Completion]:
        requests = [
            Request(problem.ids, (self.config.seed, *occasion, index), samples)
            for index, problem in enumerate(problems, start=first)
        ]
        return [c for group in self.policy.generate(requests, sampling) for c in group]

    def _submissions(
        self, problems: Sequence[Problem], completions: Sequence[Completion]
    ) -> list[Submission]:
        size = len(completions) // len(problems)
        return [
            Submission(problems[index // size].item, self.chat.decode(c.ids), c.ids)
            for index, c in enumerate(completions)
        ]

    def _groups(
        self, problems: Sequence[Problem], completions: Sequence[Completion], grades: Grades
    ) -> list[Example]:
        groups, size = [], self.settings.group_size
        for index, problem in enumerate(problems):
            rows = slice(index * size, (index + 1) * size)
            advantages = group_advantages(
                grades.rewards[rows], scale=self.settings.scale_advantages
            )
            members = zip(completions[rows], advantages, strict=True)
            continuations = (
                Continuation(c.ids, kept=c.kept, advantage=a, generator_logprobs=c.logprobs)
                for c, a in members
            )
            groups.append(Example(problem.ids, tuple(continuations)))
        return groups

    def _update(self, groups: Sequence[Example], loss: GrpoLoss, lr: float) -> Outcome:
        """The updates' mean figures, with the log-probabilities from before the first."""
        first = self.policy.train(groups, loss, lr)
        groups = annotate(groups, old_logprobs=first.logprobs)
        later = range(1, self.settings.updates_per_rollout)
        updates = [first, *(self.policy.train(groups, loss, lr) for _ in later)]
        means = {name: fmean(update.metrics[name] for update in updates) for name in first.metrics}
        means["skipped_updates"] = updates[-1].metrics["skipped_updates"]  # a running count
        return Outcome(means, first.logprobs)


def _is_flat(group: Example) -> bool:
    return not any(continuation.advantage for continuation in group.continuations)


def _length_metrics(completions: Sequence[Completion]) -> Metrics:
    return {
        "truncation_rate": fmean(c.truncated for c in completions),
        "mean_gen_tokens_per_sample": fmean(len(c.ids) for c in completions),
    }


def _samples(
    groups: Sequence[Example],
    submissions: Sequence[Submission],
    completions: Sequence[Completion],
    grades: Grades,
    trainer_logprobs: Sequence[Logprobs],
) -> list[Sample]:
    prompts = [group.prompt for group in groups for _ in group.continuations]
    return [
        Sample(
            prompt=submission.item.prompt.question,
            completion=submission.text,
            reward=grades.rewards[index],
            prompt_ids=prompts[index],
            completion_ids=submission.ids,
            logprobs=completions[index].logprobs,
            trainer_logprobs=trainer_logprobs[index],
            weight_version=completions[index].version,
            extras=grades.extras[index],
        )
        for index, submission in enumerate(submissions)
    ]
