"""Factories that need no dataset, and one that plays on a real OpenEnv server."""

import socket
import threading
from contextlib import contextmanager

import pytest

from rlexp import api
from rlexp.errors import UsageError
from rlexp.plan.compose import compose_config
from rlexp.plan.rows import read_training_rows
from tests import tiny
from tests.agents.stage import FIXTURES
from tests.commands import read_lines, small, train
from tests.episodes.playing import call

GAME = FIXTURES / "frameworks/on_openenv.py"
CLASS = "class Own:\n    def reset({}):\n        return {}\n    def get_reward(self): ...\n"


@pytest.mark.parametrize(
    ("parameters", "returned", "overrides", "rows"),
    [
        ("self", "'Go.'", [], "blank"),
        ("self, **row", "'Go.'", ["dataset=arithmetic"], "arithmetic"),
        ("self, **row", "'Go.'", ["dataset.reward=exact"], "arithmetic"),
        ("self, **row", "None", [], "arithmetic"),
        ("self, answer", "'Go.'", [], "arithmetic"),
    ],
)
def test_a_factory_that_makes_prompts_from_nothing_gets_no_arithmetic(
    tmp_path, parameters, returned, overrides, rows
):
    (tmp_path / "own.py").write_text(CLASS.format(parameters, returned))
    config = compose_config([f"environment.factory={tmp_path}/own.py:Own", *overrides])
    expected = ("blank", 256) if rows == "blank" else ("arithmetic", 16)
    assert (config.dataset.generate, config.sampling.max_new_tokens) == expected
    if rows == "blank":
        corpus = read_training_rows(config)
        assert config.dataset.reward is None and len(corpus.held_out) == 64
        assert {item.prompt.question for item in corpus.items} == {""}


def test_no_dataset_and_no_environment_is_refused():
    with pytest.raises(UsageError, match="dataset=none has no prompts"):
        read_training_rows(api.load_config("dataset=none", "dataset.reward=length"))


@contextmanager
def game_server(sessions):
    import uvicorn

    from tests.fixtures.frameworks.on_openenv import game_app

    with socket.create_server(("127.0.0.1", 0)) as listening:
        server = uvicorn.Server(uvicorn.Config(game_app(sessions), log_level="error"))
        (thread := threading.Thread(target=server.run, args=([listening],))).start()
        try:
            yield f"http://127.0.0.1:{listening.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.extra
def test_trls_class_for_openenv_trains_within_the_servers_sessions(tmp_path, monkeypatch):
    words = tiny.tokenizer()
    words.add_tokens([call("guess", a=10**power) for power in range(8)])
    folder = tiny.save(
        tmp_path / "model", "llama", words=words, vocab_size=len(words), max_position_embeddings=512
    )
    chosen = f"environment.factory={GAME}:Guess", f"dataset.reward={GAME}:won", "train.steps=2"
    sizes = "train.batch_size=2", "algorithm.group_size=4", "environment.workers=8"
    sizes += "dataset.eval_size=24", "sampling.max_new_tokens=100", "sampling.stop=[e,t,a]"
    with game_server(sessions=12) as url:
        monkeypatch.setenv("GAME_URL", url)
        metrics = train(
            tmp_path / "run", *small(folder, *chosen, *sizes, "logger.samples_per_step=8")
        )
    samples = read_lines(tmp_path / "run/samples.jsonl")
    for sample in samples:
        told = sample["completion"].split("Got ")[1:]
        assert sample["reward"] >= sum(len(each) - len(each.lstrip("01")) for each in told)
    assert len({each["prompt"] for each in samples}) == 4 and samples[0]["prompt"].startswith(
        "Game"
    )
    assert all(m["train/grad_norm"] > 0 and m["train/tool_calls"] > 0 for m in metrics[1:])
