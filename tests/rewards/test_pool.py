import os
import signal
import threading
import time
from contextlib import suppress

import psutil
import pytest

from rlexp.errors import UsageError
from tests.rewards.grading import FILE, grade, grading

TEXTS = [f"{n * 7 % 24:02}" for n in range(24)]


def test_a_function_gets_the_whole_batch_unless_there_are_workers():
    whole = grade(f"{FILE}:rank_in_call", TEXTS, group=4)
    assert whole.rewards == list(map(int, TEXTS))
    pieces = grade(f"{FILE}:sleepy", TEXTS + ["a"] * 24, per_call=4)
    assert pieces.rewards == [1] * 24 + [0] * 24
    groups = [TEXTS[start : start + 4] for start in range(0, 24, 4)]
    for workers in (1, 3):
        found = grade(f"{FILE}:rank_in_call", TEXTS, f"dataset.reward_workers={workers}", group=4)
        assert found.rewards == [sorted(group).index(text) for group in groups for text in group]
        assert found.metrics["reward/rank_in_call/size"] == 4


@pytest.mark.parametrize(("workers", "group"), [("null", 4), ("1", 4), ("1", 24)])
def test_no_size_of_batch_or_group_passes_the_time_limit(capsys, workers, group):
    options = ("dataset.reward_timeout=0.3", f"dataset.reward_workers={workers}")
    grades = grade(f"{FILE}:sleepy", TEXTS, *options, "dataset.reward_fallback=-1", group=group)
    assert (grades.rewards, grades.metrics["reward_fallbacks"]) == ([1] * 24, 0)
    assert ("dataset.reward_workers=N" in capsys.readouterr().err) == (workers == "null")


@pytest.mark.slow
def test_eight_workers_grade_six_times_as_fast_as_one_can():
    with grading(f"{FILE}:sleepy", "dataset.reward_workers=8") as grade_texts:
        grade_texts(["1"] * 512, None, 16)  # This starts the processes.
        start = time.perf_counter()
        grades = grade_texts(["1"] * 2048, None, 16)
    assert time.perf_counter() - start < 2048 * 0.02 / 6
    assert grades.rewards == [1] * 2048


def test_built_in_rewards_are_shared_out_beside_a_function_that_is_not():
    texts = [str(n % 9) for n in range(1000)]
    grades = grade(f"number+0*{FILE}:rank_in_call", texts, group=8)
    assert grades.rewards == [float(text == "7") for text in texts]
    assert grades.metrics["reward/rank_in_call/size"] == 1000


@pytest.mark.parametrize("how", ["raises", "dies"])
def test_a_passing_failure_changes_no_reward(tmp_path, capsys, how):
    grades = grade(f"{FILE}:flaky", TEXTS, how=how, marks=str(tmp_path))
    assert grades.rewards == list(map(int, TEXTS))
    assert "It passed when it was called again" in capsys.readouterr().err


def test_grades_from_subprocesses_that_a_scheduler_has_signalled_are_not_used(tmp_path):
    earlier = set(psutil.Process().children(recursive=True))

    def terminate_all():
        while not (tmp_path / "started").exists():
            time.sleep(0.01)
        for process in psutil.Process().children(recursive=True):
            if process not in earlier:
                with suppress(psutil.NoSuchProcess):  # It may have ended with its parent.
                    process.terminate()

    threading.Thread(target=terminate_all, daemon=True).start()
    assert grade(f"{FILE}:by_subprocess", ["a"], marks=str(tmp_path)).rewards == [1]

    with grading(f"{FILE}:by_helpers", "dataset.reward_fallback=0") as grade_texts:
        grade_texts(["abc"])
        terminate_all()
        time.sleep(0.1)
        assert grade_texts(["abc"]).rewards == [3]


def test_a_rewards_subprocesses_end_with_the_grader(tmp_path, monkeypatch):
    monkeypatch.setenv("PAUSE", str(tmp_path))
    with grading(f"{FILE}:digits_with_a_helper") as grade_texts:
        grade_texts(["1"])
        (helper,) = (p for p in psutil.Process().children(recursive=True) if p.name() == "sleep")
    assert not helper.is_running()


def test_fallbacks_stop_a_run_once_they_are_most_of_its_rewards():
    with grading(f"{FILE}:raises", "dataset.reward_fallback=0") as grade_texts:
        grade_texts(["bad"] * 2)  # The run was resumed at this step.
        with pytest.raises(UsageError, match="ZeroDivisionError.*67% would get"):
            grade_texts(["bad"] * 2)
    with (
        grading(f"{FILE}:raises", "dataset.reward_fallback=0") as grade_texts,
        pytest.raises(UsageError, match="100% would get"),
    ):
        grade_texts(["bad"], step=0)


def test_a_fallback_leaves_the_others_to_be_compared_with_each_other():
    grades = grade(f"{FILE}:rank_unless_bad", ["c", "bad", "a", "b"], "dataset.reward_fallback=-1")
    assert grades.rewards == [2, -1, 0, 1]


def test_a_hang_in_a_large_call_is_noticed_by_the_pace_of_earlier_ones():
    with grading(f"{FILE}:hangs", "dataset.reward_timeout=0.5") as grade_texts:
        grade_texts(["good"] * 400)
        start = time.monotonic()
        with pytest.raises(UsageError, match="did not return.*'bad'"):
            grade_texts(["bad"] + ["good"] * 399)
    assert time.monotonic() - start < 400 * 0.5 / 10


def test_a_restarted_worker_runs_the_code_that_the_run_began_with(tmp_path):
    reward = "import os\ndef f(completions, **_):\n    import helper\n"
    reward += "    return [os._exit(1) if c == 'die' else helper.X + {} for c in completions]\n"
    (tmp_path / "r.py").write_text(reward.format(10))
    (tmp_path / "helper.py").write_text("X = 1")
    with grading(f"{tmp_path}/r.py:f", "dataset.reward_fallback=0") as grade_texts:
        (tmp_path / "r.py").write_text(reward.format(20))
        (tmp_path / "helper.py").write_text("X = 2")
        assert grade_texts(["a", "die", "b"]).rewards == [11, 0, 11]


def test_a_process_that_was_signalled_while_idle_is_replaced_before_it_grades(tmp_path):
    (tmp_path / "own.py").write_text(
        "import os\ndef pid(completions, **_):\n"
        f"    print(os.getpid(), file=open({str(tmp_path / 'calls')!r}, 'a'), flush=True)\n"
        "    return [os.getpid()]\n"
    )
    with grading(f"{tmp_path}/own.py:pid") as grade_texts:
        (first,) = grade_texts(["a"]).rewards
        os.kill(int(first), signal.SIGTERM)
        (second,) = grade_texts(["a"]).rewards
    assert first != second
    assert list(map(int, (tmp_path / "calls").read_text().split())) == [first, second]
