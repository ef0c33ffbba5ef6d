"""Training goes on while a checkpoint is on its way to the disk."""

import errno
import os
import signal
import threading

import pytest

from rlexp.checkpoints.folder import saved_steps
from rlexp.errors import RunError
from rlexp.training.trainer import Trainer
from tests.commands import results, send, small, status, train

OPTIONS = ("algorithm=sft", "train.steps=6", "eval.every=0", "checkpoint.every=3")


def before_update(patch, number, action):
    update = Trainer.train_step

    def acting(trainer, *arguments):
        if trainer.progress.updates + 1 == number:
            action()
        return update(trainer, *arguments)

    patch.setattr(Trainer, "train_step", acting)


def hold_disk(patch, outcome=lambda: None):
    """Returns an event before which no checkpoint reaches the disk. `outcome` may then raise."""
    free = threading.Event()

    def fsync(descriptor):
        if "/checkpoints/" in os.readlink(f"/proc/self/fd/{descriptor}"):
            assert free.wait(60), "Training has waited for the disk."
            outcome()

    patch.setattr(os, "fsync", fsync)
    return free


def test_a_slow_disk_holds_up_no_step_and_gets_the_steps_own_weights(
    model_folder, tmp_path, monkeypatch
):
    options, run, seen = small(model_folder(), *OPTIONS), tmp_path / "run", []
    with monkeypatch.context() as patch:
        free = hold_disk(patch)
        before_update(patch, 6, lambda: (seen.append(saved_steps(run)), free.set()))
        train(run, *options)
    assert seen == [[]]
    assert sorted(os.listdir(run / "checkpoints")) == ["step_3", "step_6"]
    train(tmp_path / "fork", f"resume={run}/checkpoints/step_3")
    assert results(tmp_path / "fork") == results(run)


def test_a_disk_that_fails_later_stops_the_run_and_the_newest_step_is_tried(
    model_folder, tmp_path, monkeypatch
):
    faults = [OSError(errno.EIO, "Input/output error")]

    def fail_once():
        if faults:
            raise faults.pop()

    before_update(monkeypatch, 6, hold_disk(monkeypatch, fail_once).set)
    with pytest.raises(RunError, match=r"checkpoint of step 3 could not be written.*Input/output"):
        train(tmp_path, *small(model_folder(), *OPTIONS))
    assert os.listdir(tmp_path / "checkpoints") == ["step_6"]
    assert status(tmp_path)["state"] == "failed"


def test_a_run_that_fails_first_finishes_the_save_that_it_began(
    model_folder, tmp_path, monkeypatch
):
    free = hold_disk(monkeypatch)
    before_update(monkeypatch, 4, lambda: (threading.Timer(0.5, free.set).start(), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, *small(model_folder(), *OPTIONS))
    assert os.listdir(tmp_path / "checkpoints") == ["step_3"]


def test_a_third_ctrl_c_gives_up_a_save_that_is_under_way(model_folder, tmp_path, monkeypatch):
    free, earlier = hold_disk(monkeypatch), set(threading.enumerate())
    before_update(monkeypatch, 4, send(*[signal.SIGINT] * 3))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, *small(model_folder(), *OPTIONS))
    free.set()
    for thread in set(threading.enumerate()) - earlier:
        if thread.name.startswith("lane"):
            thread.join()
    assert os.listdir(tmp_path / "checkpoints") == []
