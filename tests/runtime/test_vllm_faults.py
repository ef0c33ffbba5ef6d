"""What can go wrong on vLLM's own side. Each test starts an engine, and so a Ray, of its own."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rlexp.errors import RunError, UsageError
from rlexp.modeling.loading import skeleton
from rlexp.modeling.lora.adapter import factors_in
from rlexp.parallel.groups import SingleGroup
from rlexp.types import Distribution, Request, Sampling
from tests import oracle, tiny
from tests.ranks import lora_spec
from tests.runtime.refits import (
    DISTRIBUTIONS,
    EVEN,
    LONG,
    abandon_update,
    on_vllm,
    refit,
    started,
    step,
)


def lose_a_weight(model, how):
    """Makes vLLM's loader go wrong on its own side, after the tensors have been checked."""
    load = type(model).load_weights

    def faulty(weights):
        ((name, tensor),) = weights
        if name != "model.norm.weight":
            return load(model, weights)
        return set() if how == "ignore" else load(model, [(name, tensor + 1)])

    model.load_weights = faulty


@pytest.mark.vllm
def test_what_vllm_does_with_a_tensor_is_checked_too(model_folder):
    with started(model_folder(**EVEN), "backend=vllm") as rig:
        for how, message in (("ignore", "vLLM ignored"), ("alter", "other values than were sent")):
            on_vllm(rig, "apply_model", partial(lose_a_weight, how=how))
            with pytest.raises(RunError, match=f"{message}.* model.norm.weight"):
                refit(rig)
            on_vllm(rig, "collective_rpc", abandon_update)


@pytest.mark.vllm
def test_prompts_of_more_tokens_than_one_pass_takes_are_sampled_rightly(model_folder):
    requests = [Request((6 + index, *LONG), (index,), 1) for index in range(20)]  # 6,020 tokens
    with started(model_folder(**EVEN), "backend=vllm") as rig:
        refit(rig)
        groups = rig.generate(requests, Sampling(Distribution(), 3, frozenset()))
    stock = oracle.stock_model(model_folder(**EVEN))
    for request, (each,) in zip(requests, groups, strict=True):
        expected = oracle.stock_logprobs(stock, request.prompt, each.ids)
        assert each.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.vllm
def test_a_head_that_vllm_cannot_untie_is_refused(tmp_path):
    folder = tiny.save(tmp_path, "gemma2", **EVEN, tie_word_embeddings=False)
    with (
        pytest.raises(UsageError, match=r"\(gemma2\) with an untied head"),
        started(folder, "backend=vllm"),
    ):
        pass


@pytest.mark.vllm
@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_every_update_of_experts_reaches_vllm(model_folder, adapter):
    sizes = {"moe_intermediate_size": 64, "num_experts": 4, "max_position_embeddings": 512}
    with started(
        model_folder("qwen3_moe", **EVEN | sizes), f"backend=vllm adapter={adapter}"
    ) as rig:
        errors = [step(rig, DISTRIBUTIONS[0])[1] for _ in range(3)]
    assert max(errors) < 1.0001


@pytest.mark.vllm
def test_vllms_routes_are_taken_for_the_layers_that_have_experts():
    from vllm import CompletionOutput

    from rlexp.generation.vllm.generator import _completion

    routes = np.arange(3 * 4 * 2, dtype=np.uint8).reshape(3, 4, 2)  # The first layer is dense.
    output = CompletionOutput(0, "", [7], None, [{7: SimpleNamespace(logprob=-1)}], routes)
    output.weight_versions = [SimpleNamespace(version="0")]
    found = _completion(output, Sampling(Distribution(), 1, frozenset()), [1, 2, 3]).routes
    assert (
        found.dtype == np.int16
        and found.flags.c_contiguous
        and np.array_equal(found, routes[:, 1:])
    )


