"""Contexts that fork, grow and lose their slots, against stock transformers."""

import random
from functools import partial

import pytest

from rlexp.episodes.sampler import result_of
from rlexp.modeling.caches import paged
from rlexp.modeling.caches.reads import Gathered
from rlexp.types import Distribution, Sampling
from tests import oracle
from tests.ranks import Rig, parse, worker_spec

START = tuple(range(6, 76))
USUAL = Sampling(Distribution(), 4, frozenset())


async def wander(seed, sampler):
    """Each round's two calls go on from anywhere in what came before, at their own temperatures."""
    rng, known, turns = random.Random(seed), [START], []
    for _ in range(4):
        started = []
        for temperature in (0.5, 1.0):
            base = rng.choice(known[-3:])
            more = tuple(rng.choices(START, k=rng.choice([0, 3, 120])))
            prompt = base[: rng.choice([None, None, rng.randrange(1, len(base) + 1)])] + more
            sampling = Sampling(Distribution(temperature), 4, frozenset())
            call = sampler.sample_anywhere(prompt, (seed, rng.randrange(99)), sampling)
            started.append((prompt, temperature, sampler.spawn(call)))
        for prompt, temperature, future in started:
            turns.append((prompt, temperature, turn := await result_of(future)))
            known.append(prompt + tuple(turn.ids.tolist()))
    return turns


def check(rig, folder):
    episodes = [((0, index), partial(wander, index // 2)) for index in range(6)]
    stock = oracle.stock_model(folder)
    for turns in rig.clients.generator.play(episodes, USUAL, at_once=5):
        for prompt, temperature, turn in turns:
            expected = oracle.stock_logprobs(stock, prompt, turn.ids.tolist(), temperature)
            assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            assert turn.routes is None or len(turn.routes) == len(prompt) + 3


@pytest.mark.parametrize(
    ("family", "limit", "in_place"),
    [
        ("gemma2", "max_sequences=256", True),
        ("llama", "cache_tokens=1600", True),
        ("llama", "max_sequences=1", False),
        ("gpt_oss", "cache_tokens=3000", False),
        ("qwen3_next", "max_sequences=5", True),
    ],
)
def test_each_turn_has_stocks_log_probabilities(model_folder, monkeypatch, family, limit, in_place):
    if not in_place:
        monkeypatch.setattr(paged, "read_for", lambda *_: Gathered)
    folder = model_folder(family, max_position_embeddings=1024)
    check(Rig.alone(worker_spec(folder, f"backend.{limit}")), folder)


@pytest.mark.parametrize("layout", ["dp2", "pp2"])
def test_it_has_under_a_layout(ranks_of, model_folder, layout):
    folder = model_folder("qwen3_moe", max_position_embeddings=1024)
    spec = worker_spec(folder, "backend.max_sequences=6", layout=parse(layout))
    check(Rig.on(ranks_of(2), spec), folder)
