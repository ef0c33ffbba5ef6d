"""Rollouts: episodes that are played from prompts, and then graded.

A completion is all of an episode after its prompt. Without an environment, that is one turn. It is
one sequence of the batch, except that an agent's episode has one for each of its contexts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import numpy as np

from rlexp.batching.batch import Batch
from rlexp.batching.packing import rows_of
from rlexp.batching.picture_ids import codes_in, starts_in
from rlexp.chat.encoding import Problem
from rlexp.config.schema import Config
from rlexp.datasets.forms import Forms, Item
from rlexp.datasets.rows import Row
from rlexp.episodes.player import Episode
from rlexp.rewards.grader import Parts, merged_metrics
from rlexp.rewards.recipe import read_recipe
from rlexp.types import FORKS, AgentContext, Distribution, Metrics, Sample, Tokens

TRAINING, EVALUATION, PROBING = range(3)  # random streams


def problem_reader(config: Config) -> Callable[[Row], Item]:
    """Returns a function that reads a row as a prompt, with the answer if the reward needs one."""
    forms = Forms(config.dataset, prompt_is_optional=bool(config.environment.owner))
    recipe = read_recipe(config.dataset, config.sampling.max_new_tokens)
    if config.environment.agent and recipe.is_auto:  # It may well return its own reward.
        return partial(forms.problem, needs_answer=False)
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
class ContextSummary:
    """What is logged of one of an agent's contexts."""

    place: int  # among its group's sequences
    length: int  # of all that follows its first prompt
    text: str
    fork: str


@dataclass(frozen=True)
class EpisodeSummary:
    """What is logged of an episode in an environment, beyond what its batch has."""

    question: str  # with the text that the environment's reset added, as is the next
    prompt_ids: Tokens
    length: int  # that sampling.max_new_tokens limits, which for an agent is its longest reply
    turns: int
    tool_calls: int
    tool_errors: int
    # The rest is an agent's.
    contexts: tuple[ContextSummary, ...] | None = None
    fault: str = ""
    returned: str | None = None

    @classmethod
    def of(cls, each: Episode, contexts: Sequence[ContextSummary] = ()) -> EpisodeSummary:
        turns = [turn for trajectory in each.trajectories for turn in trajectory.turns]
        question, counts = each.prompt.question, (len(turns), each.tool_calls, each.tool_errors)
        if not (agent := each.agent):
            return cls(question, each.trajectory.prompt_ids, len(each.trajectory), *counts)
        longest = max((len(turn.ids) for turn in turns), default=0)
        returned = agent.answer if agent.is_returned else None
        question = question or next((own.prompt.question for own in agent.contexts), "")
        return cls(question, (), longest, *counts, tuple(contexts), agent.fault, returned)

    @classmethod
    def read(cls, stored: dict[str, Any]) -> EpisodeSummary:
        if (contexts := stored.get("contexts")) is not None:
            contexts = tuple(ContextSummary(**each) for each in contexts)
        return replace(cls(**stored), prompt_ids=tuple(stored["prompt_ids"]), contexts=contexts)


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

    @classmethod
    def concatenate(cls, pieces: Sequence[Rollouts]) -> Rollouts:
        if len(pieces) == 1:
            return pieces[0]
        lists = ("problems", "texts", "rewards", "extras", "gradings", "episodes", "parts")
        joined: dict[str, Any] = {
            name: [each for piece in pieces for each in getattr(piece, name)] for name in lists
        }
        return replace(pieces[0], batch=Batch.concatenate([p.batch for p in pieces]), **joined)

    def select(self, groups: Sequence[int]) -> Rollouts:
        kept = [index for group in groups for index in self.groups[group]]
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

    @cached_property
    def groups(self) -> list[range]:
        """The indices of each group's completions."""
        size = len(self.texts) // max(len(self), 1)
        return [range(size * group, size * (group + 1)) for group in range(len(self))]

    @cached_property
    def sequences(self) -> list[list[int]]:
        """Each completion's sequences in the batch. An agent that never called has none."""
        if not self.has_agent:
            return [[index] for index in range(len(self.texts))]
        return [
            [sequences[context.place] for context in self.episodes[index].contexts or ()]
            for group, sequences in zip(self.groups, self.batch.groups, strict=True)
            for index in group
        ]

    @property
    def has_agent(self) -> bool:
        return bool(self.episodes) and self.episodes[0].contexts is not None

    def tokens_of(self, completion: int) -> np.ndarray:
        """Returns where a completion's tokens are in the batch's columns."""
        return rows_of([range(span.start, span.stop) for span in self.spans_of(completion)])

    def spans_of(self, completion: int) -> list[slice]:
        """Returns those places by sequence. Any tokens before them there end a prompt."""
        spans = [self.batch.token_slices[each] for each in self.sequences[completion]]
        if not self.episodes:
            return spans
        own = self.episodes[completion]
        lengths = [own.length] if own.contexts is None else [each.length for each in own.contexts]
        return [slice(s.stop - n, s.stop) for s, n in zip(spans, lengths, strict=True)]

    def by_token(self, values: np.ndarray) -> np.ndarray:
        """Gives each token the value of its completion."""
        by_sequence = np.zeros(len(self.batch.lengths), values.dtype)
        by_sequence[rows_of(self.sequences)] = values.repeat(list(map(len, self.sequences)))
        return by_sequence.repeat(self.batch.lengths)

    @cached_property
    def truncated(self) -> list[bool]:
        assert self.batch.truncated is not None
        flags = self.batch.truncated.tolist()
        return [any(flags[each] for each in own) for own in self.sequences]

    @property
    def trained_lengths(self) -> list[int]:
        """Each completion's sampled tokens."""
        counts = self.batch.count_by_sequence(self.batch.loss_mask).tolist()
        return [sum(counts[each] for each in own) for own in self.sequences]

    @property
    def lengths(self) -> list[int]:
        """Each completion's tokens, with its observations and without any of its prompt."""
        return [each.length for each in self.episodes] or self.batch.lengths.tolist()

    @property
    def group_rewards(self) -> list[list[float | None]]:
        return [self.rewards[group.start : group.stop] for group in self.groups]

    @cached_property
    def varied(self) -> list[int]:
        """The groups whose rewards are not all equal. The others are flat, and teach nothing."""
        return [i for i, rewards in enumerate(self.group_rewards) if len({*rewards} - {None}) > 1]

    @property
    def metrics(self) -> Metrics:
        metrics = {
            "truncation_rate": fmean(self.truncated),
            "mean_gen_tokens_per_sample": int(self.batch.loss_mask.sum()) / len(self.texts),
        }
        if episodes := self.episodes:
            metrics |= {
                "turns": fmean(each.turns for each in episodes),
                "tool_calls": fmean(each.tool_calls for each in episodes),
                "tool_errors": fmean(each.tool_errors for each in episodes),
            }
        if self.has_agent:
            forks = [context.fork for each in episodes for context in each.contexts or ()]
            metrics["contexts"] = len(forks) / len(episodes)
            metrics["agent_faults"] = sum(bool(each.fault) for each in episodes)
            metrics |= {f"forks/{f}": forks.count(f) / len(episodes) for f in FORKS if f in forks}
        metrics |= merged_metrics(self.gradings)
        if rewards := [reward for reward in self.rewards if reward is not None]:
            metrics["reward"] = fmean(rewards)
        return metrics


