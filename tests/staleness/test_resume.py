"""Stopped and resumed runs under staleness, against runs that never stopped."""

import json
import shutil

import pytest

from rlexp.checkpoints.folder import read_checkpoint, saved_steps
from rlexp.errors import UsageError
from tests.commands import read_lines, train, write_lines
from tests.episodes.playing import AGENTS
from tests.staleness.runs import FAILING, evidence, stale


@pytest.fixture(scope="module")
def unbroken(model_folder, tmp_path_factory):
    train(run := tmp_path_factory.mktemp("unbroken"), *stale(model_folder(), "checkpoint.every=1"))
    return run


def in_flight(run):
    """Returns each later step of the newest checkpoint, and whether its rollouts are stored."""
    records = read_checkpoint(saved_steps(run)[0]).manifest.in_flight
    return {each.step: bool(each.token_hashes) for each in records}


@pytest.mark.parametrize("step", [1, 4])
def test_a_resume_goes_on_with_what_was_in_flight(unbroken, tmp_path, step):
    train(tmp_path, f"resume={unbroken}/checkpoints/step_{step}", "checkpoint.every=0")
    assert evidence(tmp_path) == evidence(unbroken)
    rows = [row for step in read_lines(tmp_path / "batches.jsonl") for row in step["rows"]]
    assert len(rows) == len(set(rows)) == 18


def test_a_finished_run_is_extended_as_if_it_had_been_longer(model_folder, unbroken, tmp_path):
    train(tmp_path, *stale(model_folder(), "train.steps=4"))
    assert in_flight(tmp_path) == {5: True, 6: True}
    train(tmp_path, f"resume={tmp_path}", "train.steps=6")
    assert evidence(tmp_path) == evidence(unbroken)


def test_after_a_failed_reward_the_checkpoint_has_the_weights_to_sample_again(
    model_folder, unbroken, tmp_path, monkeypatch
):
    """Step 5's rollouts fail while the trainer goes on, and step 6's wait behind them."""
    monkeypatch.setenv("DOWN", "2")
    monkeypatch.setattr("rlexp.rewards.pool._PAUSES", (0,))
    with pytest.raises(UsageError, match="the judge is down"):
        train(tmp_path, *stale(model_folder(), FAILING))
    assert in_flight(tmp_path) == {5: False, 6: False}
    monkeypatch.delenv("DOWN")
    train(tmp_path, f"resume={tmp_path}")
    assert evidence(tmp_path) == evidence(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp2", "cp2", "pp2"])
def test_a_layouts_copies_of_its_weights_resume_on_one_rank(
    model_folder, unbroken, on_layout, tmp_path, monkeypatch
):
    """These have fast numerics, so they follow the exact run only to within rounding."""
    monkeypatch.setenv("DOWN", "1")
    monkeypatch.setattr("rlexp.rewards.pool._PAUSES", (0,))
    with pytest.raises(UsageError, match="the judge is down"):
        train(tmp_path, *stale(model_folder(), FAILING, "numerics=fast", *on_layout))
    assert in_flight(tmp_path) == {4: False, 5: False}
    monkeypatch.delenv("DOWN")
    found = train(tmp_path, f"resume={tmp_path}", "parallelism=single")
    for name in ("train/grad_norm", "train/stale_prob_error", "train/token_mult_prob_error"):
        expected = [step[name] for step in read_lines(unbroken / "metrics.jsonl")[1:]]
        assert [step[name] for step in found[1:]] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("staleness", "lags"), [(0, [2, 2, 0]), (3, [2, 2, 2])])
def test_another_staleness_starts_after_what_was_in_flight(unbroken, tmp_path, staleness, lags):
    start = f"resume={unbroken}/checkpoints/step_3"
    metrics = train(tmp_path, start, f"train.staleness={staleness}", "checkpoint.every=0")
    assert [step["train/lag"] for step in metrics[4:]] == lags
    assert all(step["train/token_mult_prob_error"] == 1 for step in metrics[1:])
    assert read_lines(tmp_path / "batches.jsonl") == read_lines(unbroken / "batches.jsonl")


