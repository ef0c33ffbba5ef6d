"""One run is stopped in every ordinary way in turn, and ends as one that never stopped."""

import signal
import time

import pytest

from rlexp.checkpoints.folder import saved_steps
from tests.cli.terminal import STOPS, Terminal
from tests.commands import DIGITS, results, small, status


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("single", marks=pytest.mark.xdist_group("single")),
        pytest.param("tp2", marks=[pytest.mark.xdist_group("tp2"), pytest.mark.extra]),
    ],
)
def test_no_ordinary_stop_loses_a_step(model_folder, tmp_path, monkeypatch, layout):
    (gates := tmp_path / "gates").mkdir()
    monkeypatch.setenv("PAUSE", str(gates))
    reward, run = f"{DIGITS}_with_a_helper", tmp_path / "it's a run, déjà"
    options = (reward, f"parallelism={layout}", "train.steps=8", "eval.every=0", "logger=wandb")
    first, resume = [*small(model_folder(), *options), f"hydra.run.dir={run}"], [f"resume={run}"]

    def during(step, action, pipe=""):
        (gates / str(step)).touch()
        terminal = Terminal(resume if run.exists() else first, pipe)
        terminal.wait_for((gates / "waiting").exists)
        action(terminal)
        time.sleep(0.3)
        (gates / str(step)).unlink()
        terminal.wait()
        (gates / "waiting").unlink()
        assert "Traceback" not in terminal.output
        return terminal.output

    for step, (kind, (pipe, action)) in enumerate(STOPS.items(), start=1):
        during(step, action, pipe)
        found = status(run)["state"], status(run)["step"], saved_steps(run)[0].name
        assert found == ("interrupted", step, f"step_{step}"), kind

    output = during(6, lambda _: (gates / "raise").touch())
    (gates / "raise").unlink()
    assert "the judge is down" in output and "Saved step 5." in output
    assert (status(run)["state"], saved_steps(run)[0].name) == ("failed", "step_5")

    output = during(7, lambda terminal: terminal.named("rlexp dataset.reward")[-1].kill())
    assert "It passed when it was called again" in output
    Terminal([*first[:-1], f"hydra.run.dir={tmp_path}/straight"]).wait()
    assert results(run) == results(tmp_path / "straight")


@pytest.mark.slow
def test_a_crashed_rank_leaves_its_last_words_and_a_killed_run_no_process(
    model_folder, tmp_path, monkeypatch
):
    """The generator's ranks are not the trainer's, so its crash costs no step."""
    monkeypatch.setenv("PAUSE", str(tmp_path))
    for step in "35":
        (tmp_path / step).touch()
    options = (
        f"{DIGITS}_with_a_helper",
        "backend.colocated=false",
        "train.steps=6",
        "eval.every=0",
    )
    terminal = Terminal(small(model_folder(), *options, f"hydra.run.dir={tmp_path}/run"))
    terminal.wait_for((tmp_path / "waiting").exists)
    log = tmp_path / "run/rank_logs/generator_rank_0.log"
    (generator,) = (
        rank
        for rank in terminal.named("ray::Host")
        if str(log) in [file.path for file in rank.open_files()]
    )
    generator.send_signal(signal.SIGSEGV)
    for name in ("waiting", "3"):
        (tmp_path / name).unlink()
    terminal.wait_for((tmp_path / "waiting").exists)
    for text in ("generator rank 0 died", "Segmentation fault", "Restarting from step_3"):
        assert text in terminal.output
    assert "Segmentation fault" in log.read_text()

    assert terminal.named("sleep 600")
    terminal.shell.kill()  # bash has replaced itself with the command.
    terminal.wait_for(lambda: not terminal.running(), seconds=15)
