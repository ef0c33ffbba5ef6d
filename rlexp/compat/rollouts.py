"""Rollouts as released: a list of groups, which a Sampler extends through a Policy."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlexp.algorithms.collector import RolloutCollector
from rlexp.algorithms.loop import StepLog
from rlexp.algorithms.rollouts import Draw, Rollouts, Samples
from rlexp.compat.protocols import Policy
from rlexp.compat.records import as_completions
from rlexp.config.schema import Config
from rlexp.data.batch import Batch
from rlexp.data.chat import ChatFormat
from rlexp.data.encoding import Problem
from rlexp.episodes.episode import SampledTurn
from rlexp.rewards.grader import Grader
from rlexp.types import (
    Completion,
    Distribution,
    Logprobs,
    Metrics,
    Request,
    Sample,
    Sampling,
    TurnRequest,
)


@dataclass(frozen=True)
class Group:
    problem: Problem
    completions: Sequence[Completion]
    texts: Sequence[str]
    rewards: Sequence[float | None]
    extras: Sequence[dict[str, str]]

    @property
    def is_flat(self) -> bool:
        return len(set(self.rewards) - {None}) < 2

    def samples(self, trainer_logprobs: Sequence[Logprobs] = ()) -> list[Sample]:
        own = trainer_logprobs[: len(self.completions)]
        rollouts = as_rollouts([self], Distribution(), [])
        return list(Samples(rollouts, np.concatenate(own) if own else None))


@dataclass(frozen=True)
class Rollout:
    key: tuple[int, ...]
    size: int
    sampling: Sampling
    groups: list[Group] = field(default_factory=list)
    graded: list[tuple[int, Metrics]] = field(default_factory=list)

    @property
    def metrics(self) -> Metrics:
        return as_rollouts(self.groups, self.sampling.distribution, self.graded).metrics


@dataclass(frozen=True)
class Sampler:
    config: Config
    chat: ChatFormat
    policy: Policy
    grader: Grader

    def begin(self, occasion: tuple[int, int], size: int, temperature: float) -> Rollout:
        return Rollout((self.config.seed, *occasion), size, self._collector().sampling(temperature))

    def extend(
        self, rollout: Rollout, problems: Sequence[Problem], done: int, log: StepLog
    ) -> None:
        def generate(requests: Sequence[Request], _: Sampling) -> Sequence[Sequence[Completion]]:
            keyed = [Request(r.prompt, (*rollout.key, r.key[-1]), r.samples) for r in requests]
            return self.policy.generate(keyed, rollout.sampling)

        draw = Draw((0, 0), rollout.size, 1, first=len(rollout.groups))
        new = self._collector(WholeGroupGenerator(generate)).collect(problems, draw, done, log)
        rollout.graded.extend(new.gradings)
        for problem, own, at in zip(
            problems, as_completions(new.batch), new.batch.groups, strict=True
        ):
            rows = slice(at.start, at.stop)
            group = Group(problem, own, new.texts[rows], new.rewards[rows], new.extras[rows])
            rollout.groups.append(group)

    def _collector(self, generator: Any = None) -> RolloutCollector:
        return RolloutCollector(self.config, self.chat, generator, self.grader)


@dataclass
class WholeGroupGenerator:
    """Serves single turns from a function that samples whole groups at once."""

    generate: Callable[[Sequence[Request], Sampling], Sequence[Sequence[Completion]]]

    def session(self, sampling: Sampling) -> AbstractContextManager["WholeGroupGenerator"]:
        self._sampling = sampling
        return nullcontext(self)

    def advance(self, turns: Sequence[TurnRequest], *_: object) -> dict[int, SampledTurn]:
        sizes = Counter((turn.prompt, turn.key[:-1]) for turn in turns)
        groups = self.generate(
            [Request(*each, size) for each, size in sizes.items()], self._sampling
        )
        sampled = (SampledTurn.of(completion) for group in groups for completion in group)
        return dict(zip((turn.episode for turn in turns), sampled, strict=True))


class SamplerAsCollector:
    """Serves one step or evaluation, through a Sampler that may be the caller's own subclass."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def collect(self, problems: Sequence[Problem], draw: Draw, done: int, log: StepLog) -> Rollouts:
        if not draw.first:
            self._rollout = self._sampler.begin(draw.seed_key, draw.group_size, draw.temperature)
        rollout, gradings = self._rollout, len(self._rollout.graded)
        self._sampler.extend(rollout, problems, done, log)
        groups = rollout.groups[draw.first :]
        return as_rollouts(groups, rollout.sampling.distribution, rollout.graded[gradings:])

    def collect_held_out(self, problems: Sequence[Problem], draw: Draw, done: int) -> Rollouts:
        return self.collect(problems, draw, done, StepLog())


def as_rollouts(
    groups: Sequence[Group], distribution: Distribution, graded: list[tuple[int, Metrics]]
) -> Rollouts:
    return Rollouts(
        [group.problem for group in groups],
        Batch.of_completions([g.problem.ids for g in groups], [g.completions for g in groups]),
        distribution,
        [text for group in groups for text in group.texts],
        [reward for group in groups for reward in group.rewards],
        [extras for group in groups for extras in group.extras],
        graded,
    )
