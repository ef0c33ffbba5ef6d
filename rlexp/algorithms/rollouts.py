"""Samples completions for prompts, and has them graded."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from rlexp.algorithms.loop import Policy, StepLog
from rlexp.config.schema import Config
from rlexp.data.chat import ChatFormat
from rlexp.data.encoding import Problem
from rlexp.rewards.calling import Submission
from rlexp.rewards.grader import Grader
from rlexp.types import Completion, Distribution, Logprobs, Metrics, Request, Sample, Sampling

_COUNTS = ("unscored", "reward_fallbacks")


@dataclass(frozen=True)
class Group:
    """One prompt's completions, graded."""

    problem: Problem
    completions: Sequence[Completion]
    texts: Sequence[str]
    rewards: Sequence[float | None]
    extras: Sequence[dict[str, str]]

    @property
    def is_flat(self) -> bool:
        return len(set(self.rewards) - {None}) < 2

    def samples(self, trainer_logprobs: Sequence[Logprobs] = ()) -> list[Sample]:
        return [
            Sample(
                prompt=self.problem.item.prompt.question,
                completion=self.texts[index],
                reward=self.rewards[index],
                prompt_ids=self.problem.ids,
                completion_ids=completion.ids,
                logprobs=completion.logprobs,
                trainer_logprobs=trainer_logprobs[index] if trainer_logprobs else (),
                weight_version=completion.version,
                extras=self.extras[index],
            )
            for index, completion in enumerate(self.completions)
        ]


@dataclass(frozen=True)
class Rollout:
    """All that was sampled on one occasion, in one batch or several."""

    key: tuple[int, ...]  # with a prompt's number, it seeds that prompt's samples
    size: int  # of a group
    sampling: Sampling
    groups: list[Group] = field(default_factory=list)
    graded: list[tuple[int, Metrics]] = field(default_factory=list)  # prompts, and their figures

    @property
    def metrics(self) -> Metrics:
        completions = [c for group in self.groups for c in group.completions]
        metrics = {
            "truncation_rate": fmean(c.truncated for c in completions),
            "mean_gen_tokens_per_sample": fmean(len(c.ids) for c in completions),
        }
        for name in dict.fromkeys(name for _, figures in self.graded for name in figures):
            sizes, values = zip(*((n, f[name]) for n, f in self.graded if name in f), strict=True)
            metrics[name] = sum(values) if name in _COUNTS else fmean(values, sizes)
        if rewards := [r for group in self.groups for r in group.rewards if r is not None]:
            metrics["reward"] = fmean(rewards)
        return metrics


@dataclass(frozen=True)
class Sampler:
    config: Config
    chat: ChatFormat
    policy: Policy
    grader: Grader

    def begin(self, occasion: tuple[int, int], size: int, temperature: float) -> Rollout:
        settings = self.config.sampling
        distribution = Distribution(temperature, vocab_size=self.chat.vocab_size)
        if temperature:
            distribution = replace(distribution, top_p=settings.top_p, top_k=settings.top_k)
        sampling = Sampling(distribution, settings.max_new_tokens, self.chat.stop_ids)
        return Rollout((self.config.seed, *occasion), size, sampling)

    def extend(
        self, rollout: Rollout, problems: Sequence[Problem], done: int, log: StepLog
    ) -> None:
        """`done` counts the steps finished so far."""
        requests = [
            Request(problem.ids, (*rollout.key, index), rollout.size)
            for index, problem in enumerate(problems, start=len(rollout.groups))
        ]
        with log.timed("generate"):
            generated = self.policy.generate(requests, rollout.sampling)
        with log.timed("reward"):
            submissions = [
                Submission(problem.item, self.chat.decode(c.ids), c.ids)
                for problem, completions in zip(problems, generated, strict=True)
                for c in completions
            ]
            grades = self.grader.grade(submissions, done, self._largest_call)
        rollout.graded.append((len(problems), grades.metrics))
        for index, (problem, completions) in enumerate(zip(problems, generated, strict=True)):
            rows = slice(index * rollout.size, (index + 1) * rollout.size)
            texts = [submission.text for submission in submissions[rows]]
            rollout.groups.append(
                Group(problem, completions, texts, grades.rewards[rows], grades.extras[rows])
            )

    @property
    def _largest_call(self) -> int:
        """No call is larger than a training step's, so that one time limit suits all."""
        return self.config.train.batch_size * getattr(self.config.algorithm, "group_size", 1)
