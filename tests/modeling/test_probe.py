import pytest
from transformers import AutoConfig

from rlexp.config.schema import ParallelismConfig
from rlexp.modeling import probe
from rlexp.modeling.miniature import miniature
from rlexp.modeling.probe import PACKED, Architecture, find_fault
from rlexp.parallel.sharding import Sharding
from rlexp.plan.models import fitted
from tests import tiny


def fault(config, tp_size=1, pp_size=1):
    return find_fault(Architecture.of(config, trust_remote_code=False), PACKED, tp_size, pp_size)


def fit(config, **sizes):
    return fitted(PACKED, config, ParallelismConfig.of(**sizes))


@pytest.mark.parametrize("family", [*tiny.SHARDABLE, "gpt_neox"])
def test_dense_models_earn_tensor_parallelism(family):
    assert fault(tiny.config(family), 4) is None


@pytest.mark.parametrize("model_type", ["qwen2", "gemma2", "gemma3", "granite", "cohere"])
def test_a_full_size_config_is_shrunk_and_passes(model_type):
    assert fault(AutoConfig.for_model(model_type), 3) is None


@pytest.mark.parametrize("family", tiny.UNPACKABLE)
def test_layers_that_mix_neighbouring_tokens_are_not_packed(family):
    assert "log-probabilities are" in fault(tiny.config(family))


def test_a_window_that_only_the_mask_knows_of_is_kept():
    assert fault(AutoConfig.for_model("phimoe", num_hidden_layers=2, sliding_window=2047)) is None
    assert fault(tiny.config("llama", sliding_window=2047)) is None  # Llama has no such setting.


def test_sparse_attention_is_not_packed_though_a_short_trial_would_keep_every_key():
    sizes = {"num_attention_heads": 4, "num_hidden_layers": 2, "num_local_experts": 4}
    kinds = ["full_attention", "minimax_m3_sparse"]
    config = AutoConfig.for_model("minimax_m3_vl_text", layer_types=kinds, **sizes)
    assert "its attention takes block_indices" in fault(config)


def test_a_block_with_no_known_cut_stays_whole():
    assert fit(tiny.config("gpt2"), tp=2).whole == {"GPT2Attention", "GPT2MLP"}
    assert fit(tiny.config("qwen3_5"), tp=3).whole == set()
    assert fit(tiny.config("qwen3_5"), tp=4).whole == {
        "Qwen3_5GatedDeltaNet"
    }  # It has 3 key heads.


def test_a_block_whose_cut_comes_out_wrong_stays_whole(monkeypatch, fresh_probe):
    monkeypatch.setattr(Sharding, "_sum_partial", lambda *_: None)
    assert fit(tiny.config("qwen3"), tp=2).whole == {"Qwen3Attention"}


def test_a_model_that_cannot_be_packed_gets_fused_attention_and_is_still_cut():
    spec = fit(tiny.config("minimax"), tp=2)
    assert (spec.packed, spec.attention) == (False, "sdpa")
    assert spec.whole == {"MiniMaxLightningAttention", "vocabulary"}


@pytest.mark.parametrize("model_type", ["gemma4_text", "minimax", "qwen3_5_moe_text", "gpt_oss"])
def test_a_miniature_is_small_whatever_its_models_size(model_type):
    assert miniature(AutoConfig.for_model(model_type)).num_parameters() < 2e7


def test_the_miniature_of_a_model_that_shares_keys_shares_them_too():
    config = AutoConfig.for_model("gemma4_text", num_hidden_layers=42, num_kv_shared_layers=18)
    assert [each.self_attn.is_kv_shared_layer for each in miniature(config).model.layers] == (
        [False] * 6 + [True] * 6
    )
    assert fault(config, 2, 2) is None


def test_a_missing_gradient_sum_is_noticed(monkeypatch, fresh_probe):
    monkeypatch.setattr(Sharding, "_sum_partial", lambda *_: None)
    assert "the gradient of model.layers.0.self_attn" in fault(tiny.config("qwen3"), 2)


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt_neox", "gpt2"])
def test_models_earn_pipeline_parallelism(family):
    assert fault(tiny.config(family), pp_size=2) is None


def test_a_tie_that_stages_do_not_keep_is_noticed(monkeypatch, fresh_probe):
    monkeypatch.setattr(Sharding, "_sum_bridged", lambda *_: None)
    found = fault(tiny.config("llama", num_hidden_layers=3), pp_size=3)
    assert "the gradient of model.embed_tokens.weight" in found


def test_an_architecture_is_probed_once_wherever_its_model_is(monkeypatch, fresh_probe):
    built, build = [], probe.miniature
    monkeypatch.setattr(probe, "miniature", lambda *a, **k: built.append(a) or build(*a, **k))
    assert [fault(tiny.config("llama", name_or_path=path)) for path in "ab"] == [None, None]
    assert len(built) == 1
    assert fault(tiny.config("llama", num_key_value_heads=1)) is fault(tiny.config("llama"), 2)
    assert len(built) == 2
