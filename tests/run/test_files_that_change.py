"""A run, its exports and its scores, while the files around them change."""

import shutil

import pytest

import rlexp
from rlexp.checkpoints.claims import Claim
from rlexp.checkpoints.export.weights import SavedWeights
from rlexp.checkpoints.folder import prune, saved_steps
from rlexp.errors import UsageError
from rlexp.run.evaluation_run import EvaluationRun
from rlexp.run.recorder import Recorder
from tests.commands import small, status, train


def before(monkeypatch, owner, method, action):
    """Does something once, just before the first call of a method."""
    original, actions = getattr(owner, method), [action]

    def disturbed(*arguments, **keywords):
        while actions:
            actions.pop()()
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, method, disturbed)


def test_a_source_that_moves_costs_no_step(model_folder, tmp_path, monkeypatch):
    source = shutil.copytree(model_folder(), tmp_path / "source")
    before(monkeypatch, Recorder, "record", lambda: source.rename(tmp_path / "moved"))
    train(tmp_path / "run", *small(source, "eval.every=0"))
    out = rlexp.export_model(tmp_path / "run", tmp_path / "out")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (out / name).read_bytes() == (tmp_path / "moved" / name).read_bytes()


def test_no_adapter_is_merged_into_a_base_that_changed(model_folder, tmp_path, monkeypatch):
    base, other = shutil.copytree(model_folder(), tmp_path / "base"), model_folder(seed=1)
    before(monkeypatch, Recorder, "record", lambda: shutil.copy(f"{other}/model.safetensors", base))
    train(tmp_path / "run", *small(base, "adapter=lora", "eval.every=0"))
    with pytest.raises(UsageError, match="not those that the adapter was trained on"):
        rlexp.export_model(tmp_path / "run", tmp_path / "out")


@pytest.mark.parametrize("reader", ["export", "eval"])
def test_a_checkpoint_that_is_being_read_is_not_pruned(model_folder, tmp_path, monkeypatch, reader):
    train(run := tmp_path / "run", *small(model_folder(), "checkpoint.every=2"))
    old = run / "checkpoints/step_2"
    if reader == "export":
        before(monkeypatch, SavedWeights, "read", lambda: prune(run, 1))
        rlexp.export_model(old, tmp_path / "out")
    else:
        before(monkeypatch, EvaluationRun, "execute", lambda: prune(run, 1))
        rlexp.evaluate(rlexp.load_config(*small(old)), out=tmp_path / "score")
    assert old.exists()
    prune(run, 1)
    assert not old.exists()


def test_an_export_removes_what_a_killed_one_left(model_folder, tmp_path):
    train(tmp_path / "run", *small(model_folder(), "train.steps=1", "eval.every=0"))
    for name in (".out.killed00/model", ".out.running0/model", ".out.theusers/notes"):
        (tmp_path / name).mkdir(parents=True)
    (mark := tmp_path / ".out.running0/in_use").touch()
    claim = Claim(mark)
    rlexp.export_model(tmp_path / "run", tmp_path / "out")
    claim.release()
    assert sorted(p.name for p in tmp_path.glob(".out.*")) == [".out.running0", ".out.theusers"]


def test_an_empty_status_blocks_neither_a_report_nor_a_resume(model_folder, tmp_path):
    train(tmp_path, *small(model_folder(), "eval.every=0"))
    (tmp_path / "status.json").write_text("")
    assert "is interrupted, at step 3" in rlexp.compare(tmp_path).verdicts[0].text
    assert len(train(tmp_path, f"resume={tmp_path}", "train.steps=4")) == 4
    assert (status(tmp_path)["state"], saved_steps(tmp_path)[0].name) == ("finished", "step_4")
