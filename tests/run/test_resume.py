"""Resumed runs, against runs that never stopped."""

import json
import os
import shutil
import signal
from collections import namedtuple
from functools import cache
from pathlib import Path

import pytest
import torch

from rlexp.checkpoints.folder import saved_steps
from rlexp.errors import RunError, UsageError
from rlexp.modeling.caches.paged import PagedCache
from rlexp.plan.compose import compose_config
from rlexp.report.runs import read_runs
from rlexp.run.start import Job, check_folder, plan_sweep
from rlexp.tracking.lock import locked
from rlexp.training.trainer import Trainer
from tests import tiny
from tests.commands import read_lines, results, small, status, train, write_lines

ROWS = [{"prompt": f"Say {n}.", "chosen": f"{n}", "rejected": "no" * n} for n in range(1, 8)]


@pytest.fixture(scope="module")
def options(model_folder, tmp_path_factory):
    """7 rows in batches of 3, so that step 3 runs over the end of an epoch."""
    data = write_lines(tmp_path_factory.mktemp("data") / "rows.jsonl", ROWS)
    own = (f"dataset.path={data}", f"dataset.eval_path={data}", "sampling.max_new_tokens=8")
    sizes = ("train.batch_size=3", "train.steps=6", "eval.every=2", "checkpoint.every=2")
    return lambda *more: small(model_folder(), "dataset=file", *own, *sizes, *more)


@pytest.fixture(scope="module")
def uninterrupted(options, tmp_path_factory):
    """Trains once for each set of overrides. Tests read the run, or work on a copy."""

    @cache
    def run(*overrides):
        train(folder := tmp_path_factory.mktemp("uninterrupted"), *options(*overrides))
        return folder

    return run


@pytest.fixture
def finished(uninterrupted, tmp_path):
    return shutil.copytree(uninterrupted(), tmp_path / "run")


@pytest.mark.parametrize("stop", [2, 3])
@pytest.mark.parametrize("algorithm", ["algorithm.kl_coef=0.1", "algorithm=dpo", "algorithm=sft"])
def test_an_interrupted_run_resumes_bit_for_bit(
    options, uninterrupted, tmp_path, monkeypatch, algorithm, stop
):
    straight = read_lines(uninterrupted(algorithm) / "metrics.jsonl")
    assert all(step["train/grad_norm"] > 0 for step in straight[1:])
    update, calls = Trainer.train_step, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == stop:
            os.kill(os.getpid(), signal.SIGINT)
        return update(*arguments)

    monkeypatch.setattr(Trainer, "train_step", interrupted)
    run = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        train(run, *options(algorithm))
    assert (status(run)["state"], saved_steps(run)[0].name) == ("interrupted", f"step_{stop}")
    train(run, f"resume={run}")
    assert len(calls) == 6
    assert results(run) == results(uninterrupted(algorithm))


def test_more_steps_give_what_a_longer_run_would_have(options, uninterrupted, tmp_path):
    train(tmp_path / "run", *options("algorithm=dpo"), "train.steps=2")
    train(tmp_path / "fork", f"resume={tmp_path}/run/checkpoints/step_2", "train.steps=6")
    assert results(tmp_path / "fork") == results(uninterrupted("algorithm=dpo"))
    assert status(tmp_path / "run")["step"] == 2


def test_another_batch_size_goes_on_from_the_same_row(options, tmp_path):
    run = tmp_path / "run"
    train(run, *options("dataset.shuffle=false"), "train.steps=1")
    train(run, f"resume={run}", "train.steps=3", "train.batch_size=2")
    prompts = [sample["prompt"] for sample in read_lines(run / "samples.jsonl")]
    assert prompts[::8] == [row["prompt"] for row in ROWS]


