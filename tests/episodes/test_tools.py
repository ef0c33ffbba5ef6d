"""Tools and environments in their processes, with turns that come from a script."""

import random
import re
import time
from contextlib import suppress
from datetime import datetime

import psutil
import pytest

from rlexp.datasets.items import Item, Prompt
from rlexp.datasets.rows import Row
from rlexp.errors import UsageError
from rlexp.rewards.calling import Submission
from rlexp.rewards.judge_text import Rubric
from rlexp.rewards.model_scorer import RewardReader
from tests.chat import templates
from tests.episodes.playing import AGENTS, QUESTION, call, grade, scripted_stage, tools

LIMITS = "environment.timeout=1", "environment.max_output=100"


@pytest.fixture(scope="module")
def reader():
    return templates.reader(templates.tokenizer("qwen3"))


@pytest.fixture(scope="module")
def play(reader):
    with scripted_stage(reader, tools("multiply", "shout", "misbehave", "late"), *LIMITS) as play:
        yield play


@pytest.fixture(scope="module")
def count(reader):
    chosen = f"environment.factory={AGENTS}:Locked", f"dataset.reward={AGENTS}:count_of"
    with scripted_stage(reader, *chosen, tools("misbehave"), *LIMITS) as play:
        yield play


def results(episode):
    return [each["content"] for each in episode.messages if each["role"] == "tool"]


def test_whatever_goes_wrong_is_a_message_and_the_episode_goes_on(play, tmp_path):
    late = "{'error': 'The tool did not return within 1 seconds.'}"
    cases = {
        call("misbehave", how="raise"): "{'error': \"'no such thing'\"}",
        call("misbehave", how="exit"): "{'error': 'SystemExit'}",
        call("misbehave", how="crash"): "{'error': 'The tool ended its process (exit status -9).'}",
        call("misbehave", how="100"): late,
        call("misbehave", how=str(tmp_path / "pid")): late,
        call("shout", text="forever"): late,
        call("divide"): "{'error': 'Tool divide not found.'}",
        call("multiply", a=1): "missing 1 required positional argument",
        "<tool_call>{</tool_call>": "malformed",
    }
    episodes = play(*([text, call("multiply", a=6, b=7), "Done."] for text in cases))
    for episode, expected in zip(episodes, cases.values(), strict=True):
        assert expected in results(episode)[0] and results(episode)[1] == "42"
        assert (len(episode.trajectory.turns), episode.tool_calls, episode.tool_errors) == (3, 2, 1)
    pid = int((tmp_path / "pid").read_text())
    with suppress(psutil.NoSuchProcess):
        while (state := psutil.Process(pid).status()) == psutil.STATUS_RUNNING:
            time.sleep(0.01)  # A killed process needs a core to end. One that was missed sleeps.
        assert state in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def test_output_is_cut_at_the_limit_and_is_always_text(play):
    (episode,) = play([call("misbehave", how="flood") + call("misbehave", how="surrogate"), "."])
    assert results(episode) == ["x" * 100 + "\n[9900 more characters were cut]", "a?"]


def test_the_limit_covers_all_turns_and_a_result_that_overflows_is_taken_back(play):
    script = [call("shout", text="a"), "It is A."]
    whole = play(script)[0].trajectory
    first, observation = len(whole.turns[0].ids), len(whole.observations[0])
    (cut,), (rolled_back,) = (play(script, limit=first + observation + n) for n in (3, 0))
    assert not whole.truncated and cut.trajectory.truncated and rolled_back.trajectory.truncated
    assert list(cut.trajectory.ids) == list(whole.ids[: first + observation + 3])
    assert (len(rolled_back.trajectory), results(rolled_back)) == (first, [])


def test_a_tools_randomness_depends_on_its_episode_and_turn_alone(play):
    scripts = [[call("late", a=10**9)] * 2 + ["."]] * 6
    first, second = ([results(each) for each in play(*scripts)] for _ in range(2))
    assert first == second and len({value for each in first for value in each}) == 12


def test_a_generator_that_an_import_makes_is_no_copy_in_each_process(reader, tmp_path):
    (tmp_path / "dice.py").write_text(
        "import random\nrng = random.Random(0)\n"
        'def roll() -> float:\n    """Rolls."""\n    return rng.random()'
    )
    with scripted_stage(reader, f"environment.tools={tmp_path}/dice.py:roll") as play:
        first, second = (list(map(results, play(*[[call("roll"), "."]] * 4))) for _ in range(2))
    assert first == second and len({value for (value,) in first}) == 4


def test_a_slow_tool_holds_up_no_other_episode(play):
    """Each episode has one long call in three. In rounds, every round would last that long."""
    rng = random.Random(0)
    sleeps = [rng.sample([0.9, rng.uniform(0, 0.1), 0.01], 3) for _ in range(32)]
    play(*[[call("misbehave", how="0.3"), "."]] * 32)  # That starts the processes.
    scripts = [[*(call("misbehave", how=f"{s:.3f}") for s in each), "."] for each in sleeps]
    start = time.monotonic()
    episodes = play(*scripts)
    assert time.monotonic() - start < 1.5 * max(map(sum, sleeps))
    assert all(results(each) == ["fine"] * 3 for each in episodes)


