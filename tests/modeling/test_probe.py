import pytest
from transformers import AutoConfig

from rlexp.modeling import probe
from rlexp.modeling.probe import find_fault
from rlexp.parallel.sharding import Sharding
from tests import tiny


def fault(config, tp_size=1):
    return find_fault(config, tp_size, trust_remote_code=False)


@pytest.mark.parametrize("family", [*tiny.SHARDABLE, "gpt_neox"])
def test_dense_models_earn_tensor_parallelism(family):
    assert fault(tiny.config(family), 4) is None


@pytest.mark.parametrize("model_type", ["qwen2", "gemma2", "gemma3", "granite", "cohere"])
def test_a_full_size_config_is_shrunk_and_passes(model_type):
    assert fault(AutoConfig.for_model(model_type), 3) is None


@pytest.mark.parametrize("family", tiny.UNPACKABLE)
def test_layers_that_mix_neighbouring_tokens_are_not_packed(family):
    assert "log-probabilities are" in fault(tiny.config(family))


def test_a_window_that_only_the_mask_knows_of_is_noticed():
    config = AutoConfig.for_model("phimoe", num_hidden_layers=2, sliding_window=2047)
    assert "log-probabilities are" in fault(config)


@pytest.mark.parametrize(("family", "why"), [("gpt2", "how to split"), ("mixtral", "experts")])
def test_a_model_can_be_packed_and_still_not_cut(family, why):
    assert fault(tiny.config(family)) is None
    assert why in fault(tiny.config(family), 2)


def test_a_missing_gradient_sum_is_noticed(monkeypatch, fresh_probe):
    monkeypatch.setattr(Sharding, "_sum_partial", lambda *_: None)
    assert "the gradient of model.layers.0.self_attn" in fault(tiny.config("qwen3"), 2)


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt_neox", "mixtral"])
def test_models_with_a_pp_plan_earn_pipeline_parallelism(family):
    assert find_fault(tiny.config(family), pp_size=2, trust_remote_code=False) is None


def test_a_tie_that_stages_do_not_keep_is_noticed(monkeypatch, fresh_probe):
    monkeypatch.setattr(Sharding, "_sum_bridged", lambda *_: None)
    found = find_fault(tiny.config("llama"), pp_size=2, trust_remote_code=False)
    assert "the gradient of model.embed_tokens.weight" in found


def test_an_architecture_is_probed_once_wherever_its_model_is(monkeypatch, fresh_probe):
    built, build = [], probe.miniature
    monkeypatch.setattr(probe, "miniature", lambda *a, **k: built.append(a) or build(*a, **k))
    assert [fault(tiny.config("llama", name_or_path=path)) for path in "ab"] == [None, None]
    assert len(built) == 1
    assert fault(tiny.config("llama", num_key_value_heads=1)) is fault(tiny.config("llama"), 2)
    assert len(built) == 3