def test_a_resume_that_turns_staleness_on_corrects_for_it(model_folder, tmp_path):
    metrics = train(tmp_path, *stale(model_folder(), "train.staleness=0", "train.steps=1"))
    record = json.loads((tmp_path / "checkpoints/step_1/checkpoint.json").read_text())
    assert (record["format"], "in_flight" in record) == (1, False)
    assert not {"train/lag", "train/correction_fraction", "timing/wait"} & metrics[1].keys()
    metrics = train(tmp_path, f"resume={tmp_path}", "train.staleness=1", "train.steps=3")
    assert metrics[3]["train/lag"] == 1 and "train/correction_fraction" in metrics[3]


def test_an_epoch_counts_the_stored_steps_at_their_own_size(model_folder, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": f"Say {n}."} for n in range(21)])
    chosen = "dataset=file", f"dataset.path={data}", "eval.every=0", "train.steps=1"
    train(run := tmp_path / "run", *stale(model_folder(), *chosen))
    train(run, f"resume={run}", "train.epochs=1", "train.batch_size=6")
    batches = [step["rows"] for step in read_lines(run / "batches.jsonl")]
    assert list(map(len, batches)) == [3, 3, 3, 6, 6]
    assert len({row for batch in batches for row in batch}) == 21


def test_a_resume_that_would_draw_other_prompts_is_refused(unbroken, tmp_path):
    with pytest.raises(UsageError, match="step 4's rollouts in flight.* other prompts"):
        train(tmp_path / "run", f"resume={unbroken}/checkpoints/step_3", "seed=1")
    assert not (tmp_path / "run/config.json").exists()


def test_damaged_rollouts_are_noticed(unbroken, tmp_path, capsys):
    run = shutil.copytree(unbroken, tmp_path / "run")
    file = run / "checkpoints/step_6/in_flight/step_7/rollouts.json"
    file.write_text(file.read_text().replace("rewards", "Rewards"))
    train(run, f"resume={run}")
    assert "rollouts.json does not match its checksum. Using step_5" in capsys.readouterr().err
    assert evidence(run) == evidence(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dynamic sampling", "episodes", "distillation"])
def test_each_kind_of_training_repeats_across_a_resume(model_folder, tmp_path, kind):
    rows = [{"prompt": f"Say {n}.", "hard": n % 3 == 0} for n in range(60)]
    data = write_lines(tmp_path / "rows.jsonl", rows)
    chosen, metric = {
        "dynamic sampling": (
            f"algorithm=dapo train.minibatches=2 dataset=file dataset.path={data} "
            f"{FAILING.replace('down', 'hard')} algorithm.overlong_buffer=0 "
            "algorithm.mask_truncated=false",
            "train/rollouts",
        ),
        "episodes": (
            f"environment.dialogue={AGENTS}:Chatter dataset.reward=null adapter=lora "
            "algorithm.kl_coef=0.1 sampling.max_new_tokens=40 sampling.stop=[e,t,a,o,i,n,s,r]",
            "train/turns",
        ),
        "distillation": (
            f"algorithm=distill algorithm.teacher={model_folder(seed=1)} dataset.reward=null",
            "train/tokens",
        ),
    }[kind]
    short = "checkpoint.every=3", "train.steps=5", "eval.every=0"
    metrics = train(tmp_path / "a", *stale(model_folder(), *chosen.split(), *short))
    assert all(step["train/token_mult_prob_error"] == 1 for step in metrics)
    assert all(step["train/grad_norm"] > 0 for step in metrics)
    assert max(step[metric] for step in metrics[3:]) > 1
    assert metrics[-1]["train/stale_prob_error"] > 1
    train(tmp_path / "b", f"resume={tmp_path}/a/checkpoints/step_3")
    assert evidence(tmp_path / "b") == evidence(tmp_path / "a")
