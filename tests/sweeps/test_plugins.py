"""Hydra's own launchers and its Optuna sweeper."""

import json
import signal

import pytest
import yaml

from rlexp.report.runs import read_runs
from rlexp.tracking.sweep_record import SweepRecord
from tests.cli.terminal import Terminal
from tests.commands import DIGITS, read_lines, results, rlexp, small, status, train, write_lines

OPTUNA = ("-m", "hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0")


@pytest.mark.slow
@pytest.mark.parametrize("at_a_time", [1, 2])
def test_a_search_gets_each_trials_score_and_names_it_rightly(model_folder, tmp_path, at_a_time):
    space = ("train.lr=interval(0.0001,0.02)", f"cluster.parallel_jobs={at_a_time}")
    sweep = (*OPTUNA, "hydra.sweeper.n_trials=3", f"hydra.sweep.dir={tmp_path}")
    result = rlexp(*sweep, *small(model_folder(), *space, "eval.every=0"))
    assert result.returncode == 0, result.stderr
    assert ("Jobs run 2 at a time" in result.stdout) == (at_a_time == 2)
    rates, scores = [], []
    for run in read_runs([tmp_path]):
        rates.append(json.loads((run.folder / "config.json").read_text())["train"]["lr"])
        scores.append(read_lines(run.folder / "metrics.jsonl")[-1]["train/reward"])
        assert run.name == run.status["name"] == f"lr={rates[-1]}"
        assert run.name in (tmp_path / "report.html").read_text()
    assert len(set(rates)) == len(set(scores)) == 3
    best = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert (best["best_value"], best["best_params"]["train.lr"]) == max(
        zip(scores, rates, strict=True)
    )


@pytest.mark.slow
def test_a_search_for_a_loss_minimises_and_outlives_a_failed_trial(model_folder, tmp_path):
    space = ("algorithm=sft", "parallelism.tp_size=1,10", "train.lr=interval(0.001,0.01)")
    sweep = (*OPTUNA, "hydra.sweeper.n_trials=6", f"hydra.sweep.dir={tmp_path}")
    result = rlexp(*sweep, *small(model_folder(), *space))
    runs = {run.name: run for run in read_runs([tmp_path])}
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    assert len(runs) == 6
    assert all((run.state == "failed") == ("tp_size=10" in name) for name, run in runs.items())
    losses = [r.series("validation/loss").at(3) for r in runs.values() if r.state == "finished"]
    best = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert best["best_value"] == min(losses) < max(losses)


@pytest.mark.slow
def test_joblib_runs_jobs_in_custom_folders_that_report_and_resume_find(model_folder, tmp_path):
    folder = tmp_path / "sweep"
    where = (f"hydra.sweep.dir={folder}", "hydra.sweep.subdir=seeds/${seed}")
    result = rlexp("-m", "hydra/launcher=joblib", *where, *small(model_folder(), "seed=5,6"))
    assert result.returncode == 0, result.stderr
    assert rlexp(f"resume={folder}", "train.steps=4", "hydra.launcher.n_jobs=1").returncode == 0
    found = [(r.name, r.folder, r.status["step"]) for r in read_runs([folder])]
    assert found == [(f"seed={seed}", folder / f"seeds/{seed}", 4) for seed in "56"]
    train(tmp_path / "alone", *small(model_folder(), "seed=6", "train.steps=4", "eval.every=3"))
    assert results(folder / "seeds/6") == results(tmp_path / "alone")


@pytest.mark.slow
def test_a_job_that_submitit_requeues_saves_first_and_resumes(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("PAUSE", str(tmp_path))
    (tmp_path / "2").touch()
    folder, options = tmp_path / "sweep", (f"{DIGITS}_then_pause", "eval.every=0")
    launcher = ("-m", "hydra/launcher=submitit_local", f"hydra.sweep.dir={folder}")
    terminal = Terminal(
        [*launcher, "hydra.sweep.subdir=job${hydra.job.id}", *small(model_folder(), *options)]
    )
    terminal.wait_for((tmp_path / "waiting").exists)
    terminal.named("submitit.core._submit")[-1].send_signal(signal.SIGUSR2)
    (tmp_path / "2").unlink()
    terminal.wait()
    (entry,) = SweepRecord.read(folder).jobs
    run = folder / entry.folder
    assert status(run)["state"] == "finished", terminal.output
    assert [each.first_step for each in read_runs([run])[0].stretches] == [1, 3]
    train(tmp_path / "alone", *small(model_folder(), *options))
    assert results(run) == results(tmp_path / "alone")


@pytest.mark.extra
def test_the_submitting_process_needs_no_gpu_and_no_torch(model_folder, tmp_path, monkeypatch):
    """Here the job finds no GPU either, and it is the job that says so. A resume submits too."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    launcher = ("-m", "hydra/launcher=submitit_local", f"hydra.sweep.dir={tmp_path}")
    first = (*launcher, *small(model_folder(), "cluster.device=cuda"))
    for arguments, state in (
        (first, "failed"),
        ((f"resume={tmp_path}", "cluster.device=cpu"), "finished"),
    ):
        result = rlexp(*arguments)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert "submitit" in imported and "torch" not in imported
        assert status(tmp_path / "0")["state"] == state
        assert ("torch sees 0" in result.stdout) == (state == "failed")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.lr=interval(0.1,0.2)", "hydra/sweeper=optuna"),
        ("seed=0,1 hydra.sweep.subdir=same", "puts two jobs in"),
        ("seed=0,1 hydra.sweep.subdir=../${seed}", "no folder inside the sweep's"),
        ("seed=0,1 hydra.sweep.dir=s${seed}", "differs between jobs"),
        ("hydra/launcher=joblib cluster.parallel_jobs=2", "must be 1"),
        ("hydra/sweeper=optuna train.lr=interval(-2,-1)", "train.lr=-1.5"),
        ("seed=range(0)", "has no values"),
    ],
)
def test_a_sweep_that_cannot_work_says_why_and_writes_nothing(tmp_path, arguments, message):
    result = rlexp("-m", *arguments.split(), cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert message in result.stderr


@pytest.mark.slow
def test_relative_paths_hold_where_a_trial_changes_its_directory(model_folder, tmp_path):
    write_lines(tmp_path / "rows.jsonl", [{"prompt": f"{n}?", "answer": "1"} for n in range(40)])
    data = ("dataset=file", "dataset.path=rows.jsonl", "algorithm=sft", "seed=0,1")
    sweep = (*OPTUNA, "hydra.sweeper.n_trials=1", "hydra.job.chdir=true", "hydra.sweep.dir=s")
    assert rlexp(*sweep, *small(model_folder(), *data), cwd=tmp_path).returncode == 0
    assert train(tmp_path / "s/0", f"resume={tmp_path}/s/0", "train.steps=4")[-1]["step"] == 4
