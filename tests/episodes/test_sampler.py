"""Episodes as coroutines, on a session that only counts."""

import asyncio
from concurrent.futures import Future
from functools import partial

import pytest

from rlexp.episodes.sampler import result_of, run_episodes, single_turn
from rlexp.episodes.trajectory import as_batch
from rlexp.generation.session import Completion


class Counting:
    """Answers each turn with one token: the length of its prompt."""

    def __init__(self):
        self.calls = []

    def advance(self, turns, ended, passes):
        self.calls.append(([turn.key for turn in turns], list(ended), passes))
        answer = partial(Completion.of, logprobs=[-1.0], truncated=False, version=0)
        return {turn.context: answer([len(turn.prompt)]) for turn in turns}


async def two_turns(sampler):
    await sampler.sample((7, 8), 4)
    await sampler.sample((*sampler.context, 9, 9), 4, is_last=True)
    return sampler.trajectory


def test_a_trajectory_is_its_calls_and_only_sampled_tokens_are_trained():
    (played,) = run_episodes([((0, 0), two_turns)], session := Counting())
    assert [call.added for call in played.calls] == [(7, 8), (9, 9)]
    assert [keys for keys, _, _ in session.calls] == [[(0, 0)], [(0, 0, 1)]]
    batch = as_batch([[played]])
    assert (batch.prompt_ids.tolist(), batch.ids.tolist()) == ([7, 8], [2, 9, 9, 5])
    assert batch.loss_mask.tolist() == [True, False, False, True]


def test_single_turns_reach_the_generator_in_one_uninterrupted_call():
    episodes = [((0, index), partial(single_turn, (7,), 4)) for index in range(3)]
    run_episodes(episodes, session := Counting())
    assert session.calls == [([(0, 0), (0, 1), (0, 2)], [], None)]


def test_results_keep_their_order_when_a_later_episode_ends_first():
    gate = Future()

    async def waiting(sampler):
        return await result_of(gate), len(await two_turns(sampler))

    async def opening(sampler):
        await two_turns(sampler)
        gate.set_result("opened")
        return "first"

    played = run_episodes([((0, 0), waiting), ((0, 1), opening)], Counting())
    assert played == [("opened", 4), "first"]


def test_an_episode_starts_only_when_one_of_those_allowed_at_once_has_ended():
    run_episodes([((0, index), two_turns) for index in range(3)], session := Counting(), at_once=2)
    assert session.calls[2][:2] == ([(0, 2)], [0, 1])


def test_a_call_that_rewrites_the_context_is_refused():
    async def rewriting(sampler):
        await sampler.sample((7, 8), 4)
        await sampler.sample((7, 9, 2, 9), 4)

    with pytest.raises(AssertionError, match="must extend"):
        run_episodes([((0, 0), rewriting)], Counting())


def test_episodes_run_inside_a_notebooks_event_loop():
    async def cell():
        return run_episodes([((0, 0), two_turns)], Counting())

    assert len(asyncio.run(cell())[0]) == 4
