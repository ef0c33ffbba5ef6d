"""Keeping the best checkpoints, and stopping early."""

from dataclasses import asdict

import pytest

from rlexp import api
from rlexp.checkpoints.folder import saved_steps, step_of
from rlexp.errors import UsageError
from rlexp.tracking.scores import HeldOutScores, is_measured_alike
from rlexp.tracking.upgrade import unrecorded_stretch
from tests.commands import DIGITS, read_lines, small, status, train
from tests.fixtures.rewards import HELD_OUT


def kept(run):
    return [step_of(path) for path in saved_steps(run)], (run / "best").resolve().name


def test_the_best_checkpoints_stay_and_patience_ends_the_run(model_folder, tmp_path, capsys):
    run = tmp_path / "run"
    options = ("train.steps=8", "eval.every=1", "checkpoint.keep=1", "checkpoint.keep_best=2")
    train(run, *small(model_folder(), *options, "eval.patience=3", f"{DIGITS}_but_for_a_script"))
    assert kept(run) == ([5, 4, 2], "step_2")
    assert status(run).items() >= {"state": "finished", "step": 5, "stopped_early": 5}.items()
    saved = read_lines(run / "held_out_samples.jsonl")
    assert [sample["reward"] for sample in saved[::16]] == HELD_OUT[:6]
    assert "Its best was held-out reward 0.900 at step 2." in api.compare(run).verdicts[-1].text

    named, numbered = (
        next(api.export_model(run / source, tmp_path / source).glob("*.safetensors"))
        for source in ("best", "checkpoints/step_2")
    )
    assert named.read_bytes() == numbered.read_bytes()

    assert len(train(run, f"resume={run}")) == 6
    assert "The run has stopped early" in capsys.readouterr().out
    train(run, f"resume={run}", "eval.patience=null")
    assert (kept(run), status(run)["stopped_early"]) == (([8, 6, 2], "step_6"), None)

    train(run, f"resume={run}/checkpoints/step_2", "train.steps=3")
    assert kept(run) == ([3, 2], "step_2")


def test_a_loss_is_best_when_lowest_and_a_tie_goes_to_the_earlier_step():
    scores = HeldOutScores("loss", {0: 3.0, 2: 1.0, 4: float("nan"), 6: 1.0})
    assert scores.ranking == [2, 6, 0]
    assert [scores.should_stop_early(patience) for patience in (2, 3, None)] == [True, False, False]


def test_best_is_explained_where_a_run_has_none(model_folder, tmp_path):
    train(tmp_path / "run", *small(model_folder(), "train.steps=1", "eval.every=0"))
    with pytest.raises(UsageError, match="only with checkpoint.keep_best=1"):
        api.export_model(tmp_path / "run/best", tmp_path / "out")
    with pytest.raises(UsageError, match="eval.every=0 turns those off"):
        api.load_config("eval.patience=2", "eval.every=0")


def test_scores_by_another_reward_are_ranked_apart(model_folder, tmp_path):
    options = "eval.every=1", "checkpoint.keep=1", "checkpoint.keep_best=1", "eval.patience=3"
    scripted = f"{DIGITS}_but_for_a_script"
    train(tmp_path, *small(model_folder(), *options, "train.steps=8", scripted))
    assert (kept(tmp_path), status(tmp_path)["step"]) == (([5, 2], "step_2"), 5)
    smaller = scripted.replace("=", "=0.1*")
    train(tmp_path, f"resume={tmp_path}", smaller)
    assert kept(tmp_path) == ([8, 6, 2], "step_6")


def test_a_damaged_checkpoint_is_not_the_best(model_folder, tmp_path):
    options = "eval.every=1", "checkpoint.keep=1", "checkpoint.keep_best=2", "train.steps=5"
    train(tmp_path, *small(model_folder(), *options, f"{DIGITS}_but_for_a_script"))
    weights = next((tmp_path / "best/weights").glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    train(
        tmp_path,
        f"resume={tmp_path}",
        "train.steps=6",
        "eval.every=5",
        DIGITS + "_but_for_a_script",
    )
    assert 2 not in kept(tmp_path)[0]


@pytest.mark.parametrize(
    ("change", "is_alike"),
    [
        ("train.lr=1e-3", True),
        ("sampling.max_new_tokens=9", False),
        ("dataset.answer_key=fixed", False),
        ("dataset.chat_template_kwargs={enable_thinking:false}", False),
    ],
)
def test_a_setting_that_changes_the_held_out_score_starts_a_new_ranking(change, is_alike):
    earlier = unrecorded_stretch(asdict(api.load_config()), {})
    assert is_measured_alike(earlier, asdict(api.load_config(change)), {}) == is_alike
