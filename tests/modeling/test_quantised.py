"""FP8 and MXFP4 checkpoints, against what stock transformers makes of them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

import rlexp
from rlexp.errors import UsageError
from rlexp.modeling.loading import ModelSpec, skeleton
from rlexp.modeling.source import read_config
from rlexp.modeling.stored import StoredWeights, TensorFiles
from tests import oracle, tiny
from tests.commands import small, train


def rewrite(folder, pack, **settings):
    torch.manual_seed(0)
    stored = load_file(file := folder / "model.safetensors")
    save_file(
        {k: v for pair in stored.items() for k, v in pack(*pair).items()}, file, {"format": "pt"}
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def as_fp8(key, weight):
    if not key.endswith("proj.weight"):
        return {key: weight.clone()}
    scales = torch.rand(len(weight) // 4, weight.shape[1] // 4) / 200
    return {key: (weight * 300).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}


def as_mxfp4(key, weight):
    if not key.endswith(("gate_up_proj", "down_proj")):
        return {key: weight.clone()}
    shape = len(weight), weight.shape[2], weight.shape[1] // 32
    blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
    return {f"{key}_blocks": blocks, f"{key}_scales": torch.randint(119, 123, shape).byte()}


@pytest.fixture(params=["fp8", "mxfp4"])
def quantised(request, tmp_path):
    """Returns a folder, and the quantised weights as stock transformers loads them."""
    if request.param == "fp8":
        tiny.save(tmp_path / "model", "qwen3_moe")
        rewrite(tmp_path / "model", as_fp8, quant_method="fp8", weight_block_size=[4, 4])
        options = {"dtype": torch.float32}
    else:
        tiny.save(tmp_path / "model", "gpt_oss", hidden_size=64, intermediate_size=32)
        rewrite(tmp_path / "model", as_mxfp4, quant_method="mxfp4")
        options = {"dtype": torch.bfloat16, "quantization_config": Mxfp4Config(dequantize=True)}
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "model", **options).state_dict()
    return tmp_path / "model", {n: t.float() for n, t in stock.items() if n.endswith("_proj")}


def test_a_rank_decodes_only_its_own_experts_to_stocks_values(quantised, monkeypatch):
    folder, stock = quantised
    stored, sizes = StoredWeights(folder, skeleton(ModelSpec(str(folder), True))), []
    read = TensorFiles.read

    def counted(*arguments):
        sizes.append((found := read(*arguments)).numel())
        return found

    monkeypatch.setattr(TensorFiles, "read", counted)
    for name, expected in stock.items():
        assert torch.equal(stored.read(name).float(), expected)
        sizes.clear()
        part = stored.read(name, (range(2, 4), (1, 2, 5), range(expected.shape[2])))
        assert torch.equal(part.float(), expected[2:4, [1, 2, 5]])
        assert sum(sizes) == expected[2:4].numel()


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_an_export_is_a_plain_model(quantised, tmp_path, adapter):
    folder, stock = quantised
    settings = f"adapter={adapter}", "train.steps=1", "eval.every=0", "train.lr=1e-4"
    train(tmp_path / "run", *small(folder, *settings))
    rlexp.export_model(tmp_path / "run", tmp_path / "out")
    shutil.rmtree(folder)
    assert "quantization" not in (tmp_path / "out/config.json").read_text()
    exported = oracle.stock_model(tmp_path / "out").state_dict()
    assert all(0 < oracle.relative_error(exported[n], each) < 1e-2 for n, each in stock.items())


def test_another_method_is_refused_by_name(tmp_path):
    tiny.save(tmp_path, "llama")
    rewrite(tmp_path, lambda key, weight: {key: weight.clone()}, quant_method="awq")
    with pytest.raises(UsageError, match="quantised with awq"):
        read_config(str(tmp_path), trust_remote_code=False)
