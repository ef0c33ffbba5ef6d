import pytest

from rlexp.errors import UsageError
from tests.rewards.grading import FILE, grade


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr("rlexp.rewards.pool._PAUSES", (0, 0, 0))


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


def test_a_reward_can_end_processes_that_it_has_just_forked():
    assert grade(f"{FILE}:ends_children", ["1"], "dataset.reward_timeout=10").rewards == [1]
