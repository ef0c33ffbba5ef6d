"""What format 2 stored opens whole: a LoRA run on format 1's model. It is never written anew."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rlexp
from tests.commands import read_lines, train

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_2", tmp_path / "stored"))
    shutil.copytree(FIXTURES / "format_1/model", "model")
    shutil.copy(FIXTURES / "format_1/rewards.py", ".")
    return Path("run").resolve()


def test_it_resumes_as_it_did(run):
    found, expected = train(run, "resume=run", "train.steps=4"), read_lines(Path("continued.jsonl"))
    for name in ("train/reward", "train/grad_norm", "train/kl_penalty"):
        values = [step[name] for step in expected[3:]]
        assert all(values)
        assert [step[name] for step in found[3:]] == pytest.approx(values, rel=1e-3)


def test_it_exports_as_it_did(run):
    factors = load_file("adapter.safetensors")
    adapter = rlexp.export_model(run, "adapter", adapter=True) / "adapter_model.safetensors"
    torch.testing.assert_close(load_file(adapter), factors, rtol=0, atol=0)

    (shard,) = rlexp.export_model(run, "merged", source="model").glob("*.safetensors")
    layer = "model.layers.1.mlp.up_proj"
    a, b = (factors[f"base_model.model.{layer}.lora_{factor}.weight"] for factor in "AB")
    base = load_file("model/model.safetensors")[f"{layer}.weight"]
    assert b.any()
    torch.testing.assert_close(load_file(shard)[f"{layer}.weight"], base + 32 / 2 * b @ a)
