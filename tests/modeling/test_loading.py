import json
import shutil
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file

from rlexp.config.schema import ParallelismConfig
from rlexp.errors import UsageError
from rlexp.modeling.source import ModelSource, explained_failure, open_model
from rlexp.modeling.stored import StoredWeights
from rlexp.parallel.threads import on_threads
from tests import oracle, tiny
from tests.ranks import OpenWorker, Rig, grpo_loss, worker_spec


@pytest.fixture
def copied(model_folder, tmp_path):
    return Path(shutil.copytree(model_folder(), tmp_path / "model"))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_missing_tensor_is_refused_and_not_made_up(copied):
    tensors = load_file(copied / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, copied / "model.safetensors", {"format": "pt"})
    with pytest.raises(UsageError, match="model.norm.weight"):
        Rig.alone(worker_spec(str(copied)))


def test_cut_off_weights_are_called_damaged(copied):
    weights = copied / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UsageError, match="damaged"):
        Rig.alone(worker_spec(str(copied)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "is quantised"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}, "trust_remote_code=true"),
    ],
)
def test_models_that_cannot_be_trained_say_why(copied, changes, message):
    edit(copied / "config.json", **changes)
    with pytest.raises(UsageError, match=message):
        open_model(str(copied), trust_remote_code=False)


def test_a_folder_with_no_tokenizer_is_refused(copied):
    for file in copied.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UsageError, match="tokenizer"):
        open_model(str(copied), trust_remote_code=False)


def test_every_end_token_of_the_generation_config_counts(copied):
    edit(copied / "generation_config.json", eos_token_id=[9, 11])
    assert open_model(str(copied), trust_remote_code=False).end_ids == {0, 9, 11}


def test_longrope_limits_the_context_to_where_it_is_static():
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 32, "rope_theta": 1e4}
    config = tiny.config("llama", rope_parameters=rope | factors)
    assert ModelSource("", config, None, frozenset()).context_length == 32


def test_forced_untying_starts_from_a_copy_and_splits_the_gradient(model_folder):
    groups = oracle.random_groups()
    _, tied, _ = Rig.alone(worker_spec(model_folder())).gradients(groups, grpo_loss())
    worker = Rig.alone(worker_spec(model_folder(), tie_word_embeddings=False))
    _, untied, _ = worker.gradients(groups, grpo_loss())
    both = untied["lm_head.weight"] + untied["model.embed_tokens.weight"]
    assert oracle.relative_error(both, tied["model.embed_tokens.weight"]) < 1e-5


def test_forced_tying_keeps_the_embedding(model_folder):
    folder = model_folder("llama_untied")
    module = Rig.alone(worker_spec(folder, tie_word_embeddings=True)).model.module
    assert module.lm_head.weight is module.model.embed_tokens.weight
    assert torch.equal(module.lm_head.weight, oracle.stock_model(folder).model.embed_tokens.weight)


def test_a_folder_with_no_weights_is_refused_before_the_run(copied):
    (copied / "model.safetensors").unlink()
    with pytest.raises(UsageError, match="has no weights"):
        open_model(str(copied), trust_remote_code=False)


def test_a_gated_model_says_how_to_get_access():
    with pytest.raises(UsageError, match="Accept its licence"), explained_failure("some/model"):
        raise OSError from GatedRepoError("gated", response=Mock(headers={}))


def test_a_config_that_says_tied_over_a_head_of_its_own_is_reported(model_folder, tmp_path):
    folder = Path(shutil.copytree(model_folder("llama_untied"), tmp_path / "model"))
    edit(folder / "config.json", tie_word_embeddings=True)
    worker = Rig.alone(worker_spec(str(folder)))
    assert not worker.clients.tying.tied
    assert "has a head that differs" in worker.clients.tying.notes[0]
    head = load_file(folder / "model.safetensors")["lm_head.weight"]
    assert torch.equal(worker.weights()["lm_head.weight"], head)


def test_a_config_that_says_untied_over_a_missing_head_is_refused_until_settled(copied):
    edit(copied / "config.json", tie_word_embeddings=False)
    with pytest.raises(
        UsageError, match="not tied, but the checkpoint has only model.embed_tokens"
    ):
        Rig.alone(worker_spec(str(copied)))
    assert Rig.alone(worker_spec(str(copied), tie_word_embeddings=True)).clients.tying.tied


@pytest.mark.parametrize("form", ["sharded", "bfloat16", "pickled"])
def test_every_way_of_storing_a_model_loads_as_in_transformers(model_folder, tmp_path, form):
    stock = oracle.stock_model(model_folder("mixtral"))
    if form == "pickled":
        stock.config.save_pretrained(tmp_path)
        torch.save(
            load_file(f"{model_folder('mixtral')}/model.safetensors"),
            tmp_path / "pytorch_model.bin",
        )
    else:
        stock.to(torch.bfloat16 if form == "bfloat16" else torch.float32)
        stock.save_pretrained(tmp_path, max_shard_size="20KB")
    weights = Rig.alone(worker_spec(str(tmp_path))).weights()
    torch.testing.assert_close(
        weights, dict(oracle.stock_model(tmp_path).state_dict()), rtol=0, atol=0
    )


def test_a_rank_reads_only_its_part(model_folder, monkeypatch):
    read, counts = StoredWeights.read, Counter()

    def counted(*arguments):
        counts[threading.get_ident()] += (part := read(*arguments)).numel()
        return part

    monkeypatch.setattr(StoredWeights, "read", counted)
    spec = replace(
        worker_spec(model_folder(), layout=ParallelismConfig.of(pp=2, tp=3)), reference=None
    )
    on_threads(6, lambda group: OpenWorker(spec, group))
    assert max(counts.values()) < 0.2 * oracle.stock_model(model_folder()).num_parameters()


def test_experts_whose_conversion_goes_by_their_shape_load_when_cut(tmp_path, monkeypatch):
    """transformers transposes Qwen3-VL's experts unless they have the model's own shape."""
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    shape = tiny.FAMILIES["qwen3_vl"][1] | experts
    monkeypatch.setitem(tiny.FAMILIES, "qwen3_vl_moe", ("qwen3_vl_moe", shape))
    folder, groups = tiny.save(tmp_path, "qwen3_vl_moe"), oracle.random_groups()
    expected = torch.cat(oracle.stock_policy_gradient(oracle.stock_model(folder), groups))
    found = Rig.on_threads(worker_spec(folder), 2).measure(groups, grpo_loss()).logprobs
    assert sum(found, ()) == pytest.approx(expected.tolist(), abs=1e-4)
