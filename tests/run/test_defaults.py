"""What a run does with no setting to ask for it."""

import itertools
import json
import shutil
import subprocess
from dataclasses import asdict

import numpy as np
import PIL.Image
import pytest
import torch

import rlexp
from rlexp.checkpoints.folder import saved_steps
from rlexp.errors import RunError, UsageError
from rlexp.generation import engine
from rlexp.plan.rows import read_training_rows
from rlexp.tracking.upgrade import upgraded
from tests import tiny
from tests.commands import command, plan, read_lines, small, status, train, write_lines

SHORT = "train.steps=1", "eval.every=0"


@pytest.mark.parametrize("preset", ["dapo", "gspo", "cispo"])
def test_a_preset_that_its_clip_defines_makes_several_updates(preset):
    def updates(*overrides):
        config = rlexp.load_config(f"algorithm={preset}", *overrides)
        return config.train.minibatches, config.algorithm.updates_per_rollout

    assert [updates(), updates("train.batch_size=3")] == [(4, 1), (3, 1)]
    assert [updates("train.batch_size=1"), updates("train.minibatches=1")] == [(1, 2), (1, 1)]


def test_gspos_clip_acts(model_folder, tmp_path):
    (step,) = train(tmp_path, *small(model_folder(), "algorithm=gspo", *SHORT))
    assert step["train/clip_fraction"] > 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_16_bit_run_corrects_for_its_mismatch(model_folder, tmp_path, dtype):
    (step,) = train(tmp_path, *small(model_folder(), f"model.dtype={dtype}", *SHORT))
    assert ("train/correction_fraction" in step) == (dtype == "bfloat16")


def test_a_mismatch_beyond_rounding_saves_and_stops(model_folder, tmp_path, monkeypatch):
    tempered = engine.tempered
    monkeypatch.setattr(engine, "tempered", lambda logits, *more: tempered(1.1 * logits, *more))
    with pytest.raises(RunError, match="rounding cannot explain"):
        train(tmp_path, *small(model_folder(), "eval.every=0"))
    assert [path.name for path in saved_steps(tmp_path)] == ["step_1"]
    assert len(train(tmp_path, f"resume={tmp_path}", "backend.on_mismatch=warn")) == 3


def test_a_few_tokens_that_are_far_off_stop_a_16_bit_run(model_folder, tmp_path, monkeypatch):
    tempered, calls = engine.tempered, itertools.count()

    def sometimes_forced(logits, *more):
        return tempered(
            logits + 30 * (next(calls) == 2) * (torch.arange(logits.shape[-1]) == 9), *more
        )

    monkeypatch.setattr(engine, "tempered", sometimes_forced)
    longer = "model.dtype=bfloat16", "sampling.max_new_tokens=24"
    with pytest.raises(RunError, match="rounding cannot explain"):
        train(tmp_path, *small(model_folder(), *longer, *SHORT))


@pytest.mark.parametrize(
    "media",
    [
        {"audio": np.zeros(4)},
        {"figure": PIL.Image.new("L", (1, 1))},
        {"prompt": "<image> Look.", "image_path": "a.png"},
        {"prompt": [{"role": "user", "content": "Look.", "images": ["a.png"]}]},
    ],
)
def test_media_that_the_model_would_not_get_is_refused(model_folder, tmp_path, media):
    with pytest.raises(UsageError, match="row 1: .* holds images, sound or video"):
        train(tmp_path, *small(model_folder(), *SHORT), dataset=[{"prompt": "Look."} | media])


def test_empty_media_and_a_mere_address_are_not_refused(model_folder, tmp_path):
    row = {"prompt": "Name it.", "image": float("nan"), "images": [None], "image_url": "a.png"}
    assert len(train(tmp_path, *small(model_folder(), *SHORT), dataset=[row])) == 1


