"""Has the generator play episodes from prompts, and the grader score them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from rlexp import console
from rlexp.agents.batches import batch_of_contexts
from rlexp.agents.player import AgentPlayer
from rlexp.batching.batch import Batch
from rlexp.batching.packing import rows_of
from rlexp.chat.encoding import Problem
from rlexp.chat.format import ChatFormat
from rlexp.config.schema import Config
from rlexp.datasets.items import Item
from rlexp.datasets.picture_marks import pictures_of
from rlexp.episodes.player import AgentRun, Episode, Player
from rlexp.episodes.sampler import Sampler, single_turn
from rlexp.episodes.trajectory import Trajectory, as_batch
from rlexp.rewards.calling import Submission
from rlexp.rewards.grader import Grader, Grades
from rlexp.rewards.mixed import MixedGrader
from rlexp.rollouts.records import TRAINING, ContextSummary, Draw, EpisodeSummary, Rollouts
from rlexp.tracking.step_log import StepLog
from rlexp.types import Distribution, Once, Sampling, every_time

if TYPE_CHECKING:
    from rlexp.runtime.generator_client import GeneratorClient

Groups = list[list[Episode]]


@dataclass(frozen=True)
class Sampled:
    """Rollouts that the generator is done with. They may have no rewards yet."""

    rollouts: Rollouts
    grade: Callable[[int], Rollouts]  # It takes `done`, and needs no generator or tokenizer.
    submissions: Sequence[Submission] = ()
    episodes: Sequence[Episode] = ()

    @classmethod
    def of_graded(cls, rollouts: Rollouts) -> Sampled:
        return cls(rollouts, lambda _: rollouts)


@dataclass(frozen=True)
class RolloutCollector:
    """`done` counts the steps that the sampling weights have been trained for."""

    config: Config
    chat: ChatFormat
    generator: GeneratorClient
    grader: Grader | MixedGrader | None  # None if the run has no reward
    player: Player | AgentPlayer | None = None  # None if it has no environment
    once: Once = field(default=every_time)  # for what the starting weights sample

    def collect(self, problems: Sequence[Problem], draw: Draw, done: int, log: StepLog) -> Rollouts:
        with log.timed("generate"):
            sampled = self.sample(problems, draw)
        with log.timed("reward"):
            return sampled.grade(done)

    def sample(self, problems: Sequence[Problem], draw: Draw) -> Sampled:
        return self._as_sampled(problems, self._play(problems, draw), draw)

    def collect_held_out(self, problems: Sequence[Problem], draw: Draw, done: int) -> Rollouts:
        """Samples in pieces, to report progress."""
        most, environment = self.config.backend.max_sequences, self.config.environment
        size = max(
            1, min(most, environment.workers if environment.has_class else most) // draw.group_size
        )
        graded, groups = list[Rollouts](), Groups()
        with console.progress("evaluating", "prompt", total=len(problems)) as bar:
            for first in range(0, len(problems), size):
                piece = problems[first : first + size]
                play = self._play if done or self.player else self._play_once
                groups += play(piece, replace(draw, first=first))
                # An instance of a class stays open until it is graded, and may hold a connection.
                if environment.has_class or len(groups) == len(problems):
                    played = problems[first + len(piece) - len(groups) : first + len(piece)]
                    graded.append(self._as_sampled(played, groups, draw).grade(done))
                    groups = Groups()
                bar.update(len(piece))
        return Rollouts.concatenate(graded)

    def sample_held_out(self, problems: Sequence[Problem], draw: Draw, done: int) -> Batch:
        return replace(self, grader=None).collect_held_out(problems, draw, done).batch

    def sampling(self, temperature: float) -> Sampling:
        settings = self.config.sampling
        distribution = Distribution(
            temperature, vocab_size=self.chat.vocab_size, banned=self.chat.banned_ids
        )
        if temperature:
            distribution = replace(distribution, top_p=settings.top_p, top_k=settings.top_k)
        return Sampling(
            distribution, settings.max_new_tokens, self.chat.stop_ids, settings.stop_strings
        )

    def _play(self, problems: Sequence[Problem], draw: Draw) -> Groups:
        key, size = (self.config.seed, *draw.seed_key), draw.group_size
        sampling = self.sampling(draw.temperature)
        episodes = [
            ((*key, index, sample), partial(self._episode, problem, sampling))
            for index, problem in enumerate(problems, start=draw.first)
            for sample in range(size)
        ]
        at_once = self.player.at_once if self.player else None
        played = self.generator.play(episodes, sampling, at_once)
        return [played[first : first + size] for first in range(0, len(played), size)]

    def _play_once(self, problems: Sequence[Problem], draw: Draw) -> Groups:
        """Shares the tokens alone, since a reward function may have a state."""
        seed = self.config.seed if draw.temperature else None
        key = draw, seed, tuple(problem.ids for problem in problems)
        return self.once(key, partial(self._play, problems, draw))

    async def _episode(self, problem: Problem, sampling: Sampling, sampler: Sampler) -> Episode:
        item, room = problem.item, sampling.max_new_tokens
        if isinstance(self.player, AgentPlayer):
            return await self.player.play(item, sampling, sampler)
        if self.player:
            return await self.player.play(item.row, item.prompt, problem.ids, room, sampler)
        return Episode(item.prompt, await single_turn(problem.ids, room, sampler))

    def _as_sampled(self, problems: Sequence[Problem], groups: Groups, draw: Draw) -> Sampled:
        pairs = zip(problems, groups, strict=True)
        submissions = [self._submission(problem, each) for problem, own in pairs for each in own]
        episodes = [episode for group in groups for episode in group] if self.player else []
        batch, texts, summaries = self._laid_out(groups)
        blank = Grades.blank(len(submissions))
        rollouts = Rollouts(
            list(problems),
            batch,
            self.sampling(draw.temperature).distribution,
            texts or [submission.text for submission in submissions],
            blank.rewards,
            blank.extras,
            [],
            summaries,
        )
        end_rollout = self.player.set_aside() if self.player else lambda: None

        def grade(done: int) -> Rollouts:
            grades = self._grade(submissions, draw, done)
            end_rollout()
            gradings = [(len(problems), grades.metrics)]
            return replace(
                rollouts,
                rewards=grades.rewards,
                extras=grades.extras,
                gradings=gradings,
                parts=grades.parts,
            )

        return Sampled(rollouts, grade, submissions, episodes)

    def _laid_out(self, groups: Groups) -> tuple[Batch, list[str], list[EpisodeSummary]]:
        """Returns the batch and, in an environment, each episode's whole text and its summary."""
        episodes = [episode for group in groups for episode in group] if self.player else []
        if not isinstance(self.player, AgentPlayer):
            batch = as_batch([[episode.trajectory for episode in group] for group in groups])
            texts = [self._text(each.trajectory) for each in episodes]
            return batch, texts, list(map(EpisodeSummary.of, episodes))
        (batch, places), summaries = batch_of_contexts(groups), []
        for episode, own in zip(episodes, places, strict=True):
            pairs = zip(own, episode.agent.contexts if episode.agent else (), strict=True)
            contexts = [
                ContextSummary(place, len(each.trajectory), self._text(each.trajectory), each.fork)
                for place, each in pairs
            ]
            summaries.append(EpisodeSummary.of(episode, contexts))
        return batch, [], summaries

    def _text(self, trajectory: Trajectory) -> str:
        return self.chat.decode(tuple(trajectory.ids.tolist()))

    def _submission(self, problem: Problem, episode: Episode) -> Submission:
        """Returns what the grader gets of an episode.

        Its text is the last turn's alone, or an answer in a tool's output would be rewarded.
        """
        if episode.agent:
            return _agents_submission(problem.item, episode, episode.agent)
        item, ids = replace(problem.item, prompt=episode.prompt), episode.trajectory.ids
        if self.chat.pictures:
            ids = np.array(self.chat.model_ids(tuple(ids.tolist())))
        call = episode.trajectory.calls[-1]
        before, last = call.added, tuple(call.completion.ids.tolist())
        text, messages = self.chat.decode(last), episode.messages
        # A call that was never made is no answer either.
        player = self.player if isinstance(self.player, Player) else None
        reader = player.format if player and item.prompt.tools else self.chat
        reply = reader.read(item.prompt, before, last).reply
        plain = Submission(item, text, ids, reply=reply, thought_tags=self.chat.thought_tags)
        if not self.player:
            return replace(plain, message=self.chat.parse(item.prompt, before, last))
        return replace(
            plain,
            text=reply if "tool_calls" in messages[-1] else text,
            message=messages[-1],
            messages=messages,
            final_state=episode.final_state,
        )

    def _grade(self, submissions: Sequence[Submission], draw: Draw, done: int) -> Grades:
        if not self.grader:
            return Grades.blank(len(submissions))
        # An evaluation's calls are about as large as those in training, and keep groups whole.
        usual, size = self.config.algorithm.needs.group_size, draw.group_size
        group = max(usual // size, 1) * size
        step = max(self.config.train.batch_size * usual // size, 1) * size
        trains = draw.seed_key[0] == TRAINING
        return self.grader.grade(submissions, done, step, group, trains=trains)


def _agents_submission(item: Item, episode: Episode, agent: AgentRun) -> Submission:
    """Its text is what the agent returned, or else the last reply, with that one's context."""
    ids = rows_of([turn.ids for each in episode.trajectories for turn in each.turns])
    messages = agent.last.messages if agent.last and not agent.is_returned else []
    message = messages[-1] if messages else None
    if agent.last:
        sent = pictures_of(messages, agent.last.prompt.pictures)
        pictures = tuple(dict.fromkeys([*item.prompt.pictures, *sent]))
        item = replace(item, prompt=replace(item.prompt, pictures=pictures))
    return Submission(item, agent.answer, ids, message, messages, episode.final_state)
