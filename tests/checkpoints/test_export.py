"""Exports, against the source's files, stock transformers and the trainer's own figures."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from rlexp import export_model
from rlexp.checkpoints.export.model import ExportOptions, export
from rlexp.checkpoints.folder import newest_whole
from rlexp.errors import UsageError
from tests import oracle, tiny
from tests.checkpoints.exports import assert_gives_the_trainers_logprobs, tensors_of
from tests.commands import rlexp, small, train
from tests.runtime.refits import EVEN

MTP = {
    "model.layers.2.eh_proj.weight": torch.randn(32, 64).bfloat16(),
    "model.layers.2.enorm.weight": torch.tensor([-0.0, torch.nan, 1.0]),
}


def trained_and_exported(source, tmp_path, *overrides, **options):
    """Exports the weights with which the trainer scored step 3."""
    settings = ("checkpoint.every=2", "eval.every=0", *overrides)
    train(tmp_path / "run", *small(source, *settings))
    export(
        newest_whole(tmp_path / "run/checkpoints/step_2"),
        tmp_path / "out",
        ExportOptions(**options),
    )
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", "tp2"),
        ("llama", "pp2"),
        ("phi3", "tp2"),
        ("gpt_oss", "ep2 tp2"),
        *((f, "tp1") for f in ("llama", "gpt2", "gpt_neox", "mixtral")),
    ],
)
def test_an_export_is_the_trained_model_under_the_sources_names(
    model_folder, tmp_path, family, on_layout
):
    source = tmp_path / "source"
    shutil.copytree(model_folder(family), source)
    out = trained_and_exported(source, tmp_path, *on_layout, shard_mb=0.03)
    assert_gives_the_trainers_logprobs(out)
    before, after = tensors_of(source), tensors_of(out)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert before.keys() == after.keys() == index["weight_map"].keys()
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in after.values())
    assert len(set(index["weight_map"].values())) > 2
    assert not any(torch.equal(before[key], after[key]) for key in before)
    assert AutoTokenizer.from_pretrained(out).chat_template == tiny.TEMPLATE
    assert GenerationConfig.from_pretrained(out).eos_token_id == [0, 2]  # with the end of turn


@pytest.fixture
def deepseek(tmp_path):
    """With a multi-token-prediction layer in the same shard as trained tensors."""
    source = tmp_path / "source"
    tiny.save(tmp_path / "whole", "deepseek_v3", num_nextn_predict_layers=1)
    oracle.stock_model(tmp_path / "whole").save_pretrained(source, max_shard_size="60KB")
    tiny.tokenizer().save_pretrained(source)
    shard, index_file = max(source.glob("*.safetensors")), source / "model.safetensors.index.json"
    save_file(load_file(shard) | MTP, shard, {"format": "pt"})
    index = json.loads(index_file.read_text())
    index["weight_map"] |= dict.fromkeys(MTP, shard.name)
    index_file.write_text(json.dumps(index))
    return source


def test_a_routers_bias_keeps_its_dtype_and_bits_in_a_narrower_export(model_folder, tmp_path):
    source = Path(model_folder("deepseek_v3"))
    train(tmp_path / "run", *small(source, "train.steps=1", "eval.every=0"))
    after = tensors_of(export_model(tmp_path / "run", tmp_path / "out", dtype="bfloat16"))
    bias = after.pop(key := "model.layers.1.mlp.gate.e_score_correction_bias")
    assert bias.dtype == torch.float32 and torch.equal(bias, tensors_of(source)[key])
    assert {tensor.dtype for tensor in after.values()} == {torch.bfloat16}


@pytest.mark.slow
def test_tensors_that_training_never_loaded_are_copied_or_listed(deepseek, tmp_path):
    out = trained_and_exported(deepseek, tmp_path)
    assert_gives_the_trainers_logprobs(out)
    whole = tensors_of(out)
    assert whole.keys() == tensors_of(deepseek).keys()
    assert any(".experts.11." in key for key in whole)
    for key, tensor in MTP.items():
        assert torch.equal(whole[key].view(torch.uint8), tensor.view(torch.uint8))

    moved, saved = deepseek.rename(tmp_path / "moved"), tmp_path / "run/checkpoints/step_2"
    result = rlexp("export", saved, tmp_path / "partial")
    assert result.returncode == 0
    assert all(key in result.stderr for key in MTP)
    rest = {key: tensor for key, tensor in whole.items() if key not in MTP}
    torch.testing.assert_close(tensors_of(tmp_path / "partial"), rest, rtol=0, atol=0)
    index = json.loads((tmp_path / "partial/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == rest.keys()
    assert set(
        json.loads((tmp_path / "partial/export_manifest.json").read_text())["missing"]
    ) == set(MTP)

    with pytest.raises(UsageError, match="eh_proj"):
        export(newest_whole(saved), tmp_path / "strict", ExportOptions(strict=True))
    assert not (tmp_path / "strict").exists()
    export(newest_whole(saved), tmp_path / "strict", ExportOptions(strict=True, source=moved))
    assert tensors_of(tmp_path / "strict").keys() == whole.keys()


@pytest.mark.parametrize(
    ("family", "second_copy", "forced", "tied"),
    [
        ("llama", True, "null", True),
        ("llama", False, "false", False),
        ("llama_untied", False, "true", True),
    ],
)
def test_a_tie_is_exported_as_it_was_trained(
    model_folder, tmp_path, family, second_copy, forced, tied
):
    source = shutil.copytree(model_folder(family), tmp_path / "source")
    if second_copy:
        tensors = tensors_of(source)
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        save_file(tensors, source / "model.safetensors", {"format": "pt"})
    out = trained_and_exported(source, tmp_path, f"model.tie_word_embeddings={forced}")
    model, tensors = assert_gives_the_trainers_logprobs(out), tensors_of(out)
    assert model.config.tie_word_embeddings == tied
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert torch.equal(tensors["lm_head.weight"], tensors["model.embed_tokens.weight"]) == tied


@pytest.mark.parametrize(
    ("lr", "trained_in", "dtype", "written", "warning"),
    [
        (1e-2, "float32", None, "float32", None),
        (1e-3, "float32", "bfloat16", "bfloat16", "rounds away"),
        (1e-6, "bfloat16", None, "float32", "Writing float32, since the source's dtype would"),
        (1e-2, "bfloat16", None, "bfloat16", None),
    ],
)
def test_training_is_rounded_away_only_on_request(
    model_folder, tmp_path, capsys, lr, trained_in, dtype, written, warning
):
    source = shutil.copytree(model_folder(), tmp_path / "source")
    oracle.stock_model(model_folder()).bfloat16().save_pretrained(source)
    settings = "algorithm=sft", f"train.lr={lr}", f"model.dtype={trained_in}"
    out = trained_and_exported(source, tmp_path, *settings, dtype=dtype)
    warnings = capsys.readouterr().err
    assert warning in warnings if warning else not warnings
    assert {tensor.dtype for tensor in tensors_of(out).values()} == {getattr(torch, written)}
    assert AutoModelForCausalLM.from_pretrained(out).dtype == getattr(torch, written)
    if written == trained_in == "bfloat16":  # Without the source, the loss cannot be measured.
        shutil.rmtree(source)
        export(newest_whole(tmp_path / "run"), tmp_path / "blind", ExportOptions())
        assert "Writing float32, since without the source" in capsys.readouterr().err


def test_stock_transformers_stops_where_training_taught_the_model_to(model_folder, tmp_path):
    assert GenerationConfig.from_pretrained(model_folder()).eos_token_id == 0
    train(tmp_path / "run", *small(model_folder(), "algorithm=sft", "train.steps=40"))
    export(newest_whole(tmp_path / "run"), out := tmp_path / "out", ExportOptions())
    words, chat = (
        AutoTokenizer.from_pretrained(out),
        [{"role": "user", "content": "What is 1 + 2?"}],
    )
    prompt = words.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(out).generate(**prompt, max_new_tokens=60)
    reply = words.decode(ids[0, prompt["input_ids"].shape[1] :])
    assert reply.endswith("<end>") and reply.count("<end>") == 1


def test_an_export_overwrites_nothing_and_needs_a_checkpoint(tmp_path):
    (tmp_path / "notes.txt").touch()
    for out, message in ((tmp_path, "is in use"), (tmp_path / "new", "There is no checkpoint")):
        result = rlexp("export", tmp_path, out)
        assert (result.returncode, message in result.stderr) == (2, True)


IN_VLLM = """
import json, sys
from vllm import LLM, SamplingParams
llm = LLM(sys.argv[1], dtype="float32", enforce_eager=True, kv_cache_memory_bytes=2**24)
prompt = {"prompt_token_ids": json.loads(sys.argv[2])}
(output,) = llm.generate([prompt], SamplingParams(max_tokens=1, prompt_logprobs=0))
steps = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:])
print(json.dumps([step[token].logprob for token, step in steps]))
"""


@pytest.mark.vllm
def test_an_export_loads_in_vllm(model_folder, tmp_path):
    out, ids = trained_and_exported(model_folder(**EVEN), tmp_path), list(range(6, 30))
    private = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    quick = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCHDYNAMO_DISABLE": "1"}
    line = [sys.executable, "-c", IN_VLLM, out, json.dumps(ids)]
    printed = subprocess.check_output(line, env=os.environ | private | quick, text=True)
    found = json.loads(next(line for line in printed.splitlines() if line.startswith("[-")))
    expected = oracle.stock_logprobs(assert_gives_the_trainers_logprobs(out), ids[:1], ids[1:])
    assert found == pytest.approx(expected.tolist(), abs=1e-4)