def test_yarns_context_counts(model_folder):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    shutil.copytree(model_folder("qwen3"), folder := f"{model_folder('qwen3')}_yarn")
    tiny.config("qwen3", rope_parameters=yarn | {"rope_theta": 1e4}).save_pretrained(folder)
    assert plan(*small(folder)).policy.reader.max_length == 512


def test_an_export_is_not_scored_on_what_it_was_trained_on(model_folder, tmp_path):
    rows = [{"prompt": f"Row {number}"} for number in range(40)]
    data = "dataset=file", "sampling.max_new_tokens=4"
    file = f"dataset.path={write_lines(tmp_path / 'rows.jsonl', rows)}"
    metrics = train(tmp_path / "run", *small(model_folder(), *data, file))
    out = rlexp.export_model(tmp_path / "run", tmp_path / "out")
    copy = f"dataset.path={write_lines(tmp_path / 'copy.jsonl', rows[::-1])}"
    config = rlexp.load_config(*small(out, *data, copy, "dataset.eval_size=null"))
    scored = rlexp.evaluate(config, out=tmp_path / "score")
    assert status(scored.path)["rows"]["held_out"] == 16
    assert scored.score == pytest.approx(metrics[-1]["validation/reward"])


def held_out_count(*overrides):
    return len(plan(*overrides).corpus.held_out)


def test_trained_rows_are_known_under_another_template_or_with_tools(model_folder, tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": f"Row {n}"} for n in range(40)])
    data = "dataset=file", "sampling.max_new_tokens=4", "adapter=lora", "train.steps=1"
    worded = "dataset.template='Q {prompt}'", "dataset.system_prompt=Hi"
    train(tmp_path / "run", *small(model_folder(), *data, f"dataset.path={rows}", *worded))
    out = rlexp.export_model(tmp_path / "run", tmp_path / "out", adapter=True)
    other = write_lines(tmp_path / "other.jsonl", [{"prompt": "Other"}])
    data += f"dataset.path={other}", f"dataset.eval_path={rows}", "dataset.eval_size=null"
    tools = "environment.tools=rlexp.datasets.tasks.lookup:lookup"
    assert held_out_count(*small(out, *data)) == 16
    assert held_out_count(*small(model_folder(), *data, f"adapter.path={out}")) == 16
    assert len(read_training_rows(rlexp.load_config(*small(out, *data, tools))).held_out) == 16


def test_rows_that_differ_in_their_own_system_message_are_other_tasks(model_folder, tmp_path):
    rows = [{"system": f"Text {n}", "prompt": "Sum it up.", "completion": "Ok"} for n in range(9)]
    files = write_lines(tmp_path / "a.jsonl", rows[:5]), write_lines(tmp_path / "b.jsonl", rows[4:])
    data = "dataset=file", f"dataset.path={files[0]}", f"dataset.eval_path={files[1]}"
    assert held_out_count(*small(model_folder(), "algorithm=sft", *data)) == 4


def test_seeds_that_read_the_same_rows_under_two_encodings_are_pooled(model_folder, tmp_path):
    runs = [tmp_path / "a", tmp_path / "b"]
    train(runs[0], *small(model_folder(), *SHORT))
    train(runs[1], *small(model_folder(), *SHORT, "seed=1", "dataset.encoding=cp1252"))
    assert not any("Ranked" in verdict.text for verdict in rlexp.compare(runs).verdicts)


def test_a_stored_runs_lookup_tool_is_found_where_it_is_now():
    stored = asdict(today := rlexp.load_config("environment=lookup"))
    stored["environment"]["tools"] = ["rlexp.data.lookup:lookup"]
    assert upgraded(stored)["environment"]["tools"] == today.environment.tools


def test_a_stored_run_keeps_the_defaults_of_its_day(model_folder, tmp_path):
    rows = [{"prompt": f"Café {number}"} for number in range(12)]
    for name, own in (("rows", rows[:8]), ("held", rows[6:])):
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in own)
        (tmp_path / f"{name}.jsonl").write_text("".join(lines), encoding="cp1252")
    data = f"dataset.path={tmp_path}/rows.jsonl", f"dataset.eval_path={tmp_path}/held.jsonl"
    then = "dataset.encoding=cp1252", "dataset.eval_pick=first", "dataset.eval_size=3"
    then += "algorithm=gspo", "train.minibatches=1", "dataset.judge.key_variable=OPENAI_API_KEY"
    train(run := tmp_path / "run", *small(model_folder(), *data, *then, "train.steps=1"))
    stored = json.loads((run / "config.json").read_text())
    del (
        stored["dataset"]["encoding"],
        stored["dataset"]["eval_pick"],
        stored["train"]["minibatches"],
    )
    (run / "config.json").write_text(json.dumps(stored))
    train(run, f"resume={run}", "train.steps=2")
    held_out = [each["prompt"] for each in read_lines(run / "held_out_samples.jsonl")]
    assert held_out == ["Café 6", "Café 7", "Café 8"] * 3
    now = json.loads((run / "config.json").read_text())
    assert (now["train"]["minibatches"], now["dataset"]["judge"]["key_variable"]) == (1, None)


