"""What matters only on a GPU, and can be pinned without one."""

import logging
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, Gemma3Config
from transformers.models.mamba import modeling_mamba

from rlexp.generation.weight_sync import links
from rlexp.modeling.attention import masked_attention
from rlexp.modeling.inputs import Layer
from rlexp.modeling.source import silence_libraries
from rlexp.types import Distribution, Request, Sampling
from tests import oracle, tiny
from tests.ranks import Rig, grpo_loss, worker_spec

LAYER = Layer(torch.nn.Identity(), 0.3, None, 5)


def test_off_the_cpu_a_masked_attention_never_has_grouped_heads(monkeypatch):
    seen = []
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *t, **k: seen.append((t, k)))
    masked_attention(LAYER, *(torch.empty(1, n, 4, 8, device="meta") for n in (6, 2, 2, 1)))
    ((tensors, options),) = seen
    assert [tensor.shape[1] for tensor in tensors] == [6, 6, 6, 1] and not options["enable_gqa"]


def test_repeated_heads_give_what_grouped_ones_do(monkeypatch):
    tensors = [torch.randn(1, heads, 8, 8) for heads in (6, 2, 2, 1)]
    grouped = masked_attention(LAYER, *tensors)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    torch.testing.assert_close(masked_attention(LAYER, *tensors), grouped)


def test_experts_compute_in_bfloat16_and_their_gradients_reach_float32_weights(model_folder):
    rig, seen = Rig.alone(worker_spec(model_folder("mixtral"), dtype="bfloat16")), []
    experts = rig.model.module.model.layers[0].mlp.experts
    experts.act_fn.register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
    rig.generate([Request((6, 7), (0,), 2)], Sampling(Distribution(), 2, frozenset()))
    _, gradients, _ = rig.gradients(oracle.random_groups(), grpo_loss())
    assert set(seen) == {torch.bfloat16} and experts.down_proj.dtype == torch.float32
    assert gradients["model.layers.0.mlp.experts.down_proj"].abs().sum() > 0


def test_a_vision_tower_has_no_optimizer_state_and_does_not_decay(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = Gemma3Config(
        text_config=tiny.config("gemma3"), vision_config=vision, mm_tokens_per_image=4
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    rig = Rig.alone(worker_spec(str(tmp_path), "train.weight_decay=0.1"))
    before = {name: weight.clone() for name, weight in rig.model.sharding.weights().items()}
    rig.train(oracle.random_groups(), grpo_loss(), 1e-2)
    changed = {n for n, w in rig.model.sharding.weights().items() if not torch.equal(w, before[n])}
    assert changed == {name for name in before if "language_model" in name} < before.keys()
    assert len(rig.worker.trainer.optimizer.state) == len(changed)


@pytest.mark.parametrize("family", ["llama", "llama_untied", "mixtral", "gpt2"])
def test_a_reference_holds_16_bit_matrices_and_scores_as_the_policy_does(model_folder, family):
    rig = Rig.alone(worker_spec(model_folder(family), dtype="bfloat16"))
    examples = oracle.random_groups()
    assert (
        rig.score_reference(examples, Distribution()) == rig.measure(examples, grpo_loss()).logprobs
    )
    models = rig.worker.reference, rig.model
    reference, policy = (sum(w.nbytes for w in m.sharding.weights().values()) for m in models)
    assert reference < 0.7 * policy


@pytest.mark.parametrize(
    ("free", "limit", "wave"), [(64_000, None, 3), (10**9, None, 8), (10**9, 64, 2)]
)
def test_the_cache_follows_a_gpus_free_memory(model_folder, monkeypatch, free, limit, wave):
    """A token takes 384 bytes, and a sequence one page of 32 tokens."""
    monkeypatch.setattr("rlexp.generation.engine.free_bytes", lambda _: free)
    spec = worker_spec(model_folder())
    rig, waves = Rig.alone(replace(spec, backend=replace(spec.backend, cache_tokens=limit))), []
    rig.model.module.lm_head.register_forward_hook(lambda _, a, out: waves.append(len(out)))
    rig.generate([Request((6,) * 10, (0,), 8)], Sampling(Distribution(), 10, frozenset()))
    assert max(waves) == wave


def test_a_parked_optimizer_comes_back_to_its_weights_device(model_folder, monkeypatch):
    rig, moves, to = Rig.alone(worker_spec(model_folder())), [], torch.Tensor.to
    rig.train(oracle.random_groups(), grpo_loss(), 1e-2)
    state = rig.worker.trainer.optimizer.state
    rig.worker.trainer.park_optimizer()
    parked = {each[moment] for each in state.values() for moment in ("exp_avg", "exp_avg_sq")}
    monkeypatch.setattr(torch.Tensor, "to", lambda t, *a, **k: moves.append(t) or to(t, *a, **k))
    rig.train(oracle.random_groups(), grpo_loss(), 1e-2)
    assert parked and parked <= set(moves)


def test_shared_memory_is_made_with_expandable_segments_off(monkeypatch):
    chosen, calls = "garbage_collection_threshold:0.8,expandable_segments:True", []
    assert callable(torch._C._accelerator_setAllocatorSettings)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", calls.append)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", chosen)
    with links.plain_segments():
        assert calls == [f"{chosen},expandable_segments:False"]
    assert calls[1:] == [chosen]


def test_on_cuda_transformers_may_say_that_fast_kernels_are_missing(model_folder, monkeypatch):
    rig, said = Rig.alone(worker_spec(model_folder("mamba"), packed=False)), []
    silence_libraries()
    logging.Logger.warning_once.cache_clear()
    handler = logging.getLogger("transformers").handlers[0]
    monkeypatch.setattr(handler, "emit", lambda record: said.append(record.getMessage()))
    rig.measure(oracle.random_groups(), grpo_loss())
    assert not said  # They would not help on a CPU.
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True))
    modeling_mamba.causal_conv1d_fn(torch.ones(1, 2, 3), torch.ones(2, 2))
    assert any("is not installed" in message for message in said)
