"""Rollouts: episodes that are played from prompts, and then graded.

A completion is all of an episode after its prompt. Without an environment, that is one turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from rlexp.batching.batch import Batch
from rlexp.chat.encoding import Problem
from rlexp.config.schema import Config
from rlexp.datasets.forms import Forms, Item
from rlexp.datasets.rows import Row
from rlexp.episodes.player import Episode
from rlexp.rewards.grader import Parts, merged_metrics
from rlexp.rewards.recipe import read_recipe
from rlexp.types import Distribution, Metrics, Sample, Tokens

TRAINING, EVALUATION, PROBING = range(3)  # random streams


def problem_reader(config: Config) -> Callable[[Row], Item]:
    """Returns a function that reads a row as a prompt, with the answer if the reward needs one."""
    forms = Forms(config.dataset, prompt_is_optional=config.environment.has_class)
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

    seed_key: tuple[int, int]  # (stream, step)
    group_size: int
    temperature: float
    first: int = 0

    @classmethod
    def for_training(cls, config: Config, step: int) -> Draw:
        return cls((TRAINING, step), config.algorithm.needs.group_size, config.sampling.temperature)

    @classmethod
    def for_evaluation(cls, config: Config) -> Draw:
        return cls((EVALUATION, 0), config.eval.samples, config.eval.temperature)


@dataclass(frozen=True)
class EpisodeSummary:
    """What is logged of an episode in an environment, beyond what its batch has."""

    question: str  # with the text that the environment's reset added, as is the next
    prompt_ids: Tokens
    length: int
    turns: int
    tool_calls: int
    tool_errors: int

    @classmethod
    def of(cls, each: Episode) -> EpisodeSummary:
        tokens = each.trajectory
        counts = len(tokens), len(tokens.calls), each.tool_calls, each.tool_errors
        return cls(each.prompt.question, tokens.prompt_ids, *counts)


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
    episodes: list[EpisodeSummary] = field(default_factory=list)  # if there is an environment
    parts: list[Parts] = field(default_factory=list)  # of each reward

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
            self.episodes + later.episodes,
            self.parts + later.parts,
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
            episodes=[self.episodes[index] for index in kept] if self.episodes else [],
            parts=[self.parts[index] for index in kept] if self.parts else [],
        )

    @property
    def lengths(self) -> list[int]:
        """Each completion's tokens, with its observations and without any of its prompt."""
        return [each.length for each in self.episodes] or self.batch.lengths.tolist()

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
        if episodes := self.episodes:
            metrics |= {
                "turns": fmean(each.turns for each in episodes),
                "tool_calls": fmean(each.tool_calls for each in episodes),
                "tool_errors": fmean(each.tool_errors for each in episodes),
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
    newer_logprobs: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rollouts.texts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        rollouts, batch = self.rollouts, self.rollouts.batch
        tokens, problem = batch.token_slices[index], rollouts.problems[batch.example_of[index]]
        question, prompt_ids = problem.item.prompt.question, problem.ids
        if rollouts.episodes:
            episode = rollouts.episodes[index]
            question, prompt_ids = episode.question, episode.prompt_ids
            tokens = slice(tokens.stop - episode.length, tokens.stop)

        def of_tokens(column: np.ndarray | None) -> tuple[Any, ...]:
            return () if column is None else tuple(column[tokens].tolist())

        logprobs = of_tokens(batch.generator_logprobs)
        if rollouts.distribution.temperature == 0 and np.isnan(logprobs[:1]).all():
            logprobs = ()  # With its sampling mask on, vLLM gives none for greedy tokens.
        return Sample(
            prompt=question,
            completion=rollouts.texts[index],
            reward=rollouts.rewards[index],
            prompt_ids=prompt_ids,
            completion_ids=of_tokens(batch.ids),
            logprobs=logprobs,
            trainer_logprobs=of_tokens(self.trainer_logprobs),
            weight_version=min(of_tokens(batch.weight_versions)),
            extras=rollouts.extras[index],
            loss_mask=tuple(map(int, of_tokens(batch.sampled))),
            newer_logprobs=of_tokens(self.newer_logprobs),
            row=problem.item.row.place,
            source=problem.item.source,
            answer=problem.item.answer,
            rewards=rollouts.parts[index] if rollouts.parts else {},
        )
