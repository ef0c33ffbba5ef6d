"""A sweep's jobs side by side."""

import signal
import subprocess
import time

import pytest

from rlexp.checkpoints.folder import saved_steps
from rlexp.report.runs import read_runs
from tests.cli.terminal import Terminal
from tests.commands import DIGITS, command, results, rlexp, small, status, watch
from tests.runtime.cluster import two_nodes

pytestmark = pytest.mark.slow


@pytest.fixture
def sweep(model_folder, tmp_path):
    def arguments(name, *overrides):
        return ["-m", *small(model_folder(), *overrides), f"hydra.sweep.dir={tmp_path / name}"]

    return arguments


@pytest.fixture
def gates(tmp_path, monkeypatch):
    """Every job waits in step 2 until the gate is removed."""
    (folder := tmp_path / "gates").mkdir()
    (folder / "2").touch()
    monkeypatch.setenv("PAUSE", str(folder))
    return folder


def have_reached(step, *runs):
    return lambda: all((r / "status.json").exists() and status(r)["step"] == step for r in runs)


def states(sweep):
    return [(run.state, run.status["step"]) for run in read_runs([sweep])]


def test_each_job_gives_the_bits_that_it_gives_alone(sweep, tmp_path):
    jobs, most_at_once = ("parallelism.tp_size=2,1", "seed=1"), []

    def count_running(_):
        files = tmp_path.glob("together/*/status.json")
        most_at_once.append(sum(status(file.parent)["state"] == "running" for file in files))

    arguments = sweep("together", *jobs, "cluster.parallel_jobs=2")
    together = watch(arguments, tmp_path / "log", count_running)
    assert (together.code, together.left, max(most_at_once)) == (0, [], 2), together.output
    assert "[tp_size=2] step 3/3" in together.output
    assert "tp_size=1 against tp_size=2: the same reward" in together.output
    assert rlexp(*sweep("alone", *jobs)).returncode == 0
    for job in "01":
        assert results(tmp_path / "together" / job) == results(tmp_path / "alone" / job)


def test_ctrl_c_saves_every_running_job_and_starts_no_other(sweep, gates, tmp_path):
    folder, jobs = tmp_path / "s", (f"{DIGITS}_then_pause", "eval.every=0", "seed=0,1,2")
    terminal = Terminal(sweep("s", *jobs, "cluster.parallel_jobs=2"))
    terminal.wait_for(have_reached(1, folder / "0", folder / "1"))
    terminal.wait_for((folder / "report.html").exists)
    assert "The sweep is running" in (folder / "report.html").read_text()
    terminal.press_ctrl_c()
    terminal.wait_for(lambda: terminal.output.count("Stopping after this step") == 2)
    (gates / "2").unlink()
    terminal.wait()
    assert states(folder) == [("interrupted", 2)] * 2
    assert [saved_steps(folder / job)[0].name for job in "01"] == ["step_2"] * 2
    assert terminal.output.count("To go on: rlexp resume=") == 1
    assert "Traceback" not in terminal.output
    page = (folder / "report.html").read_text()
    assert "seed=2 has not started" in page and "The sweep is running" not in page

    assert rlexp(f"resume={folder}").stdout.count("Jobs run 2 at a time") == 1
    assert states(folder) == [("finished", 3)] * 3


@pytest.mark.extra
def test_a_killed_job_fails_alone_and_a_killed_sweep_leaves_saved_jobs(sweep, gates, tmp_path):
    folder, jobs = tmp_path / "s", (f"{DIGITS}_then_pause", "eval.every=0", "seed=0,1,2")
    terminal = Terminal(sweep("s", *jobs, "cluster.parallel_jobs=2"))
    terminal.wait_for(have_reached(1, folder / "0", folder / "1"))
    terminal.named("pooled_job")[0].kill()
    terminal.wait_for(have_reached(1, folder / "2"))
    assert "died (Killed)" in status(folder / "0")["error"]

    terminal.named("pooled_job")[0].parent().send_signal(signal.SIGKILL)
    time.sleep(1)
    (gates / "2").unlink()
    terminal.wait()
    assert states(folder) == [("failed", 1), ("interrupted", 2), ("interrupted", 2)]


@pytest.mark.extra
def test_jobs_share_a_ray_cluster_as_far_as_it_has_room(sweep, tmp_path):
    (tmp_path / "hidden").mkdir()
    with two_nodes((1, 1), tmp_path / "hidden") as (address, environment):
        jobs = ("seed=0,1,2", "cluster.parallel_jobs=auto", f"cluster.address={address}")
        line = command(*sweep("s", *jobs))
        result = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=600)
    assert "Jobs run 2 at a time." in result.stdout, result.stderr
    assert states(tmp_path / "s") == [("finished", 3)] * 3
