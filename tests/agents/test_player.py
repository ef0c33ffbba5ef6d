"""An agent's process, its key and its faults, with a scripted model."""

from contextlib import suppress

import numpy as np
import openai
import psutil
import pytest

from rlexp.datasets.items import Item
from rlexp.datasets.rows import Row
from rlexp.errors import UsageError
from rlexp.plan.rows import reward_recipe
from rlexp.rewards.calling import Submission
from rlexp.rewards.grader import start_grader
from tests.agents.stage import PLAYERS, agent_stage
from tests.ranks import settings


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def grade(episodes, reward, answer="7"):
    batch = [
        Submission(
            Item(Row({}, "rows", 1), e.prompt, answer), e.agent.answer, (), None, (), e.final_state
        )
        for e in episodes
    ]
    config = settings(f"environment.agent={PLAYERS}:as_told", f"dataset.reward={reward}")
    with start_grader(reward_recipe(config), 1) as grader:
        return grader.grade(batch, 0)


def test_what_an_agent_returns_is_graded_and_its_faults_are_named(tmp_path, capfd):
    faults = {
        "raises": "raised ZeroDivisionError: division by zero (at ",
        "exits": "ended its process (exit status 3)",
        "quits": "raised SystemExit",
        "hangs": "made no new call for 1 seconds",
        "goes on": "may have 5 replies",
        "raises at once": "raised KeyError: 'early'",
        "silent": "never called the model",
    }
    values = [0.25, "It is 7", "It is 8", None, float("nan"), np.ones(2)]
    rows = [{"how": how, "file": tmp_path / "pid"} for how in (*faults, "waits")]
    rows += [{"how": "", "value": value} for value in values]
    limits = "environment.timeout=1", "environment.max_turns=5"
    with agent_stage(f"{PLAYERS}:as_told", *limits) as play:
        episodes = play(lambda _: "So 7", *rows)
        assert not is_alive(int((tmp_path / "pid").read_text()))
        with pytest.raises(UsageError, match="rows, line 1: .*missing a required argument: 'how'"):
            play(None, {"why": 1})
    printed = capfd.readouterr().err
    for episode, fault in zip(episodes, faults.values(), strict=False):
        assert fault in episode.agent.fault and fault in printed
    assert printed.count("temperature=0.3, max_tokens=10000") == printed.count("overrule") == 1
    grades = grade(episodes, "number")
    assert grades.rewards == [0] * 5 + [None, None, 1, 0.25, 1, 0, 1, 0, 0]
    assert grade(episodes[:1], "number").parts == [{"number": None}]
    assert grades.metrics["unscored"] == 9 and grades.metrics["reward/as_told"] == 0.25
    assert [e.trajectories[0].truncated for e in episodes[3:5]] == [False, True]
    assert (
        grade(episodes[8:9], "null").rewards == grade(episodes[8:9], "auto", None).rewards == [0.25]
    )
    for reward, answer, cause in [
        ("null", "7", "is null"),
        ("auto", None, "has no answer"),
        ("auto", "Paris", "choose how"),
    ]:
        with pytest.raises(UsageError, match=cause):
            grade(episodes[9:10], reward, answer)


def test_an_agent_that_repeats_itself_is_stopped_and_trained_once(capfd):
    with agent_stage(f"{PLAYERS}:as_told") as play:
        (episode,) = play(lambda _: "So 7", {"how": "repeats"})
    assert "may repeat 100 requests" in episode.agent.fault
    assert [len(each.calls) for each in episode.trajectories] == [1]
    assert "the same request twice" in capfd.readouterr().err


def test_an_agent_that_has_never_worked_is_given_up():
    with agent_stage(f"{PLAYERS}:as_told") as play:
        for _ in range(4):
            play(lambda _: "So 7", {"how": "raises"})
        with pytest.raises(UsageError, match="every episode of 5 .*ZeroDivision.*cut off"):
            play(lambda _: "So 7" * 2000, {"how": "raises"})


@pytest.mark.parametrize("client", ["", "client = openai.OpenAI()"])
def test_each_group_draws_its_own_numbers_from_every_generator(tmp_path, client):
    (tmp_path / "own.py").write_text(
        f"import random, numpy as np, openai\n{client}\nrandom.seed(0)\n"
        "rngs = random, random.Random(1), np.random.default_rng(2), np.random.RandomState(3)\n"
        "def solve():\n"
        "    openai.responses.create(model='any', input='Hi')\n"
        "    return ' '.join(str(each.random()) for each in rngs)\n"
    )
    with agent_stage(f"{tmp_path}/own.py:solve") as play:
        a, b, c, d = (e.agent.answer for g in (0, 1) for e in play(str, {}, {}, group=g))
    assert (a, c) == (b, d) and len(set(f"{a} {c}".split())) == 8


def test_a_program_that_it_starts_has_the_key_which_ends_with_the_episode(tmp_path):
    with agent_stage(f"{PLAYERS}:through_a_program") as play:
        first, second = play(lambda _: "Yes.", {"folder": tmp_path}, {"folder": tmp_path})
        url, key = (tmp_path / "key").read_text().split()
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=url, api_key=key).models.list()
    assert first.agent.answer == "Yes." and first.final_state.reward == second.final_state.reward


@pytest.mark.parametrize(
    ("top", "imports"),
    [("", 1), ("client = openai.OpenAI()", 4), ("log = open(os.devnull)", 4)],
    ids=["plain", "with a client", "with an open file"],
)
def test_a_file_is_run_again_only_if_it_must_be_and_its_libraries_never(tmp_path, top, imports):
    (tmp_path / "own.py").write_text(
        f"import os, sys\nwarm = 'openai' in sys.modules\nimport openai\n{top}\n"
        f"with open({str(tmp_path / 'log')!r}, 'a') as file: print(warm, file=file)\n"
        "def solve():\n"
        "    globals().get('client', openai).responses.create(model='any', input='Hi')\n"
    )
    with agent_stage(f"{tmp_path}/own.py:solve") as play:
        assert [each.agent.answer for each in play(lambda _: "Yes.", {}, {}, {})] == ["Yes."] * 3
    assert (tmp_path / "log").read_text().split() == ["False"] + ["True"] * (imports - 1)


@pytest.mark.slow
def test_256_agents_at_once_lose_no_call(tmp_path):
    with agent_stage(f"{PLAYERS}:in_a_crowd") as play:
        episodes = play(lambda _: "Yes.", *[{"folder": tmp_path, "count": 256}] * 256)
    found = {(e.agent.fault, *(len(each.calls) for each in e.trajectories)) for e in episodes}
    assert found == {("", 2)} and len(episodes) == 256
