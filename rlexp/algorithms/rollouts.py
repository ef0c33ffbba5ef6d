"""Rollouts: episodes that are played from prompts, and then graded.

A completion is all of an episode after its prompt. Without an environment, that is one turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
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
from rlexp.episodes.episode import Episode, as_batch
from rlexp.episodes.player import Player, Stage
from rlexp.rewards.calling import Submission
from rlexp.rewards.grader import Grader, Grades, merged_metrics
from rlexp.rewards.mixed import MixedGrader
from rlexp.rewards.recipe import read_recipe
from rlexp.types import Distribution, Metrics, Sample, Sampling

if TYPE_CHECKING:
    from rlexp.runtime.generator_client import GeneratorClient

Groups = list[list[Episode]]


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
    episodes: list[Episode] = field(default_factory=list)  # if they were played in an environment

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
        )

    @property
    def lengths(self) -> list[int]:
        """Each completion's tokens, with its observations and without any of its prompt."""
        return list(map(len, self.episodes)) or self.batch.lengths.tolist()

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
                "turns": fmean(len(each.turns) for each in episodes),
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

    def __len__(self) -> int:
        return len(self.rollouts.texts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        rollouts, batch = self.rollouts, self.rollouts.batch
        tokens, problem = batch.token_slices[index], rollouts.problems[batch.example_of[index]]
        prompt, prompt_ids = problem.item.prompt, problem.ids
        if rollouts.episodes:
            episode = rollouts.episodes[index]
            prompt, prompt_ids = episode.prompt, episode.prompt_ids
            tokens = slice(tokens.stop - len(episode), tokens.stop)

        def of_tokens(column: np.ndarray | None) -> tuple[Any, ...]:
            return () if column is None else tuple(column[tokens].tolist())

        logprobs = of_tokens(batch.generator_logprobs)
        if rollouts.distribution.temperature == 0 and np.isnan(logprobs[:1]).all():
            logprobs = ()  # With its sampling mask on, vLLM gives none for greedy tokens.
        return Sample(
            prompt=prompt.question,
            completion=rollouts.texts[index],
            reward=rollouts.rewards[index],
            prompt_ids=prompt_ids,
            completion_ids=of_tokens(batch.ids),
            logprobs=logprobs,
            trainer_logprobs=of_tokens(self.trainer_logprobs),
            weight_version=min(of_tokens(batch.weight_versions)),
            extras=rollouts.extras[index],
            loss_mask=tuple(map(int, of_tokens(batch.sampled))),
        )


@dataclass(frozen=True)
class RolloutCollector:
    """Samples completions and has them graded. `done` counts the steps finished so far."""

    config: Config
    chat: ChatFormat
    generator: GeneratorClient
    grader: Grader | MixedGrader | None  # None if the run has no reward
    stage: Stage | None = None  # None if it has no environment

    def collect(self, problems: Sequence[Problem], draw: Draw, done: int, log: StepLog) -> Rollouts:
        with log.timed("generate"):
            groups = self._play(problems, draw)
        with log.timed("reward"):
            return self._grade(problems, groups, draw, done)

    def collect_held_out(self, problems: Sequence[Problem], draw: Draw, done: int) -> Rollouts:
        return self._grade(problems, self._play_in_pieces(problems, draw), draw, done)

    def sample_held_out(self, problems: Sequence[Problem], draw: Draw) -> Batch:
        groups = self._play_in_pieces(problems, draw)
        self._end_rollout()
        return as_batch(groups)

    def sampling(self, temperature: float) -> Sampling:
        settings = self.config.sampling
        distribution = Distribution(temperature, vocab_size=self.chat.vocab_size)
        if temperature:
            distribution = replace(distribution, top_p=settings.top_p, top_k=settings.top_k)
        return Sampling(
            distribution, settings.max_new_tokens, self.chat.stop_ids, settings.stop_strings
        )

    def _play(self, problems: Sequence[Problem], draw: Draw) -> Groups:
        key, samples = (self.config.seed, *draw.seed_key), range(draw.group_size)
        groups = [
            [Episode(problem.item.prompt, problem.ids, (*key, index, each)) for each in samples]
            for index, problem in enumerate(problems, start=draw.first)
        ]
        rows = [problem.item.row for problem in problems for _ in samples]
        player = Player(self.config.sampling.max_new_tokens, self.stage)
        with self.generator.session(self.sampling(draw.temperature)) as session:
            player.play([episode for group in groups for episode in group], rows, session)
        return groups

    def _play_in_pieces(self, problems: Sequence[Problem], draw: Draw) -> Groups:
        """That lets a progress bar follow."""
        size, groups = max(1, self.config.backend.max_sequences // draw.group_size), Groups()
        with console.progress("evaluating", "prompt", total=len(problems)) as bar:
            for first in range(0, len(problems), size):
                piece = problems[first : first + size]
                groups += self._play(piece, replace(draw, first=first))
                bar.update(len(piece))
        return groups

    def _end_rollout(self) -> None:
        if self.stage:
            self.stage.environment.end_rollout()

    def _submission(self, problem: Problem, episode: Episode) -> Submission:
        """Its text is the last turn's alone, or an answer in a tool's output would be rewarded."""
        last, item = tuple(episode.turns[-1].ids.tolist()), problem.item
        if not self.stage:
            message = self.chat.parse(item.prompt, problem.ids, last)
            return Submission(item, self.chat.decode(last), episode.ids, message)
        item, messages = replace(item, prompt=episode.prompt), episode.messages
        # Nor is a call that was never made an answer.
        text = messages[-1]["content"] if "tool_calls" in messages[-1] else self.chat.decode(last)
        return Submission(item, text, episode.ids, messages[-1], messages, episode.final_state)

    def _grade(
        self, problems: Sequence[Problem], groups: Groups, draw: Draw, done: int
    ) -> Rollouts:
        pairs = zip(problems, groups, strict=True)
        submissions = [self._submission(problem, each) for problem, own in pairs for each in own]
        episodes = [episode for group in groups for episode in group] if self.stage else []
        texts = [self.chat.decode(tuple(episode.ids.tolist())) for episode in episodes]
        # An evaluation's calls are about as large as those in training, and keep groups whole.
        usual, size = self.config.algorithm.needs.group_size, draw.group_size
        group = max(usual // size, 1) * size
        step = max(self.config.train.batch_size * usual // size, 1) * size
        grades = Grades.blank(len(submissions))
        if self.grader:
            grades = self.grader.grade(submissions, done, step, group)
        self._end_rollout()
        return Rollouts(
            list(problems),
            as_batch(groups),
            self.sampling(draw.temperature).distribution,
            texts or [submission.text for submission in submissions],
            grades.rewards,
            grades.extras,
            [(len(problems), grades.metrics)],
            episodes,
        )
