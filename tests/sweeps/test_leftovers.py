"""What a sweep's jobs take from earlier ones must be what they would have made themselves."""

from contextlib import closing

import pytest
from hydra import compose
from hydra._internal.config_loader_impl import ConfigLoaderImpl

from rlexp.plan.compose import compose_config, own_hydra, resolve_composed
from rlexp.run.leftovers import Leftovers
from rlexp.run.start import Job, plan_job
from rlexp.runtime.generator_client import GeneratorClient
from rlexp.runtime.trainer_client import TrainerClient
from rlexp.sweeps.grid import Composer, grid
from tests.commands import read_lines, rlexp, small, write_lines


@pytest.mark.parametrize(
    ("axes", "compositions"),
    [
        (["seed=0,1,2", "train.lr=1e-3,2", "model.revision=null,main"], 1),
        (["seed=0,1", "algorithm=grpo,distill", "sampling.temperature=0.5,1"], 2),
        (["train.lr=1,2", "train={lr:3}"], 2),
        (["seed=0,1", "hydra.sweep.subdir=${hydra.job.override_dirname}"], 2),
    ],
)
def test_jobs_that_differ_in_plain_values_are_composed_once(monkeypatch, axes, compositions):
    load, loads = ConfigLoaderImpl.load_sweep_config, []
    monkeypatch.setattr(
        ConfigLoaderImpl, "load_sweep_config", lambda *a: loads.append(a) or load(*a)
    )
    with own_hydra():
        composer, jobs = Composer(compose("config", return_hydra_config=True)), grid(axes)
        found = [resolve_composed(composer(job), job) for job in jobs]
    assert len(loads) == compositions
    assert found == list(map(compose_config, jobs))


def recorded(run):
    metrics = read_lines(run / "metrics.jsonl")
    untimed = [{k: v for k, v in row.items() if not k.startswith("timing")} for row in metrics]
    return untimed, read_lines(run / "held_out_scores.jsonl")


@pytest.mark.parametrize(
    ("algorithm", "fixed", "other", "shares"),
    [
        ("grpo", [], ["seed=1", "train.lr=0.1", "algorithm=rloo"], True),
        ("grpo", ["eval.temperature=1"], ["seed=1"], False),
        ("grpo", [], ["model.dtype=bfloat16"], False),
        ("sft", [], ["seed=1", "train.lr=0.1"], True),
        ("sft", [], ["train.micro_batch_tokens=64"], False),
    ],
)
def test_the_first_evaluation_is_shared_where_it_must_come_out_the_same(
    model_folder, tmp_path, monkeypatch, algorithm, fixed, other, shares
):
    rows = [{"prompt": f"Q{n}", "completion": f"A{n}"} for n in range(40)]
    fixed = [*fixed, "dataset=file", f"dataset.path={write_lines(tmp_path / 'rows.jsonl', rows)}"]
    fixed += ["train.steps=1", "checkpoint.every=0", "sampling.max_new_tokens=8"]
    owner, name = (GeneratorClient, "play") if algorithm == "grpo" else (TrainerClient, "measure")
    method, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *args: calls.append(1) or method(*args))

    def run(folder, overrides, leftovers):
        calls.clear()
        config = compose_config(small(model_folder(), f"algorithm={algorithm}", *fixed, *overrides))
        job = plan_job(Job("", config, tmp_path / folder))
        job.leftovers = leftovers
        job.execute(tmp_path / folder, folder)
        return len(calls), recorded(tmp_path / folder)

    with closing((leftovers := Leftovers()).ranks):
        run("first", [], leftovers)
        count, found = run("second", other, leftovers)
    assert (count + shares, found) == run("alone", other, None)


@pytest.mark.slow
def test_ranks_serve_the_next_job_as_new_ones_would(model_folder, tmp_path):
    """Each rank's process leaves its id in a file, through the loss."""
    (tmp_path / "loss.py").write_text(
        "import os, pathlib\n"
        "def loss(logprobs, advantages, **_):\n"
        f"    pathlib.Path({str(tmp_path)!r}, f'pid_{{os.getpid()}}').touch()\n"
        "    return -logprobs * advantages\n"
    )
    settings = "parallelism=tp2", "logger=wandb", f"algorithm.custom_loss={tmp_path}/loss.py:loss"
    sweep = "-m", "seed=0,1,0", f"hydra.sweep.dir={tmp_path}/sweep"
    result = rlexp(*sweep, *small(model_folder(), *settings))
    assert result.returncode == 0, result.stderr
    first, second, third = (recorded(tmp_path / "sweep" / job) for job in "012")
    assert first == third != second
    assert len(list(tmp_path.glob("pid_*"))) == 2
    assert len(list(tmp_path.glob("sweep/*/*/trainer_rank_1.log"))) == 3
