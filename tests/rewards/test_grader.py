from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import pytest

from rlexp.data.forms import Forms
from rlexp.data.rows import Row
from rlexp.errors import UsageError
from rlexp.rewards.builtin import BUILT_IN, Attempt
from rlexp.rewards.calling import Submission
from rlexp.rewards.grader import start_grader
from rlexp.rewards.numbers import answer_fault, final_number
from rlexp.run.texts import reward_recipe
from tests.ranks import settings

FILE = Path(__file__).parents[1] / "fixtures" / "rewards.py"


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr("rlexp.rewards.pool._PAUSES", (0, 0, 0))


@contextmanager
def grading(reward, *overrides, **columns):
    config = settings(f"dataset.reward='{reward}'", *overrides)
    row = Row({"prompt": "Q", "answer": "7"} | columns, "rows.jsonl", 3)
    item = Forms(config.dataset).problem(row, needs_answer=True)
    with start_grader(reward_recipe(config), steps=9) as grader:
        yield lambda texts, *sizes, step=100: grader.grade(
            [Submission(item, text, (1,) * len(text)) for text in texts], step, *sizes
        )


def grade(reward, texts, *overrides, per_call=None, group=1, **columns):
    with grading(reward, *overrides, **columns) as grade_texts:
        return grade_texts(texts, per_call, group)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("So 1,234,567.50 in all.", "1234567.5"),
        ("It is 72.", "72"),
        ("3 - 8 = -5", "-5"),
        ("3 - 8 = −5", "-5"),
        ("What is 7-3", "3"),
        ("a loss of -$4", "-4"),
        ("$-4", "-4"),
        ("1,2,3", "3"),
        ("about .5", "0.5"),
        ("wait...5", "5"),
        ("3/4", "0.75"),
        ("1e-05", "0.00001"),
        ("007", "7"),
        ("1{,}000", "1000"),
        ("2 + 2 = 4\n#### -1,000\nQuestion 2", "-1000"),
        ("#### 1. Add\n#### 2. Double it\nThe answer is 14", "14"),
        (r"-\$5", "-5"),
        ("It is –5", "-5"),
        (r"1\,000", "1000"),
        (r"#### \$18 for 3 days", "18"),
        ("72 m^2", "72"),
        ("#### Step one\nSo 12", "12"),
        ("9" * 5000 + " or 2", "2"),
    ],
    ids=lambda value: value[:20],
)
def test_the_final_number(text, expected):
    assert final_number(text) == Fraction(expected)


@pytest.mark.parametrize(
    "answer",
    ["Paris", "1,5", "1.234,50", "1 234", "1'234", "2024-01-05", "3:30", r"\frac{1}{2}", "2^{10}"],
)
def test_an_answer_that_would_be_misread_is_a_fault(answer):
    assert answer_fault(answer)


@pytest.mark.parametrize("answer", ["1,234.5", "-3", "$18", "1/2", "48/2 = 24\n#### 24", " 007 "])
def test_a_plain_answer_is_no_fault(answer):
    assert answer_fault(answer) is None


@pytest.mark.parametrize(
    ("name", "answer", "right", "wrong"),
    [
        ("number", "1.50", "It costs $1.5.", "no idea"),
        ("exact", "007", " 007\n", "7"),
        ("math", r"\frac{1}{2}", r"So \boxed{0.5}", r"So \boxed{2}"),
        ("math", "2 + 2 = 4\n#### 1,000", "The answer is 1000", "The answer is 4"),
        ("regex", "B", "<a>A</a> no, <a> B </a>", "<a>B</a> no, <a>A</a>"),
    ],
)
def test_built_in_rewards(name, answer, right, wrong):
    assert [BUILT_IN[name](Attempt(t, answer, 0, "<a>(.*?)</a>")) for t in (right, wrong)] == [1, 0]


def test_what_defeats_math_verify_scores_0_and_is_counted():
    grades = grade("math", ["$7$", "$9^{9^{9^{9}}}$"])
    assert (grades.rewards, grades.metrics["reward/math/undecided"]) == ([1, 0], 0.5)


def test_a_large_batch_can_go_in_several_calls():
    assert grade(f"number+{FILE}:one", ["1", "7", "3"], per_call=1).rewards == [1, 2, 1]


def test_a_weighted_sum_logs_each_part():
    grades = grade(f"number + 0.5*length + -2*{FILE}:digits", ["7", "a 8b"])
    assert grades.rewards == pytest.approx([1 - 0.5 / 16 - 2, -0.5 * 4 / 16 - 2 / 4])
    parts = [grades.metrics[f"reward/{name}"] for name in ("number", "length", "digits")]
    assert parts == pytest.approx([0.5, -2.5 / 16, 0.625])


def test_an_async_function_gets_trls_keywords_and_the_other_columns():
    assert grade(f"{FILE}:later", ["ab", "c"], level=10).rewards == [112, 111]


def test_conversational_rows_give_messages():
    grades = grade(f"{FILE}:chatty", ["abc"], prompt=[{"role": "user", "content": "Q"}])
    assert grades.rewards == [3]
    assert grades.metrics["reward/chatty/turns"] == 1
    assert grades.extras == [{"role": "assistant"}]


def test_none_means_that_a_reward_does_not_apply():
    grades = grade(f"{FILE}:only_good", ["good", "7"])
    assert (grades.rewards, grades.metrics["reward"], grades.metrics["unscored"]) == (
        [2, None],
        2,
        1,
    )
    assert grade(f"number+{FILE}:only_good", ["good", "7"]).rewards == [2, 1]


BROKEN = {
    "raises": r"raised ZeroDivisionError.*rewards.py, line",
    "hangs": "did not return within 0.5 seconds",
    "dies": "exit status 7",
    "nan": "returned nan",
    "short": "returned 0 values for 1",
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_reward_stops_the_run_with_its_name_and_the_sample(name):
    with pytest.raises(
        UsageError, match=rf"reward {name} .*{BROKEN[name]}.*'bad'.*rows.jsonl, line 3"
    ):
        grade(f"{FILE}:{name}", ["good", "bad"], "dataset.reward_timeout=0.5")


@pytest.mark.parametrize("name", BROKEN)
def test_a_fallback_replaces_only_the_failures_and_is_counted(name):
    options = ("dataset.reward_timeout=0.5", "dataset.reward_fallback=-1")
    grades = grade(f"{FILE}:{name}", ["good", "bad", "good"], *options)
    assert (grades.rewards, grades.metrics["reward_fallbacks"]) == ([1, -1, 1], 1)


def test_a_function_that_fails_only_on_batches_is_still_a_failure():
    with pytest.raises(UsageError, match="returned 1 values for 2"):
        grade(f"{FILE}:one", ["a", "b"])


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("numbr", "Did you mean number"),
        ("number+", "there is no reward ''"),
        ("absent.py:f", "no file absent.py"),
        (f"{FILE}:digit", "Did you mean digits"),
        ("absent_module:f", "No module named"),
        ("regex", "needs dataset.reward_pattern"),
    ],
)
def test_a_reward_that_is_not_there_says_so(reward, message):
    with pytest.raises(UsageError, match=message):
        grade(reward, ["a"])
