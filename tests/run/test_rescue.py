"""Whatever ends a run, its last finished step is saved if the weights are still that step's."""

import os
import signal
import time
from functools import cache

import pytest

from rlexp.checkpoints.folder import saved_steps
from rlexp.errors import RunError, UsageError
from rlexp.rewards.grader import Grader
from rlexp.training.trainer import Trainer
from tests.commands import DIGITS, read_lines, results, send, small, status, train, write_lines


@pytest.fixture(scope="module")
def options(model_folder, tmp_path_factory):
    """Dynamic sampling draws further rows, so a step that fails has moved the data on."""
    rows = [{"prompt": f"Row {n}", "hard": n % 2 == 0} for n in range(40)]
    data = write_lines(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)
    own = ("dataset=file", f"dataset.path={data}", f"{DIGITS}_unless_hard", "dataset.eval_size=4")
    sizes = ("algorithm=dapo", "train.steps=4", "eval.every=2", "sampling.max_new_tokens=6")
    return lambda *more: small(model_folder(), *own, *sizes, *more)


@pytest.fixture(scope="module")
def straight(options, tmp_path_factory):
    @cache
    def run(*overrides):
        train(folder := tmp_path_factory.mktemp("straight"), *options(*overrides))
        return results(folder)

    return run


def while_grading(patch, done, held_out, action):
    """Acts in the second round of grading after `done` steps, or in that step's evaluation."""
    grade, rounds = Grader.grade, []

    def disturbed(self, batch, step, *sizes, **options):
        if step == done and (len(batch) == 4) == held_out:
            rounds.append(None)
            if held_out or len(rounds) == 2:
                action()
        return grade(self, batch, step, *sizes, **options)

    patch.setattr(Grader, "grade", disturbed)


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("done", "held_out", "action", "error"),
    [
        (3, False, fail, ZeroDivisionError),
        (2, True, fail, ZeroDivisionError),
        (4, True, fail, ZeroDivisionError),
        (3, False, send(signal.SIGUSR1, signal.SIGINT), KeyboardInterrupt),
        (2, True, send(signal.SIGTERM), KeyboardInterrupt),
    ],
)
def test_a_step_that_fails_or_is_abandoned_leaves_the_one_before(
    options, straight, tmp_path, monkeypatch, done, held_out, action, error
):
    monkeypatch.setattr("rlexp.run.interrupts._GRACE_SECONDS", 0.5)
    with monkeypatch.context() as patch, pytest.raises(error):
        while_grading(patch, done, held_out, action)
        train(tmp_path, *options())
    assert (status(tmp_path)["step"], saved_steps(tmp_path)[0].name) == (done, f"step_{done}")
    train(tmp_path, f"resume={tmp_path}")
    assert results(tmp_path) == straight()
    assert status(tmp_path)["state"] == "finished"


@pytest.mark.parametrize("is_torn", [False, True])
def test_a_later_update_that_fails_ends_its_step(options, tmp_path, monkeypatch, capsys, is_torn):
    def update(trainer, *arguments, update=Trainer.train_step):
        if trainer.progress.updates < 3:
            return update(trainer, *arguments)
        trainer.is_updating = is_torn
        return fail()

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "train_step", update)
        train(tmp_path, *options("algorithm.updates_per_rollout=2"))
    if is_torn:  # Weights that are half updated are never saved.
        assert saved_steps(tmp_path) == []
        assert "Step 1 could not be saved: the ranks are in the middle" in capsys.readouterr().err
    else:
        assert saved_steps(tmp_path)[0].name == "step_2"
        assert "after 1 of its 2 updates" in capsys.readouterr().err
        metrics = train(tmp_path, f"resume={tmp_path}")
        assert [row["step"] for row in metrics if "validation/reward" in row] == [0, 2, 4]


def test_an_urgent_stop_lets_the_updates_of_a_step_end(options, straight, tmp_path, monkeypatch):
    update, twice = Trainer.train_step, "algorithm.updates_per_rollout=2"

    def interrupted(trainer, *arguments):
        for _ in range(2 * (trainer.progress.updates == 3)):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.25)
        return update(trainer, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train_step", interrupted)
        train(tmp_path, *options(twice))
    assert "validation/reward" not in read_lines(tmp_path / "metrics.jsonl")[2]
    train(tmp_path / "fork", f"resume={tmp_path}")
    assert results(tmp_path / "fork") == straight(twice)


LOSS = """
import os, torch.distributed as dist
def loss(logprobs, advantages, weight_versions):
    last = not dist.is_initialized() or dist.get_rank() == 1
    if last and weight_versions[0] == 2 and os.path.exists({flag!r}):
        raise ValueError("only here")
    return -logprobs * advantages
"""


@pytest.mark.parametrize("layout", ["tp1", "dp2", "pp2"])
def test_a_loss_that_raises_on_one_rank_costs_no_step(model_folder, tmp_path, on_layout):
    (flag := tmp_path / "flag").touch()
    (tmp_path / "mine.py").write_text(LOSS.format(flag=str(flag)))
    loss = f"algorithm.custom_loss={tmp_path}/mine.py:loss"
    options, run = small(model_folder(), loss, "eval.every=0", *on_layout), tmp_path / "run"
    with pytest.raises(UsageError, match="only here"):
        train(run, *options)
    assert saved_steps(run)[0].name == "step_2"
    flag.unlink()
    train(run, f"resume={run}")
    train(tmp_path / "straight", *options)
    assert results(run) == results(tmp_path / "straight")


def test_a_failure_keeps_the_checkpoint_before_its_own(model_folder, tmp_path, monkeypatch):
    norm = Trainer._loss_and_faults
    monkeypatch.setattr(
        Trainer,
        "_loss_and_faults",
        lambda t, result: [float("nan"), 0] if t.progress.updates == 3 else norm(t, result),
    )
    sizes = ("train.steps=9", "checkpoint.every=2", "checkpoint.keep=1")
    with pytest.raises(RunError, match="not finite"):
        train(tmp_path, *small(model_folder(), *sizes, "train.max_skipped_updates=0"))
    assert [path.name for path in saved_steps(tmp_path)] == ["step_3", "step_2"]
    monkeypatch.undo()
    assert train(tmp_path, f"resume={tmp_path}", "train.steps=4")[-1]["train/skipped_updates"] == 0