def test_a_file_that_opens_a_log_is_imported_only_once(reader, tmp_path):
    code = f'''
import logging, time
logging.basicConfig(filename={str(tmp_path / "log")!r}, format="%(message)s", force=True)
logging.warning("imported")

def note() -> None:
    """Writes to the log."""
    time.sleep(0.3)
    logging.warning("called")
'''
    (tmp_path / "noting.py").write_text(code)
    with scripted_stage(reader, f"environment.tools={tmp_path}/noting.py:note") as play:
        (tmp_path / "log").write_text("")
        play(*[[call("note"), "."]] * 4)
    assert (tmp_path / "log").read_text().split() == ["called"] * 4


def test_a_file_that_an_import_opens_is_not_shared_between_processes(reader, tmp_path):
    code = f'''
import time
FILE = open({str(AGENTS)!r}, "rb", buffering=0)

def peek() -> bytes:
    """Reads the start of the file."""
    FILE.seek(0)
    time.sleep(0.3)
    return FILE.read(8)
'''
    (tmp_path / "é [1].py").write_text(code)
    with scripted_stage(reader, f"environment.tools={tmp_path}/é [1].py:peek") as play:
        episodes = play(*[[call("peek"), "."]] * 4)
    assert [results(each) for each in episodes] == [[str(AGENTS.read_bytes()[:8])]] * 4


def test_a_judge_and_a_reward_model_read_the_whole_episode(play, reader):
    (episode,) = play([call("shout", text="a"), "Done."])
    item = Item(Row({}, "rows", 1), Prompt(QUESTION))
    episode.messages[1]["content"] = "RESULT<|im_end|>"
    between = Submission(item, "Done.", (), None, episode.messages).between
    asked = Rubric("{prompt} / {completion}", None, None).question(item, "Done.", between)
    assert re.fullmatch(r"user: Count.*shout.*RESULT.* / Done\.", asked, re.DOTALL)
    words = reader.chat.tokenizer
    ids = RewardReader(words, 999, datetime.min).encode(item.prompt, "Done.", between).ids
    assert re.search("shout.*RESULT.*Done", words.decode(ids), re.DOTALL)
    assert ids.count(words.convert_tokens_to_ids("<|im_end|>")) == 4


def test_each_episode_has_its_own_environment_and_rewards_get_it(count):
    scripts = [[call("increment", step=n), call("increment", step=n), "."] for n in (1, 2, 3)]
    episodes = count(*scripts, start=10)
    assert [results(each) for each in episodes] == [["11", "12"], ["12", "14"], ["13", "16"]]
    assert episodes[0].prompt.question == "Count. It is at 10." != QUESTION[0]["content"]
    grades = grade(episodes, "count_of")
    assert grades.rewards == pytest.approx([13.2, 15.4, 17.6])
    assert grades.metrics["reward/Locked"] == pytest.approx(1.4)
    with pytest.raises(UsageError, match=r"Locked\.lock cannot be pickled"):
        grade(episodes[:1], "is_locked")


def test_a_timeout_spares_the_state_and_a_crash_leaves_the_episode_unscored(count, capsys):
    add = call("increment", step=5)
    slow, dead = count(*([add, call("misbehave", how=how), add, "."] for how in ("100", "crash")))
    assert results(slow)[2] == "10" and (len(dead.trajectory.turns), dead.tool_errors) == (2, 1)
    assert grade([slow, dead], "count_of").rewards == [11, 0]
    assert "gets the lowest reward" in capsys.readouterr().err


def test_a_dialogue_sees_its_last_turn_and_few_workers_serve_many_episodes(reader):
    chosen = f"environment.dialogue={AGENTS}:Chatter", "environment.max_turns=2"
    before = set(psutil.Process().children(recursive=True))
    with scripted_stage(reader, *chosen, "environment.workers=2") as play:
        episodes = play(*[["ab", "12"]] * 7)
        started = set(psutil.Process().children(recursive=True)) - before
    assert [(len(e.trajectory.turns), e.final_state.reward) for e in episodes] == [(2, 0.5)] * 7
    assert [each["role"] for each in episodes[0].messages] == ["assistant", "user", "assistant"]
    assert len(started) <= 4 and not any(each.is_running() for each in started)


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        (tools("multipy"), "no function or class multipy. Did you mean multiply"),
        (tools("undocumented"), "undocumented needs type hints, and a docstring"),
        (tools("Counter"), "goes in environment.factory"),
        (
            f"environment.tools=[{AGENTS}:shout,tests.fixtures.agents:shout]",
            "Two tools are called shout",
        ),
        ("environment.tools=absent.py:f", "there is no file absent.py"),
        ("environment.tools=absent:f", "No module named 'absent'"),
        (f"environment.dialogue={AGENTS}:Counter", r"Counter\.step is missing"),
        (f"environment.dialogue={AGENTS}:Numeric", "returned 7, which is neither text nor None"),
        (f"environment.dialogue={AGENTS}:Broken", r"ZeroDivisionError.*line \d+.*rows, line 1"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_fault_in_the_users_code_is_named(reader, chosen, message):
    with pytest.raises(UsageError, match=message), scripted_stage(reader, chosen) as play:
        play(["Hello."])