def cut_short(file):
    os.truncate(file, file.stat().st_size - 1)


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-20] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("damage", [cut_short, flip_a_bit, Path.unlink])
@pytest.mark.parametrize("pattern", ["optimizer/*", "checkpoint.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(finished, capsys, damage, pattern):
    expected, file = results(finished), next(finished.glob(f"checkpoints/step_6/{pattern}"))
    damage(file)
    if damage is cut_short and pattern.endswith("json"):
        cut_short(file)  # the first byte lost was only the line's end
    with (finished / "metrics.jsonl").open("a") as log:
        log.write('{"step": 7, "train/rew')
    train(finished, f"resume={finished}")
    assert "step_6 is damaged" in (warnings := capsys.readouterr().err)
    assert "Using step_4" in warnings
    assert results(finished) == expected


def test_with_no_whole_checkpoint_nothing_is_touched(finished):
    before = (finished / "metrics.jsonl").read_text()
    for file in finished.glob("checkpoints/*/weights/*"):
        flip_a_bit(file)
    with pytest.raises(UsageError, match="no whole checkpoint"):
        train(finished, f"resume={finished}")
    assert (finished / "metrics.jsonl").read_text() == before


def test_going_back_to_an_earlier_checkpoint_keeps_the_later_ones(finished):
    before = (finished / "metrics.jsonl").read_text()
    train(finished, f"resume={finished}/checkpoints/step_4", "train.steps=5")
    assert [path.name for path in saved_steps(finished)] == ["step_5", "step_4"]
    assert (finished / "superseded/1/metrics.jsonl").read_text() == before
    assert (finished / "superseded/1/step_6/checkpoint.json").exists()


def test_what_would_make_it_another_run_is_refused_by_name(finished, model_folder, tmp_path):
    other_rows = write_lines(tmp_path / "other.jsonl", ROWS[::-1])
    before = (finished / "config.json").read_text(), status(finished)
    for override, message in [
        (f"model.name={model_folder(seed=1)}", "The model, model.name=.* is not the one"),
        (f"dataset.path={other_rows}", "The dataset, .*other.jsonl, is not the one"),
        ("dataset.system_prompt=Hi", "The dataset"),
        ("algorithm=sft", 'algorithm.name was "grpo"'),
        ("model.tie_word_embeddings=false", "model.tie_word_embeddings was null"),
        (f"algorithm.kl_coef=1 algorithm.reference={model_folder('qwen3')}", "The reference"),
        ("train.steps=5", "past train.steps=5"),
    ]:
        with pytest.raises(UsageError, match=message):
            train(finished, f"resume={finished}", *override.split())
    assert ((finished / "config.json").read_text(), status(finished)) == before

    moved = shutil.copytree(model_folder(), tmp_path / "moved")
    assert (
        train(finished, f"resume={finished}", f"model.name={moved}", "train.steps=7")[-1]["step"]
        == 7
    )


def test_saved_settings_survive_another_folder_and_odd_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save(tmp_path / "model", "llama")
    train(Path("run"), *small("model", r"dataset.system_prompt='cost: \${x}, [a]'"))
    monkeypatch.chdir("/")
    config = compose_config([f"resume={tmp_path}/run"])
    assert (config.dataset.system_prompt, config.train.lr) == ("cost: ${x}, [a]", 1e-2)
    assert config.model.name == str(tmp_path / "model")


def test_an_old_checkpoint_goes_only_after_the_new_one_is_safe(finished, monkeypatch):
    def broken(*_):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr("rlexp.checkpoints.folder._flush", broken)
    with pytest.raises(RunError, match="step 7 could not be written.* step_6 is still whole"):
        train(finished, f"resume={finished}", "train.steps=7", "checkpoint.keep=1")
    assert sorted(os.listdir(finished / "checkpoints")) == ["step_4", "step_6"]


def test_checkpoints_that_will_not_fit_are_noticed_at_the_start(
    options, finished, tmp_path, monkeypatch
):
    def check(free, *overrides, jobs=1):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(free))
        with plan_sweep([Job("", compose_config(options(*overrides)), tmp_path / "new")] * jobs):
            pass

    size = sum(file.stat().st_size for file in finished.glob("*/step_6/*/*.safetensors"))
    check(3 * size)  # two are kept, while a third is written
    check(0, "checkpoint.every=0")
    for free, jobs in ((2.8 * size, 1), (4.7 * size, 2)):
        with pytest.raises(UsageError, match="The checkpoints need"):
            check(free, jobs=jobs)


def test_two_runs_cannot_write_to_one_folder(finished):
    with locked(finished), pytest.raises(UsageError, match="Another rlexp is writing"):
        train(finished, f"resume={finished}", "train.steps=7")


def test_a_run_is_shown_as_running_only_while_it_is(finished):
    (finished / "status.json").write_text(json.dumps(status(finished) | {"state": "running"}))
    with locked(finished):
        assert read_runs([finished])[0].state == "running"
    assert read_runs([finished])[0].state == "interrupted"


@pytest.mark.parametrize(
    ("method", "key"),
    [
        ((Trainer, "train_step"), "train.micro_batch_tokens"),
        ((PagedCache, "_stores"), "backend.cache_tokens"),
    ],
)
def test_running_out_of_memory_names_the_keys_to_lower(options, tmp_path, monkeypatch, method, key):
    monkeypatch.setattr(*method, lambda *_: torch.empty(2**55))
    with pytest.raises(RunError, match=f"Out of memory.* {key}"):
        train(tmp_path / "run", *options())


def test_a_fork_with_no_checkpoint_yet_goes_back_to_its_origin(finished, tmp_path, monkeypatch):
    fork, origin = tmp_path / "checkpoints" / "fork", f"resume={finished}/checkpoints/step_4"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "train_step", lambda *_: 1 / 0)
        train(fork, origin)
    train(fork, f"resume={fork}")
    assert results(fork) == results(finished)
    assert not (fork / "superseded").exists()


def test_logs_with_no_checkpoint_are_kept_when_the_run_starts_again(finished):
    before = (finished / "metrics.jsonl").read_text()
    shutil.rmtree(finished / "checkpoints")
    (finished / "status.json").write_text(json.dumps(status(finished) | {"state": "failed"}))
    train(finished, f"resume={finished}", "train.steps=1")
    assert (finished / "superseded/1/metrics.jsonl").read_text() == before


def test_a_new_run_leaves_a_users_own_files_alone(tmp_path):
    write_lines(tmp_path / "samples.jsonl", ROWS)
    with pytest.raises(UsageError, match="would overwrite .*samples.jsonl"):
        check_folder(tmp_path, "hydra.run.dir")


def test_a_run_is_scored_on_the_rows_that_it_held_out(model_folder, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": f"Row {n}"} for n in range(40)])
    options = (
        "dataset=file",
        f"dataset.path={data}",
        "dataset.eval_size=null",
        "sampling.max_new_tokens=4",
    )
    train(tmp_path / "run", *small(model_folder(), *options))
    train(tmp_path / "scored", *small(tmp_path / "run", *options, "train.steps=0"))
    trained, scored = (
        {s["prompt"] for s in read_lines(tmp_path / f / "samples.jsonl")} for f in ("run", "scored")
    )
    assert (len(scored), scored & trained) == (4, set())
