"""Lays out the contexts of agents' episodes as a batch, with one example for each group."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rlexp.batching.batch import Batch
from rlexp.batching.packing import shared_lengths
from rlexp.episodes.player import Episode
from rlexp.episodes.trajectory import ModelCall, Trajectory, as_batch
from rlexp.generation.session import Completion


def batch_of_contexts(groups: Sequence[Sequence[Episode]]) -> tuple[Batch, list[list[int]]]:
    """Returns the batch and, for each episode, its contexts' places among its group's sequences.

    Those are sorted by their tokens, so that contexts which begin alike meet in one pass.
    """
    listed = [[own for episode in group for own in episode.trajectories] for group in groups]
    filler = _filler(next((own[0].turns[0] for own in listed if own), None))
    ordered = [sorted(own, key=_tokens) or [filler] for own in listed]
    place = {id(each): index for own in ordered for index, each in enumerate(own)}

    episodes = [episode.trajectories for group in groups for episode in group]
    sampled = {id(each): _sampled_tokens(own) for own in episodes for each in own}
    counts = np.array([sampled.get(id(each), 0) for own in ordered for each in own], np.int64)
    batch = as_batch(ordered)
    mask = batch.loss_mask & (counts > 0).repeat(batch.lengths)
    batch = replace(batch, loss_mask=mask, observed=~mask, episode_tokens=counts)
    places = [[place[id(each)] for each in own] for own in episodes]
    return replace(batch, shared_lengths=shared_lengths(batch)), places


def _tokens(trajectory: Trajectory) -> tuple[int, ...]:
    return (*trajectory.prompt_ids, *trajectory.ids.tolist())


def _sampled_tokens(trajectories: Sequence[Trajectory]) -> int:
    return sum(len(turn.ids) for each in trajectories for turn in each.turns)


def _filler(like: Completion | None) -> Trajectory:
    """Returns a sequence for a group in which no agent called, since an example needs one."""
    kept = () if like is None or like.kept is None else (1,)
    routes = None if like is None or like.routes is None else like.routes[:1]
    turn = Completion.of([0], [0], kept, truncated=False, version=0, routes=routes)
    return Trajectory([ModelCall((0,), turn)])
