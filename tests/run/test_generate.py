"""`rlexp generate`, and the docs' recipes with it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import rlexp
from rlexp.errors import UsageError
from rlexp.plan.rows import read_training_rows
from rlexp.run.sample_file import SampleFile
from tests import commands
from tests.commands import DIGITS, read_lines, train, write_lines
from tests.runtime.refits import EVEN

ROWS = [{"question": f"{n} + 1?", "answer": n + 1, "id": f"é{n}"} for n in range(7)]


@pytest.fixture
def settings(model_folder, tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", ROWS)
    sizes = "sampling.max_new_tokens=6", "backend.max_sequences=3", "cluster.device=cpu"
    return f"model.name={model_folder()}", f"dataset.path={rows}", *sizes


def generate(out, *overrides, **inputs):
    config = rlexp.load_config(*overrides, "eval.samples=3", "eval.temperature=1")
    return read_lines(rlexp.generate(config, out=out, **inputs))


def test_every_row_is_sampled_in_order_and_sft_reads_the_file(settings, model_folder, tmp_path):
    out, system = tmp_path / "new/samples.jsonl", "dataset.system_prompt=Add."
    result = commands.rlexp("generate", *settings, system, "eval.samples=3", "--out", out)
    assert result.returncode == 0, result.stderr
    lines = read_lines(out)
    assert [(each["columns"], each["sample"]) for each in lines] == [
        (row, n) for row in ROWS for n in range(3)
    ]
    assert "reward" not in lines[0] and len({each["completion"] for each in lines}) > 15
    assert lines == generate(tmp_path / "python.jsonl", *settings, system)
    sft = rlexp.load_config("algorithm=sft", f"dataset.path={out}", "eval.every=0")
    first = read_training_rows(sft).train[0]
    assert [each["content"] for each in first.prompt.messages + first.turns] == [
        "Add.",
        "0 + 1?",
        lines[0]["completion"],
    ]


def test_a_stopped_one_goes_on_to_the_same_file(settings, tmp_path, monkeypatch):
    whole, append = generate(tmp_path / "whole.jsonl", *settings, DIGITS), SampleFile.append
    assert all(each["reward"] == each["rewards"]["digits"] for each in whole)

    def stop_in_the_second(file, records):
        if is_second := bool(read_lines(file.path)):
            records = records[:4]
        append(file, records)
        if is_second:
            file.path.write_text(file.path.read_text() + '{"prompt": "to')
            raise KeyboardInterrupt

    out = tmp_path / "stopped.jsonl"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SampleFile, "append", stop_in_the_second)
        generate(out, *settings, DIGITS)
    torn = out.read_text()
    with pytest.raises(UsageError, match="begun with another seed"):
        generate(out, *settings, DIGITS, "seed=1")
    assert out.read_text() == torn
    assert generate(out, *settings, DIGITS, "train.micro_batch_tokens=64") == whole
    assert generate(out, *settings, DIGITS) == whole


def test_no_file_of_the_users_is_lost(settings, tmp_path):
    with pytest.raises(UsageError, match="did not begin it"):
        generate(tmp_path / "rows.jsonl", *settings)
    kept = generate(out := tmp_path / "out.jsonl", *settings)[1::2]
    with pytest.raises(UsageError, match="line 1: this is not as rlexp generate left it"):
        generate(write_lines(out, kept), *settings)
    assert (read_lines(out), read_lines(tmp_path / "rows.jsonl")) == (kept, ROWS)


def test_a_saved_run_samples_as_its_evaluation_does(settings, tmp_path):
    train(
        tmp_path / "run",
        *settings,
        "algorithm=sft",
        "train.steps=2",
        "train.lr=0.01",
        "logger=none",
        "dataset.eval_size=2",
    )
    others = [{"prompt": f"Why {n}?"} for n in range(4)]
    config = rlexp.load_config(
        f"model.name={tmp_path / 'run'}", "dataset=file", *settings[2:], "eval.temperature=0"
    )
    own = {"dataset": others, "rewards": [lambda completions, **_: list(map(len, completions))]}
    generated = read_lines(rlexp.generate(config, out=tmp_path / "a.jsonl", **own))
    scored = read_lines(
        rlexp.evaluate(config, out=tmp_path / "scored", **own).path / "samples.jsonl"
    )
    assert [(e["completion"], e["reward"]) for e in generated] == [
        (e["completion"], e["reward"]) for e in scored
    ]


def test_an_episode_is_written_as_its_messages_with_its_tools(model_folder, tmp_path):
    def ring() -> str:
        """Rings."""
        return "Rung."

    model = f"model.name={model_folder(max_position_embeddings=1024)}"
    given = {"dataset": [{"prompt": "Ring."}], "tools": [ring]}
    lines = generate(out := tmp_path / "a.jsonl", model, "sampling.max_new_tokens=9", **given)
    assert lines[0]["completion"][0]["role"] == "assistant" and "Rings." in str(lines[0]["tools"])
    sft = rlexp.load_config("algorithm=sft", f"dataset.path={out}", "eval.every=0")
    assert read_training_rows(sft).train[0].prompt.tools


@pytest.mark.parametrize("layout", ["tp2", "dp2"])
def test_it_writes_the_same_under_any_layout(settings, tmp_path, on_layout):
    alone = generate(tmp_path / "alone.jsonl", *settings)
    assert generate(tmp_path / "cut.jsonl", *settings, *on_layout) == alone


@pytest.mark.vllm
def test_vllm_writes_the_same_greedy_samples(settings, model_folder, tmp_path):
    model = f"model.name={model_folder(**EVEN)}"
    configs = (
        rlexp.load_config(model, *settings[1:], "eval.temperature=0", f"backend={name}")
        for name in ("torch", "vllm")
    )
    ours, theirs = (
        read_lines(rlexp.generate(c, out=tmp_path / f"{n}.jsonl")) for n, c in enumerate(configs)
    )
    assert ours == theirs and len(ours) == len(ROWS)


def test_the_docs_recipes_work(settings, tmp_path):
    def by_row(completions, answer, **_):
        return [float(n % 3 < int(each) % 4) for n, each in enumerate(answer)]

    generate(tmp_path / "samples.jsonl", *settings, rewards=[by_row])
    lines = [each | {"truncated": False} for each in read_lines(tmp_path / "samples.jsonl")]
    write_lines(tmp_path / "samples.jsonl", lines)
    page = (Path(__file__).parents[2] / "docs/sampling.md").read_text()
    for recipe in re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        subprocess.run([sys.executable, "-c", recipe], cwd=tmp_path, check=True)
    assert read_lines(tmp_path / "kept.jsonl") == [each for each in lines if each["reward"]]
    assert read_lines(tmp_path / "medium.jsonl") == [ROWS[n] for n in (0, 1, 4, 5)]
