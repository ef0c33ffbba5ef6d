import numpy as np
import pytest

from rlexp.report.runs import read_runs
from tests.commands import results, rlexp, small, status, train
from tests.sweeps.simulation import simulate

SETTINGS = "train.steps=8", "eval.every=2", "train.schedule=linear"


def test_it_saves_two_thirds_of_the_steps_and_seldom_picks_a_worse_setting():
    steps, mistakes, _ = np.mean([simulate(seed, slow_wins=0.5) for seed in range(80)], 0)
    assert steps <= 1 / 3 and mistakes <= 0.05


@pytest.fixture(scope="module")
def sweep(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pruned") / "sweep"
    swept = "train.lr=0,1e-2", "seed=0,1", "eval.prune=true"
    result = rlexp("-m", *small(model_folder(), *SETTINGS, *swept), f"hydra.sweep.dir={folder}")
    assert result.returncode == 0, result.stderr
    assert (
        "eval.prune stopped 2 of 4 jobs, and left lr=0.01." in result.stdout
        and "behind lr=0.01" in result.stdout
    )
    return folder


@pytest.mark.slow
def test_a_survivor_and_a_resumed_job_equal_the_same_jobs_run_alone(sweep, model_folder, tmp_path):
    ends = [(status(sweep / job)["state"], status(sweep / job)["step"]) for job in "0123"]
    assert ends == [("pruned", 2), ("pruned", 0), ("finished", 8), ("finished", 8)]
    again = rlexp(f"resume={sweep}")
    assert again.returncode == 0 and "Round" not in again.stdout
    train(tmp_path / "alone", *small(model_folder(), *SETTINGS))
    assert results(sweep / "2") == results(tmp_path / "alone")

    assert rlexp(f"resume={sweep / '1'}").returncode == 0
    assert rlexp(f"resume={sweep}", "eval.prune=false").returncode == 0
    train(tmp_path / "idle", *small(model_folder(), *SETTINGS, "train.lr=0"))
    assert results(sweep / "0") == results(tmp_path / "idle")
    assert [run.state for run in read_runs([sweep])] == ["finished"] * 4


@pytest.mark.slow
def test_layouts_go_on_or_stop_together(model_folder, tmp_path):
    swept = "train.lr=0,1e-2", "train.micro_batch_tokens=200,400", "eval.prune=true"
    arguments = small(model_folder(), "train.steps=4", "eval.every=1", *swept)
    result = rlexp("-m", *arguments, f"hydra.sweep.dir={tmp_path}")
    assert result.returncode == 0, result.stderr
    steps = [status(tmp_path / job)["step"] for job in "0123"]
    assert steps[0] == steps[1] < steps[2] == steps[3] == 4


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("checkpoint.every=0", "pauses jobs at checkpoints"),
        ("eval.every=0", "goes by held-out scores"),
        ("hydra/launcher=joblib", "no launcher"),
    ],
)
def test_what_it_cannot_work_with_is_refused(model_folder, tmp_path, override, words):
    arguments = small(model_folder(), "seed=0,1", "eval.prune=true", override)
    result = rlexp("-m", *arguments, f"hydra.sweep.dir={tmp_path / 'sweep'}")
    assert result.returncode == 2 and words in result.stderr and not any(tmp_path.iterdir())