@pytest.mark.parametrize(
    "own", ["dataset.path=a.csv", "dataset.eval_path=a.csv", "dataset.mix=[{path:a.csv}]"]
)
def test_own_rows_do_not_inherit_a_built_in_tasks_limits(own):
    def limits(*overrides):
        config = rlexp.load_config(*overrides)
        return config.sampling.max_new_tokens, config.dataset.eval_size

    assert (limits(), limits(own)) == ((16, 256), limits("dataset=file", own))
    assert limits(own, "sampling.max_new_tokens=16") == (16, None)
    for task in ("arithmetic", "lookup", "reasoning_gym", "file"):
        assert rlexp.load_config(f"dataset={task}", own).dataset.reward == "auto"


@pytest.mark.parametrize(
    ("answer", "is_graded"),
    [
        *((each, True) for each in (7, "-1,234.5", "$18", "3/4", "12 square metres", [1, 2])),
        *((each, True) for each in ("Half of 8 is 4.\n#### 4", r"So \boxed{4}.")),
        *((each, False) for each in ("Paris", "He was born in 1952", "3 of them went home early")),
    ],
)
def test_own_rows_are_graded_by_number_unasked_only_if_their_answers_are_numbers(
    tmp_path, answer, is_graded
):
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": "?", "answer": answer}])
    config = rlexp.load_config(f"dataset.path={rows}")
    if is_graded:
        assert len(read_training_rows(config).train) == 1
    else:
        with pytest.raises(UsageError, match=r"line 1: .* choose how to grade .* exact"):
            read_training_rows(config)


@pytest.mark.parametrize(("given", "limit"), [([], 256), (["sampling.max_new_tokens=16"], 16)])
def test_rows_from_python_do_not_inherit_the_default_tasks_limit(
    model_folder, tmp_path, given, limit
):
    model = f"model.name={model_folder(max_position_embeddings=512)}"
    quick = "train.steps=1", "train.batch_size=1", "algorithm.group_size=2", "logger=none"
    train(tmp_path, model, *quick, *given, dataset=[{"prompt": "One?", "answer": 1}])
    assert json.loads((tmp_path / "config.json").read_text())["sampling"]["max_new_tokens"] == limit


def test_max_turns_goes_with_tools_from_python(model_folder, tmp_path):
    def ring() -> str:
        """Rings."""
        return "Rung."

    model = model_folder(max_position_embeddings=1024)
    assert train(tmp_path, *small(model, *SHORT, "environment.max_turns=2"), tools=[ring])


def test_an_unknown_command_is_called_that():
    result = subprocess.run(command("exprot", "a"), capture_output=True, text=True)
    assert result.returncode == 2 and "no command exprot. Did you mean export?" in result.stderr