@dataclass(frozen=True, eq=False)
class Samples(Sequence[Sample]):
    """Completions as they are logged, and an agent's by their contexts.

    Most never are, so each is made only when it is read.
    """

    rollouts: Rollouts
    trainer_logprobs: np.ndarray | None = None
    newer_logprobs: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        rollouts, (completion, number) = self.rollouts, self._places[index]
        problem = rollouts.problems[completion // len(rollouts.groups[0])]
        episode = rollouts.episodes[completion] if rollouts.episodes else None
        blank = Sample(
            prompt=episode.question if episode else problem.item.prompt.question,
            completion=rollouts.texts[completion],
            reward=rollouts.rewards[completion],
            extras=rollouts.extras[completion],
            row=problem.item.row.place,
            source=problem.item.source,
            answer=problem.item.answer,
            rewards=rollouts.parts[completion] if rollouts.parts else {},
        )
        if episode and episode.contexts is not None:
            agent = AgentContext(completion, fault=episode.fault, returned=episode.returned)
            if not episode.contexts:
                return replace(blank, agent=agent)
            context = episode.contexts[number]
            agent = replace(agent, context=number, fork=context.fork)
            blank = replace(blank, completion=context.text, agent=agent)
        sequence, span = (
            rollouts.sequences[completion][number],
            rollouts.spans_of(completion)[number],
        )
        return self._with_tokens(blank, sequence, span)

    def of_sequence(self, sequence: int | None) -> int | None:
        """Returns the index of the sample that a sequence of the batch is."""
        own = self.rollouts.sequences
        found = (i for i, (c, n) in enumerate(self._places) if own[c][n : n + 1] == [sequence])
        return next(found, None)

    @cached_property
    def _places(self) -> list[tuple[int, int]]:
        """Each sample's completion and context. An episode with no context has a sample too."""
        counts = enumerate(map(len, self.rollouts.sequences))
        return [(index, number) for index, count in counts for number in range(count or 1)]

    def _with_tokens(self, sample: Sample, sequence: int, tokens: slice) -> Sample:
        batch, whole = self.rollouts.batch, self.rollouts.batch.token_slices[sequence]
        lead = batch.ids[whole.start : tokens.start]

        def of_tokens(column: np.ndarray | None) -> tuple[Any, ...]:
            return () if column is None else tuple(column[tokens].tolist())

        logprobs = of_tokens(batch.generator_logprobs)
        if self.rollouts.distribution.temperature == 0 and np.isnan(logprobs[:1]).all():
            logprobs = ()  # With its sampling mask on, vLLM gives none for greedy tokens.
        prompt = np.append(batch.prompt(batch.example_of[sequence]), lead)
        return replace(
            sample,
            pictures=tuple(batch.pictures[code] for code in codes_in(prompt, batch.ids[tokens])),
            image_places=tuple(starts_in(batch.ids[tokens]).tolist()),
            prompt_ids=tuple(prompt.tolist()),
            completion_ids=of_tokens(batch.ids),
            logprobs=logprobs,
            trainer_logprobs=of_tokens(self.trainer_logprobs),
            weight_version=min(of_tokens(batch.weight_versions)),
            loss_mask=tuple(map(int, of_tokens(batch.sampled))),
            newer_logprobs=of_tokens(self.newer_logprobs),
        )
