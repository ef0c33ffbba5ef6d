"""Adding jobs to a sweep."""

import json
import os
import shutil

import pytest

from rlexp.errors import UsageError
from rlexp.report.runs import read_runs
from rlexp.sweeps.extension import extended, split_axes
from rlexp.tracking.sweep_record import SweepRecord
from tests.commands import results, rlexp, small, status, train

EXPERIMENT = "# @package _global_\ntrain:\n  weight_decay: {}\n"


@pytest.fixture(scope="module")
def sweep(model_folder, tmp_path_factory):
    """A sweep of a user's own experiment file, which has been edited since."""
    home = tmp_path_factory.mktemp("project")
    (file := home / "conf/experiment/mine.yaml").parent.mkdir(parents=True)
    file.write_text(EXPERIMENT.format(0.25))
    own = ("+experiment=mine", "train.lr=0.01,0.02", "algorithm.group_size=4", "eval.every=0")
    arguments = ["-m", "-cd", "conf", *small(model_folder(), *own), "hydra.sweep.dir=sweep"]
    result = rlexp(*arguments, cwd=home)
    assert result.returncode == 0, result.stderr
    file.write_text(EXPERIMENT.format(0.5))
    return home / "sweep"


def added(sweep, *axes):
    return extended(sweep, SweepRecord.read(sweep), axes).jobs


def test_only_the_missing_combinations_are_added_and_all_are_named_anew(sweep):
    jobs = added(sweep, "train.lr=2e-2,0.03", "seed=0,1")
    assert [job.name for job in jobs] == [
        f"lr={lr} seed={seed}"
        for lr, seed in ((0.01, 0), (0.02, 0), (0.02, 1), (0.03, 0), (0.03, 1))
    ]
    assert [job.folder for job in jobs] == list("01234")
    assert {job.config["train"]["weight_decay"] for job in jobs} == {0.25}


def test_a_new_option_of_a_group_keeps_the_sweeps_own_overrides(sweep):
    jobs = added(sweep, "algorithm=grpo,dapo")
    assert [job.name for job in jobs[1:3]] == ["lr=0.02 algorithm=grpo", "lr=0.01 algorithm=dapo"]
    old, new = (job.config["algorithm"] for job in (jobs[0], jobs[2]))
    assert (new["group_size"], new["clip_high"] > old["clip_high"]) == (4, True)


def test_one_value_of_a_setting_for_all_jobs_adds_none(sweep):
    overrides = ["train.steps=9", "cluster.parallel_jobs=2", "seed=1", "checkpoint.keep=1,2"]
    assert split_axes(sweep, overrides) == (overrides[2:], overrides[:2])
    with pytest.raises(UsageError, match="In the job train.lr=-1"):
        added(sweep, "train.lr=-1")


@pytest.mark.slow
def test_a_sweep_in_the_first_format_grows_by_a_job_like_one_run_alone(
    sweep, model_folder, tmp_path
):
    folder = shutil.copytree(sweep, tmp_path / "moved")
    record = json.loads((folder / "sweep.json").read_text())
    jobs = [{key: job[key] for key in ("name", "swept", "config")} for job in record["jobs"]]
    (folder / "sweep.json").write_text(
        json.dumps({"format": 1, "cwd": record["cwd"], "jobs": jobs})
    )
    before = (folder / "sweep.json").read_text(), results(folder / "0")

    assert rlexp("-m", f"resume={folder}", "parallelism.tp_size=1,10").returncode == 2
    assert (folder / "sweep.json").read_text() == before[0]
    result = rlexp("-m", f"resume={folder}", "train.lr=0.01,0.03")
    assert (result.returncode, result.stdout.count("\nstep ")) == (0, 3), result.stderr
    assert [run.name for run in read_runs([folder])] == ["lr=0.01", "lr=0.02", "lr=0.03"]
    assert results(folder / "0") == before[1]
    same = ("train.lr=0.03", "train.weight_decay=0.25", "algorithm.group_size=4", "eval.every=0")
    train(tmp_path / "alone", *small(model_folder(), *same))
    assert results(folder / "2") == results(tmp_path / "alone")
    assert "Adding 0" in rlexp("-m", f"resume={folder}", "train.lr=0.03").stdout


def test_a_typed_value_counts_by_what_the_jobs_ran_with_and_not_by_todays_file(sweep):
    assert len(added(sweep, "train.weight_decay=0.25")) == 2
    decays = [job.config["train"]["weight_decay"] for job in added(sweep, "train.weight_decay=0.5")]
    assert decays == [0.25, 0.25, 0.5, 0.5]


def test_a_path_that_is_spelled_another_way_is_the_same_value(sweep, model_folder):
    assert len(added(sweep, f"model.name={os.path.relpath(model_folder())}")) == 2


def test_only_what_resumes_changed_in_all_jobs_goes_into_a_new_one(sweep, tmp_path):
    folder = shutil.copytree(sweep, tmp_path / "sweep")
    for job, changes in (
        ("0", {"steps": 9, "eps": 0.1}),
        ("1", {"steps": 9, "eps": 0.1, "warmup_steps": 7}),
    ):
        config = json.loads((file := folder / job / "config.json").read_text())
        file.write_text(json.dumps(config | {"train": config["train"] | changes}))
    new = added(folder, "train.lr=0.5", "train.eps=1e-8")[-1].config["train"]
    assert (new["steps"], new["eps"], new["warmup_steps"]) == (9, 1e-8, 2)


@pytest.mark.slow
@pytest.mark.parametrize("command", [("-m", "train.steps=4"), ("eval", "-m")])
def test_a_new_job_gets_its_siblings_checkpoint_of_a_run_that_has_gone_on(
    model_folder, tmp_path, command
):
    run, folder = tmp_path / "run", tmp_path / "sweep"
    train(run, *small(model_folder()))
    assert rlexp(*command, f"resume={run}", "seed=0", f"hydra.sweep.dir={folder}").returncode == 0
    train(run, f"resume={run}", "train.steps=4")
    result = rlexp("-m", f"resume={folder}", "seed=1")
    used = [status(folder / job).get("origin") or status(folder / job)["scored"] for job in "01"]
    assert used == [str(run / "checkpoints/step_3")] * 2, result.stderr
