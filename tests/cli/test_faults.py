"""Signals, dead and hung ranks, and a full disk, done to the real command."""

import os
import signal
import subprocess
import sys
import time

import pytest

from rlexp.checkpoints.folder import read_checkpoint, saved_steps
from rlexp.report.runs import read_runs
from tests.commands import (
    DIGITS,
    at_gates,
    can_mount,
    command,
    own_disk,
    read_lines,
    results,
    rlexp,
    small,
    status,
    to_last_rank,
    train,
    watch,
)

PAUSING = f"{DIGITS}_then_pause"


@pytest.fixture
def disturbed(model_folder, tmp_path, monkeypatch):
    """Runs rlexp, and calls each action with its process in the middle of the action's step."""
    gates = tmp_path / "gates"
    gates.mkdir()
    monkeypatch.setenv("PAUSE", str(gates))

    def run(actions, *overrides):
        arguments = small(model_folder(), PAUSING, "eval.every=0", "train.steps=5", *overrides)
        result = watch(arguments, tmp_path / "log", at_gates(gates, actions))
        assert (actions, result.left) == ({}, []), result.output
        assert "Traceback" not in result.output
        return result

    return run


def press_ctrl_c(process):
    os.killpg(process.pid, signal.SIGINT)  # a terminal signals the whole group
    time.sleep(0.5)


@pytest.mark.slow
def test_a_run_outlives_a_dead_rank_and_a_hung_one(disturbed, tmp_path):
    options = ("parallelism=tp2", "checkpoint.every=2", "cluster.timeout=20")
    actions = {2: to_last_rank(signal.SIGKILL), 4: to_last_rank(signal.SIGSTOP)}
    result = disturbed(actions, *options, f"hydra.run.dir={tmp_path}/run")
    assert result.code == 0, result.output
    for text in (
        " died. ",
        "Restarting from the start (1 of 2)",
        "gave no answer within 20 seconds",
        "Restarting from step_2 (2 of 2)",
    ):
        assert text in result.output
    assert result.output.count("warning: trainer rank ") == 2

    stopped = disturbed({3: press_ctrl_c}, *options, f"hydra.run.dir={tmp_path}/stopped")
    assert (stopped.code, status(tmp_path / "stopped")["state"]) == (1, "interrupted")
    assert saved_steps(tmp_path / "stopped")[0].name == "step_3"
    metrics, samples, _ = results(tmp_path / "run")
    assert [step["step"] for step in metrics] == [1, 2, 3, 4, 5]
    assert (metrics[:3], samples[: 3 * 32]) == results(tmp_path / "stopped")[:2]


@pytest.mark.slow
def test_a_second_ctrl_c_stops_at_once(disturbed, tmp_path):
    def twice(process):
        press_ctrl_c(process)
        press_ctrl_c(process)
        process.wait(10)  # though the step is still stuck

    disturbed({2: twice}, f"hydra.run.dir={tmp_path}/run")
    assert status(tmp_path / "run").items() >= {"state": "interrupted", "step": 1}.items()


@pytest.mark.slow
def test_a_terminated_sweep_resumes_with_the_jobs_that_are_left(disturbed, tmp_path):
    sweep, jobs = tmp_path / "sweep", ("train.steps=2,4,3", "--multirun")
    disturbed({3: lambda process: process.terminate()}, f"hydra.sweep.dir={sweep}", *jobs)
    assert [run.state for run in read_runs([sweep])] == ["finished", "interrupted"]
    first = (sweep / "0/metrics.jsonl").read_text()
    result = rlexp(f"resume={sweep}")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("\nstep ") == 1 + 3
    assert [run.status["step"] for run in read_runs([sweep])] == [2, 4, 3]
    assert (sweep / "0/metrics.jsonl").read_text() == first
    assert (sweep / "report.html").exists()


KILLED_WHILE_SAVING = """
import os, signal
from rlexp.checkpoints import folder
from rlexp.cli.main import main
seal = folder._seal
folder._seal = lambda r: os.kill(os.getpid(), signal.SIGKILL) if r["step"] == 2 else seal(r)
main()
"""


@pytest.mark.slow
def test_a_driver_killed_while_saving_leaves_no_rank_and_no_half_checkpoint(
    model_folder, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    monkeypatch.setattr(
        "tests.commands.command", lambda *a: [sys.executable, "-c", KILLED_WHILE_SAVING, *a]
    )
    options = ("parallelism=pp2", "checkpoint.every=1", "eval.every=0", f"hydra.run.dir={run}")
    result = watch(small(model_folder(), *options), tmp_path / "log")
    assert (result.code, result.left) == (-signal.SIGKILL, [])
    assert any(run.glob("checkpoints/.draft_*/weights/*"))
    assert [path.name for path in saved_steps(run)] == ["step_1"]
    assert read_runs([run])[0].state == "interrupted"

    assert [step["step"] for step in train(run, f"resume={run}", "parallelism=single")] == [1, 2, 3]
    assert sorted(os.listdir(run / "checkpoints")) == ["step_2", "step_3"]


@pytest.mark.skipif(not can_mount(), reason="needs mount namespaces")
@pytest.mark.slow
def test_a_full_disk_leaves_the_earlier_checkpoint_whole(model_folder, tmp_path, monkeypatch):
    """The disk is the command's own, so the run is copied out of it at the end."""
    disk, gates = tmp_path / "disk", tmp_path / "gates"
    for folder in (disk, gates):
        folder.mkdir()
    (gates / "2").touch()
    monkeypatch.setenv("PAUSE", str(gates))
    script = f"""
        "$@" &
        while [ ! -e {gates}/waiting ] && kill -0 $!; do sleep 0.1; done
        fallocate -l $(($(df --output=avail -B1 {disk} | tail -1) - 200000)) {disk}/ballast
        rm {gates}/2; wait $!; code=$?; cp -r {disk}/run {tmp_path}; exit $code
    """
    options = (PAUSING, "checkpoint.every=1", "eval.every=0", f"hydra.run.dir={disk}/run")
    line = [
        *own_disk(disk, "4m"),
        "sh",
        "-c",
        script,
        "sh",
        *command(*small(model_folder(), *options)),
    ]
    result = subprocess.run(line, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1
    assert "No space left on device). step_1 is still whole" in result.stderr
    run = tmp_path / "run"
    assert (os.listdir(run / "checkpoints"), status(run)["state"]) == (["step_1"], "failed")
    assert read_checkpoint(run / "checkpoints/step_1").manifest.step == 1
    train(run, f"resume={run}")
    assert [step["step"] for step in read_lines(run / "metrics.jsonl")] == [1, 2, 3]