@pytest.mark.vllm
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_vllms_own_loader_puts_an_adapter_on_experts_where_it_belongs(
    model_folder, tmp_path, family
):
    """Its kernels need a GPU, so the layer is put together here, around vLLM's own methods."""
    from vllm.config.lora import LoRAConfig
    from vllm.lora.layers import FusedMoEWithLoRA
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.model_manager import LoRAModelManager
    from vllm.lora.peft_helper import PEFTHelper

    from rlexp.generation.vllm.adapter import VllmAdapter, checksums

    name = "model.layers.1.mlp.experts"
    spec = lora_spec(model_folder(family), f"adapter.targets=[{name}]", "adapter.rank=8").policy
    model, adapter = skeleton(spec), replace(spec.adapter, b_size=1)
    named = dict(model.named_parameters())
    factors = {n: adapter.seeded(n, named[n].shape) for n in factors_in(named)}
    ours = VllmAdapter(adapter, torch.float32, SingleGroup())
    written = ours.write(tmp_path, factors)
    count, hidden, _ = factors[f"{name}.adapters.down_proj.lora_B.weight"].shape

    layer = FusedMoEWithLoRA.__new__(FusedMoEWithLoRA)
    torch.nn.Module.__init__(layer)
    sizes = SimpleNamespace(
        hidden_dim=hidden,
        num_experts=count,
        num_local_experts=count,
        intermediate_size_per_partition=factors[f"{name}.adapters.down_proj.lora_A.weight"].size(2),
        moe_parallel_config=SimpleNamespace(ep_rank=0, use_ep=False),
    )
    vars(layer).update(moe_config=sizes, tp_size=1, device="cpu", _w13_slices=2)
    layer.create_lora_weights(1, LoRAConfig(max_lora_rank=8, lora_dtype=torch.float32))
    holder = SimpleNamespace(named_modules=lambda: [(name, layer)])
    with pytest.raises(RunError, match="do not hold"):
        ours.check(checksums(holder), written)

    helper = PEFTHelper.from_local_dir(str(tmp_path), 512)
    lora = LoRAModel.from_local_checkpoint(
        str(tmp_path), {"experts"}, helper, lora_model_id=1, device="cpu", dtype=torch.float32
    )
    manager = LoRAModelManager.__new__(LoRAModelManager)
    config = SimpleNamespace(architectures=[type(model).__name__])
    vars(manager).update(model=SimpleNamespace(config=config), is_pooling_model=False)
    manager._convert_3d_to_2d_moe_lora(lora, layer, name)
    layer.set_lora(0, lora.loras[name].lora_a, lora.loras[name].lora_b)
    ours.check(checksums(holder), written)

    gate, up = (
        b[0] @ a[0] for a, b in zip(layer.w13_lora_a_stacked, layer.w13_lora_b_stacked, strict=True)
    )
    held = {"gate_up_proj": torch.cat([gate, up], 1)}
    held["down_proj"] = layer.w2_lora_b_stacked[0][0] @ layer.w2_lora_a_stacked[0][0]
    if family == "gpt_oss":  # It interleaves gate and up, and stores its matrices transposed.
        held["gate_up_proj"] = torch.stack([gate, up], 2).flatten(1, 2)
        held = {matrix: change.mT for matrix, change in held.items()}
    for matrix, change in held.items():
        expected = adapter.merged(f"{name}.{matrix}", torch.zeros_like(change), factors)
        assert expected.any() and torch.allclose(change, expected, atol=1e-6)


@pytest.mark.vllm
@pytest.mark.gpu
def test_vllms_kernels_follow_an_adapter_on_experts_in_bfloat16(model_folder):
    sizes = {"moe_intermediate_size": 64, "num_experts": 4, "max_position_embeddings": 512}
    settings = "backend=vllm adapter=lora cluster.device=cuda model.dtype=bfloat16"
    with started(model_folder("qwen3_moe", **EVEN | sizes), settings) as rig:
        assert max(step(rig, DISTRIBUTIONS[0])[1] for _ in range(3)) < 1.05
