"""A run as the model of another run, or of an evaluation."""

import shutil

import pytest

from rlexp import api
from rlexp.errors import UsageError
from tests.commands import DIGITS, read_lines, results, small, train, write_lines

KL = "algorithm.kl_coef=0.1"


@pytest.mark.parametrize("layout", ["tp1", "tp2"])
def test_a_run_starts_another_as_its_export_would_and_is_not_needed_again(
    model_folder, tmp_path, on_layout
):
    sft, run, moved = tmp_path / "sft", tmp_path / "run", tmp_path / "moved"
    train(
        sft, *small(model_folder("llama_untied"), "algorithm=sft", "model.tie_word_embeddings=true")
    )
    api.export_model(sft, tmp_path / "export", dtype="float32")
    train(tmp_path / "expected", *small(tmp_path / "export", KL, *on_layout))
    metrics = train(run, *small(sft, KL, "train.steps=2", *on_layout))
    assert metrics[1]["train/kl_penalty"] < 1e-9 < metrics[2]["train/kl_penalty"]

    shutil.rmtree(sft)
    run.rename(moved)
    train(tmp_path / "fork", f"resume={moved}", "train.steps=3")
    train(tmp_path / "fork", f"resume={tmp_path}/fork", "train.steps=4")
    metrics = train(moved, f"resume={moved}", "train.steps=3")
    assert results(moved)[1:] == results(tmp_path / "expected")[1:]
    scored = api.evaluate(api.load_config(f"model.name={moved}", "logger=none"), out=tmp_path / "e")
    assert scored.score == metrics[-1]["validation/reward"]


def test_a_run_with_no_checkpoint_is_no_model(model_folder, tmp_path):
    train(tmp_path / "a", *small(model_folder(), "checkpoint.every=0", "train.steps=1"))
    with pytest.raises(UsageError, match="There is no checkpoint in"):
        train(tmp_path / "b", *small(tmp_path / "a"))


@pytest.fixture(scope="module")
def files(model_folder, tmp_path_factory):
    """A run that was trained on one file, and evaluated on 4 rows of another."""
    folder = tmp_path_factory.mktemp("files")
    for name, count in (("train", 30), ("test", 70), ("other", 9)):
        write_lines(folder / f"{name}.jsonl", [{"prompt": f"{name} {n}"} for n in range(count)])
    (folder / ".elsewhere").mkdir()
    shutil.copy(folder / "test.jsonl", folder / ".elsewhere/train.jsonl")
    data = (f"dataset.path={folder}/train.jsonl", f"dataset.eval_path={folder}/test.jsonl")
    sizes = ("dataset.eval_size=4", "sampling.max_new_tokens=3", "train.steps=1")
    train(folder / "run", *small(model_folder(), "dataset=file", *data, *sizes))
    return folder


PRESET = f"dataset=gsm8k dataset.template=null {DIGITS} sampling.max_new_tokens=3 model.name=MODEL"


@pytest.mark.parametrize(
    ("overrides", "scored"),
    [
        (f"{PRESET} dataset.path=test.jsonl", "70 of 70 rows of test.jsonl"),
        (f"{PRESET} dataset.path=.", "70 of 70 rows of . (split test)"),
        (f"{PRESET} dataset.path=. dataset.eval_size=64", "64 of 70 rows"),
        (f"{PRESET} dataset.path=test.jsonl dataset.eval_size=5", "5 of 70 rows"),
        ("model.name=run", "70 of 70 rows of /"),
        ("model.name=run dataset.eval_size=6", "6 of 70 rows"),
        ("model.name=run dataset.eval_path=other.jsonl", "9 of 9 rows of other.jsonl"),
        ("resume=run dataset.path=.elsewhere/train.jsonl", "70 of 70 rows of .elsewhere/train"),
        ("resume=run", "70 of 70 rows"),
        ("resume=run dataset.path=other.jsonl", "9 of 9 rows of other.jsonl"),
        (f"model.name=run dataset=arithmetic {DIGITS}", "256 of 800 rows of the generated task"),
    ],
)
def test_an_evaluation_scores_the_whole_split_and_says_what_it_scored(
    files, model_folder, tmp_path, monkeypatch, capsys, overrides, scored
):
    monkeypatch.chdir(files)
    words = overrides.replace("MODEL", model_folder()).split()
    api.evaluate(api.load_config(*words, "logger=none", "cluster.device=cpu"), out=tmp_path)
    last = capsys.readouterr().out.splitlines()[-1]
    assert scored in last and last.endswith("rewards.py:digits")
    assert len(read_lines(tmp_path / "samples.jsonl")) == int(scored.split()[0])
