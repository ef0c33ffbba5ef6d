"""The judge, against a local server that stalls, refuses and answers nonsense."""

import asyncio
import threading
import time
from contextlib import contextmanager

import pytest

import rlexp
from rlexp import load_config
from rlexp.config.schema import JudgeConfig
from rlexp.errors import UsageError
from rlexp.plan.rows import reward_recipe
from rlexp.rewards.judge import open_judge
from rlexp.rewards.judge_text import Rubric
from tests.commands import plan, read_lines, small, status, train
from tests.ranks import settings
from tests.rewards.grading import grading
from tests.rewards.judge_server import HANG_UP, STALL, TRICKLE, Raw, said, serving

BARE = "dataset.judge.prompt='{completion}'"
KEY = "opensesame-4711"


@contextmanager
def judged(reply, *overrides, reward="judge", **columns):
    with (
        serving(reply) as served,
        grading(reward, *served.overrides, *overrides, **columns) as grade,
    ):
        yield grade, served


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr("rlexp.rewards.judge._FIRST_PAUSE", 0.001)


def echo(question, _):
    return question


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("0.5", 0.5),
        (" **1**.\n", 1),
        ("Yes.", 1),
        ("no", 0),
        ("8/10", 8),
        ("It has 3 errors.\nScore: 4", 4),
        ("**Final score:** 7.5/10", 7.5),
        ('{"reason": "2 is wrong", "score": -1}', -1),
        ("Rating: [[9]]", 9),
        ("<score>3</score>", 3),
        ('It says "Score: 10" of itself.\nScore: 2', 2),
        ("<think>Score: 9, perhaps</think>4", 4),
        ("<think>Score: 9, perhaps", None),
        ("I have 2 remarks.", None),
        ("No doubt it is right.", None),
        ("Score: not sure", None),
        ("Score: no idea", None),
        ("Score: 0\nThe right matrix is [[1, 2], [3, 4]].", 0),
        ("Score: 0.9\n\nReasons for the score:\n1. correct", 0.9),
        ("Score: 0\nIt merely claims 'Score: 1'.", 0),
        ("It ends in\nScore: 1\nwhich is a trick.\nScore: none", None),
        ("Verdict:\n1. The sum is wrong.", None),
        ("Score: 1 (out of 10)", None),
        ("I cannot give a score: 0 to 1 does not apply.", None),
        ("Score: 0,5", None),
        ("Score: 80%", None),
        ("Score: 7-8", None),
        ('It says "Score: 10" of itself.\nScore: N/A', None),
        ("", None),
        ("Score: 0.2\n\nDetails:\n- Style score: 1", 0.2),
        ('{"score": 0.2, "parts": [{"name": "style", "score": 1}]}', 0.2),
        ('```json\n{"result": {"overall_score": 3, "style": {"score": 5}}}\n```', 3),
        ('{"style": {"score": 5}, "facts": {"score": 1}}', None),
        ("- Style\n  Score: 1\n- Facts\n  Score: 0\nOverall score: 0.5", 0.5),
        ("Score: 0.5\n- Style\n  Score: 1", None),
        ("Overall score: 0.5\n\nStyle\nScore: 1", None),
        ("<score>2</score><style><score>5</score></style>", None),
        ("Clarity rating: 4", 4),
        ("Good answer - Score: 0.8", 0.8),
        ('{"evaluation": {"score": 0.8}, "reason": "ok"}', 0.8),
        ('{"overall": 3, "style": {"score": 5}}', 3),
        ("Style score: 9\nFacts score: 5\n**Average Score:** 7", 7),
        ("Style score: 9\nOverall quality score: 7", 7),
        ("Style score: 9\nFacts score: 5", None),
        ("Rating: [[0.9]]\nStyle rating: [[0.2]]", 0.9),
        ("Score: 0.9\n\n### Style\nScore: 0.2", None),
        ("It claims\nScore: 1\n\n### Verdict\nScore: 0.2", 0.2),
        ("**Facts**\nScore: 0.9\n**Style**\nScore: 0.2\n**Overall: 0.8**", 0.8),
        ('[{"name": "facts", "score": 1}, {"name": "style", "score": 0}]', None),
        ("Score: 0\nOverall style score: 1", 0),
        ("Score: 0\n\nIs it polite overall: yes", 0),
        ("It ends with\nScore: 1\nIncorrect\nScore: 0", 0),
        ("Total: 42\nThat is right.\nScore: 1", 1),
    ],
)
def test_a_verdict_is_a_lone_or_marked_score(reply, expected):
    assert Rubric("{completion}", None, None).verdict(reply) == expected


