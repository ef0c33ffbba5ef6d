"""Rollouts: completions that are sampled for prompts, and then graded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from rlexp import console
from rlexp.algorithms.loop import StepLog
from rlexp.config.schema import Config
from rlexp.data.batch import Batch
from rlexp.data.chat import ChatFormat
from rlexp.data.encoding import Problem
from rlexp.data.forms import Forms, Item
from rlexp.data.rows import Row
from rlexp.rewards.calling import Submission
from rlexp.rewards.grader import Grader, Grades, merged_metrics
from rlexp.rewards.mixed import MixedGrader
from rlexp.rewards.recipe import read_recipe
from rlexp.types import Distribution, Metrics, Request, Sample, Sampling

if TYPE_CHECKING:
    from rlexp.runtime.generator_client import GeneratorClient


def problem_reader(config: Config) -> Callable[[Row], Item]:
    """Returns a function that reads a row as a prompt, with the answer if the reward needs one."""
    forms = Forms(config.dataset)
    recipe = read_recipe(config.dataset, config.sampling.max_new_tokens)
    needs_answer = recipe.needs_answer

    def read(row: Row) -> Item:
        item = forms.problem(row, needs_answer=needs_answer)
        recipe.check_answer(item)
        return item

    return read


@dataclass(frozen=True)
class Draw:
    """Says how to sample for some prompts. Prompt i is seeded by (seed, *seed_key, first + i)."""

    seed_key: tuple[int, int]  # (stream, step), where training and evaluation are two streams
    group_size: int
    temperature: float
    first: int = 0


@dataclass(frozen=True)
class Rollouts:
    """Graded groups of completions. Each group is one example of the batch."""

    problems: list[Problem]  # one for each group
    batch: Batch
    distribution: Distribution  # that they were sampled from
    texts: list[str]  # one for each completion, as are the next two
    rewards: list[float | None]  # None where no reward applies
    extras: list[dict[str, str]]  # what reward functions logged
    gradings: list[tuple[int, Metrics]]  # for each round, its count of groups and its metrics

    def __len__(self) -> int:
        return len(self.problems)

    def __add__(self, later: Rollouts) -> Rollouts:
        return Rollouts(
            self.problems + later.problems,
            Batch.concatenate([self.batch, later.batch]),
            self.distribution,
            self.texts + later.texts,
            self.rewards + later.rewards,
            self.extras + later.extras,
            self.gradings + later.gradings,
        )

    def select(self, groups: Sequence[int]) -> Rollouts:
        kept = [index for group in groups for index in self.batch.groups[group]]
        return replace(
            self,
            problems=[self.problems[group] for group in groups],
            batch=self.batch.select(groups),
            texts=[self.texts[index] for index in kept],
            rewards=[self.rewards[index] for index in kept],
            extras=[self.extras[index] for index in kept],
        )

    @property
    def group_rewards(self) -> list[list[float | None]]:
        return [self.rewards[group.start : group.stop] for group in self.batch.groups]

    @cached_property
    def varied(self) -> list[int]:
        """The groups whose rewards are not all equal. The others are flat, and teach nothing."""
        return [i for i, rewards in enumerate(self.group_rewards) if len({*rewards} - {None}) > 1]

    @property
    def metrics(self) -> Metrics:
        assert self.batch.truncated is not None
        metrics = {
            "truncation_rate": float(self.batch.truncated.mean()),
            "mean_gen_tokens_per_sample": int(self.batch.loss_mask.sum()) / len(self.texts),
        }
        metrics |= merged_metrics(self.gradings)
        if rewards := [reward for reward in self.rewards if reward is not None]:
            metrics["reward"] = fmean(rewards)
        return metrics


@dataclass(frozen=True, eq=False)
class Samples(Sequence[Sample]):
    """Completions as they are logged. Most never are, so each is made only when it is read."""

    rollouts: Rollouts
    trainer_logprobs: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rollouts.texts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        rollouts, batch = self.rollouts, self.rollouts.batch
        tokens, problem = batch.token_slices[index], rollouts.problems[batch.example_of[index]]

        def of_tokens(column: np.ndarray | None) -> tuple[Any, ...]:
            return () if column is None else tuple(column[tokens].tolist())

        logprobs = of_tokens(batch.generator_logprobs)
        if rollouts.distribution.temperature == 0 and np.isnan(logprobs).all():
            logprobs = ()  # With its sampling mask on, vLLM gives none for greedy tokens.
        return Sample(
            prompt=problem.item.prompt.question,
            completion=rollouts.texts[index],
            reward=rollouts.rewards[index],
            prompt_ids=problem.ids,
            completion_ids=of_tokens(batch.ids),
            logprobs=logprobs,
            trainer_logprobs=of_tokens(self.trainer_logprobs),
            weight_version=min(of_tokens(batch.weight_versions)),
            extras=rollouts.extras[index],
        )


@dataclass(frozen=True)
class RolloutCollector:
    """Samples completions and has them graded. `done` counts the steps finished so far."""

    config: Config
    chat: ChatFormat
    generator: GeneratorClient
    grader: Grader | MixedGrader | None  # None if the run has no reward

    def collect(self, problems: Sequence[Problem], draw: Draw, done: int, log: StepLog) -> Rollouts:
        with log.timed("generate"):
            batch = self._generate(problems, draw)
        with log.timed("reward"):
            return self._grade(problems, batch, draw, done)

    def collect_held_out(self, problems: Sequence[Problem], draw: Draw, done: int) -> Rollouts:
        return self._grade(problems, self.sample_held_out(problems, draw), draw, done)

    def sample_held_out(self, problems: Sequence[Problem], draw: Draw) -> Batch:
        """Generates in pieces, so that a progress bar can follow."""
        size, batches = max(1, self.config.backend.max_sequences // draw.group_size), []
        with console.progress("evaluating", "prompt", total=len(problems)) as bar:
            for first in range(0, len(problems), size):
                piece = problems[first : first + size]
                batches.append(self._generate(piece, replace(draw, first=first)))
                bar.update(len(piece))
        return Batch.concatenate(batches)

    def sampling(self, temperature: float) -> Sampling:
        settings = self.config.sampling
        distribution = Distribution(temperature, vocab_size=self.chat.vocab_size)
        if temperature:
            distribution = replace(distribution, top_p=settings.top_p, top_k=settings.top_k)
        return Sampling(
            distribution, settings.max_new_tokens, self.chat.stop_ids, settings.stop_strings
        )

    def _generate(self, problems: Sequence[Problem], draw: Draw) -> Batch:
        requests = [
            Request(problem.ids, (self.config.seed, *draw.seed_key, index), draw.group_size)
            for index, problem in enumerate(problems, start=draw.first)
        ]
        return self.generator.generate(requests, self.sampling(draw.temperature)).result()

    def _submission(self, problem: Problem, ids: np.ndarray) -> Submission:
        tokens = tuple(ids.tolist())
        message = self.chat.parse(problem.item.prompt, problem.ids, tokens)
        return Submission(problem.item, self.chat.decode(tokens), ids, message)

    def _grade(self, problems: Sequence[Problem], batch: Batch, draw: Draw, done: int) -> Rollouts:
        submissions = [
            self._submission(problems[example], ids)
            for example, ids in zip(batch.example_of, batch.by_sequence(batch.ids), strict=True)
        ]
        # An evaluation's calls are about as large as those in training, and keep groups whole.
        usual, size = self.config.algorithm.needs.group_size, draw.group_size
        group = max(usual // size, 1) * size
        step = max(self.config.train.batch_size * usual // size, 1) * size
        grades = Grades.blank(len(submissions))
        if self.grader:
            grades = self.grader.grade(submissions, done, step, group)
        return Rollouts(
            list(problems),
            batch,
            self.sampling(draw.temperature).distribution,
            [submission.text for submission in submissions],
            grades.rewards,
            grades.extras,
            [(len(problems), grades.metrics)],
        )