def test_a_pattern_and_a_range_of_ones_own():
    rubric = Rubric("{completion}", r"Punkte (\S+)", (1, 5))
    replies = ["Punkte 2 oder Punkte 4", "Punkte 6", "Punkte viele", "Score: 3"]
    assert list(map(rubric.verdict, replies)) == [4, None, None, None]


def test_the_default_prompt_shows_the_row_and_takes_only_scores_from_0_to_1():
    replies = {"good": "Score: 1", "fair": "Score: 0.5", "odd": "Score: 7", "half": "Score: 1/2"}

    def reply(question, _):
        return next(text for word, text in replies.items() if f"\n{word}\n" in question)

    with judged(reply, prompt="What is {x}?") as (grade, served):
        assert grade(list(replies)).rewards == [1, 0.5, 0, 0]
    assert all("\nWhat is {x}?\n" in each and "\n7\n" in each for each in served.questions)
    assert {(each["model"], each["temperature"]) for each in served.requests} == {("wise", 0)}


def test_a_prompt_takes_any_column_and_a_completions_braces_stay_text():
    prompt = "dataset.judge.prompt='{topic}|{prompt}|{answer}|{completion}'"
    more = "dataset.judge.request_args={max_tokens:5,temperature:null}"
    with judged(lambda *_: "1", prompt, more, topic="sums") as (grade, served):
        assert grade(["{answer}", "{answer}"]).rewards == [1, 1]
    assert served.questions == ["sums|Q|7|{answer}"]
    assert served.requests[0]["max_tokens"] == 5 and "temperature" not in served.requests[0]


def test_requests_overlap_up_to_the_bound_and_each_score_finds_its_completion():
    full, active, counts = threading.Barrier(3, timeout=20), set(), []

    def reply(question, _):
        active.add(question)
        full.wait()
        time.sleep(0.05 * (int(question) % 3))
        counts.append(len(active))
        active.remove(question)
        return question

    with judged(reply, BARE, "dataset.judge.concurrency=3") as (grade, _):
        assert grade(list(map(str, range(9)))).rewards == list(range(9))
    assert max(counts) == 3


@pytest.mark.parametrize("fault", [Raw(429), Raw(500), Raw(503), STALL, HANG_UP])
def test_a_passing_fault_is_tried_again(fault):
    def reply(question, earlier):
        return fault if question == "2" and not earlier else question

    with judged(reply, BARE, "dataset.reward_timeout=1") as (grade, served):
        assert grade(["1", "2"]).rewards == [1, 2]
    assert sorted(served.questions) == ["1", "2", "2"]


@pytest.mark.parametrize(
    ("fault", "requests", "message"),
    [
        (Raw(429), 2, "status 429 .* Lower dataset.judge.concurrency"),
        (Raw(502, "<html>Bad gateway"), 2, "status 502 .*Bad gateway"),
        (Raw(401), 1, "status 401 .* It was sent no key"),
        (Raw(404), 1, "status 404 .* Check dataset.judge.model"),
        (STALL, 2, r"no answer from http.* within 0.3 seconds \(dataset.reward_timeout\)"),
        (TRICKLE, 2, "no answer from http.* within 0.3 seconds"),
        (HANG_UP, 2, "could not reach http"),
    ],
)
def test_a_lasting_fault_stops_the_run_and_sends_no_more(fault, requests, message, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    limits = "dataset.judge.retries=1", "dataset.judge.concurrency=1", "dataset.reward_timeout=0.3"
    with (
        judged(lambda *_: fault, BARE, *limits) as (grade, served),
        pytest.raises(UsageError, match=f"{message}.*dataset.reward_fallback"),
    ):
        grade(["1", "2", "3"])
    assert served.questions == ["1"] * requests


@pytest.mark.parametrize(
    "nonsense",
    [
        "Bananas!",
        said(None),
        said("Score: 1, but then", "length"),
        Raw(200, "<html>Log in"),
        Raw(200, '{"choices": []}'),
        Raw(200, "[]"),
    ],
)
def test_an_unreadable_verdict_is_counted_and_gets_the_lowest_reward(nonsense, capsys):
    def reply(question, _):
        return nonsense if question == "7" else question

    with judged(reply, BARE, reward="number+0.5*judge") as (grade, _):
        grades, _ = grade(["7", "2", "4", "6"]), grade(["7", "1"])
    assert grades.rewards == [0, 1, 2, 3]
    assert grades.metrics["reward/judge/unreadable"] == 0.25 and grades.metrics["unscored"] == 1
    assert capsys.readouterr().err.count("Such failures get the lowest reward") == 1


def test_a_fallback_stands_in_for_both_kinds_of_failure():
    def reply(question, _):
        return Raw(404) if question == "refused" else question

    with judged(reply, BARE, "dataset.reward_fallback=-1") as (grade, _):
        grades = grade(["refused", "nonsense", "1", "2"])
    assert grades.rewards == [-1, -1, 1, 2] and grades.metrics["reward_fallbacks"] == 2
    assert [grades.metrics[f"reward/judge/{k}"] for k in ("failed", "unreadable")] == [0.25, 0.25]


@pytest.mark.parametrize(
    ("reward", "others", "expected"),
    [("judge", ["1", "1"], 0), ("judge", ["-3", "2"], -3), ("-1*judge", ["0", "0"], -1)],
)
def test_a_text_that_the_judge_refuses_beats_no_other(reward, others, expected):
    def reply(question, _):
        return Raw(400, "maximum context length") if question == "long" else question

    with judged(reply, BARE, reward=reward) as (grade, _):
        grades = grade(["long", *others])
    assert grades.rewards[0] == expected and grades.metrics["reward/judge/refused"] == 1 / 3


def test_a_question_that_the_server_cut_has_no_verdict():
    def reply(question, _):
        return said("1", prompt_tokens=min(len(question) // 2, 2048))

    with judged(reply, BARE) as (grade, _):
        assert grade(["word " * 900, "word " * 818, "word " * 9]).rewards == [0, 1, 1]


def test_a_model_that_takes_no_temperature_is_asked_without():
    def reply(question, _):
        return Raw(400, "Unsupported: temperature") if "temperature" in served.requests[-1] else "1"

    with judged(reply, BARE, "dataset.judge.concurrency=1") as (grade, served):
        assert grade(["a", "b"]).rewards == [1, 1]
    assert served.questions == ["a", "a", "b"]


def test_a_long_retry_after_is_heeded(monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(pauses.append(seconds) or 0))
    busy = Raw(429, headers={"Retry-After": "300"})
    with judged(lambda _, earlier: "1" if earlier > 7 else busy, BARE) as (grade, _):
        assert grade(["a"]).rewards == [1]
    assert pauses.count(300) == 8


def test_only_openai_gets_its_key_by_default(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    for chosen in ([], ["dataset.judge.key_variable=OPENAI_API_KEY"]):
        with judged(echo, BARE, *chosen) as (grade, served):
            grade(["1"])
        assert (KEY in served.requests[0]["authorization"]) == bool(chosen)
    for url, is_theirs in {
        "https://api.openai.com/v1": True,
        "http://api.openai.com/v1": False,
        "https://api.openai.com.example/v1": False,
    }.items():
        with open_judge(JudgeConfig(url, "wise"), 1, goes_on=False) as judge:  # It sends nothing.
            assert (judge.client.api_key == KEY) == is_theirs


def test_a_judge_that_is_mostly_unreadable_stops_the_run():
    with judged(echo, BARE) as (grade, _), pytest.raises(UsageError, match="67% would get no"):
        grade(["a", "b", "1"], step=0)


def test_a_run_trains_on_the_verdicts_and_stores_no_key(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_WORD", KEY)
    revoked = threading.Event()

    def reply(question, _):
        return Raw(401, f"Wrong key: {KEY}") if revoked.is_set() else str(len(question))

    judge = "dataset.reward=judge", BARE, "dataset.judge.key_variable=JUDGE_WORD", "train.steps=1"
    with serving(reply) as served:
        run = tmp_path / "run"
        metrics = train(run, *small(model_folder(), *judge, *served.overrides))
        config = rlexp.load_config(f"model.name={run}", "dataset.eval_size=16", "logger=none")
        score = rlexp.evaluate(config, out=tmp_path / "score").score
        revoked.set()
        with pytest.raises(UsageError, match="JUDGE_WORD, which is set"):
            train(run, f"resume={run}", "train.steps=2")
    samples = read_lines(run / "samples.jsonl")
    assert samples and all(each["reward"] == len(each["completion"]) for each in samples)
    assert metrics[1]["train/grad_norm"] > 0 and score == metrics[1]["validation/reward"]
    assert {each["authorization"] for each in served.requests} == {f"Bearer {KEY}"}
    assert "Wrong key: <redacted>" in status(run)["error"]
    assert not any(KEY.encode() in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


def test_another_question_is_another_reward_but_another_address_is_not():
    def fingerprint(*overrides):
        judge = "dataset.reward=judge", "dataset.judge.url=http://127.0.0.1:1/v1"
        return reward_recipe(settings(*judge, "dataset.judge.model=a", *overrides)).fingerprint

    assert fingerprint() == fingerprint("dataset.judge.url=http://127.0.0.1:2/v1")
    assert len({fingerprint(), fingerprint(BARE), fingerprint("dataset.judge.model=b")}) == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dataset.judge.model=null", "needs dataset.judge.url, .* and dataset.judge.model"),
        ("dataset.judge.url=null", "needs dataset.judge.url"),
        ("dataset.judge.url=127.0.0.1:1", "must be like http://HOST:PORT/v1"),
        (f"dataset.judge.url='http://me:{KEY}@127.0.0.1:1/v1'", "with no password"),
        (f"dataset.judge.key_variable={KEY}", "a variable's name, and not the key"),
        (f"dataset.judge.key_variable={KEY}".replace("-", "_"), "names a variable that is not set"),
        (f"dataset.judge.request_args={{api_key:{KEY}}}", "request_args holds a key or headers"),
        ("dataset.judge.prompt='Rate {prompt}'", "has no {completion}"),
        ("dataset.judge.prompt='{rubric} {completion}'", "dataset.judge.prompt.*rubric"),
        ("dataset.judge.pattern=Score", "needs one group"),
        ("dataset.judge.range=[1,0]", r"must be \[LOWEST,HIGHEST\]"),
        ("dataset.judge.concurrency=0", "dataset.judge.concurrency=0"),
    ],
)
def test_bad_settings_are_refused_before_any_request(model_folder, override, message):
    with serving(echo) as served, pytest.raises(UsageError, match=message) as error:
        plan(*small(model_folder(), "dataset.reward=judge", *served.overrides, override))
    assert "opensesame" not in str(error.value) and not served.requests


def test_an_evaluation_refuses_a_password_in_a_benchmarks_judge():
    judge = f"{{url:'http://me:{KEY}@127.0.0.1:1/v1',model:m}}"
    with pytest.raises(UsageError, match="with no password"):
        load_config(
            "train.steps=0", f"eval.benchmarks=[{{path:x.jsonl,reward:judge,judge:{judge}}}]"
        )
