"""What rlexp asks of vLLM, as far as that can be seen without it."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from rlexp.chat.encoding import Problem
from rlexp.datasets.items import Item, Prompt
from rlexp.datasets.rows import Row
from rlexp.episodes.trajectory import ModelCall, Trajectory, as_batch
from rlexp.errors import UsageError
from rlexp.generation.session import Completion
from rlexp.generation.vllm.limits import sampling_arguments, with_engine_args
from rlexp.generation.vllm.repairs import restore_constants, save_constants
from rlexp.plan.generator import check_generator, counts_kept
from rlexp.rollouts.records import Rollouts, Samples
from rlexp.types import Distribution
from tests.commands import plan, small
from tests.ranks import settings

OWN = {"hf_overrides": {"tie": True}, "compilation_config": {"pass_config": {"fuse": False}}}


def test_the_users_engine_args_drop_none_of_ours():
    chosen = {"hf_overrides": {"rope": 2}, "compilation_config": {"pass_config": {"other": 1}}}
    assert with_engine_args(OWN, chosen | {"seed": 3}) == {
        "hf_overrides": {"tie": True, "rope": 2},
        "compilation_config": {"pass_config": {"fuse": False, "other": 1}},
        "seed": 3,
    }
    assert with_engine_args(OWN, {"hf_overrides": None}) == OWN
    mode = with_engine_args(OWN, {"compilation_config": 0})["compilation_config"]
    assert mode == OWN["compilation_config"] | {"mode": 0}
    with pytest.raises(UsageError, match="hf_overrides must be a mapping"):
        with_engine_args(OWN, {"hf_overrides": "{}"})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sampling.temperature=2.1", "no temperature above 2"),
        ("eval.temperature=3", "no temperature above 2"),
        (
            "backend.engine_args={enable_batch_sharded_sampling:true}",
            "ids that the tokenizer lacks",
        ),
        ("backend.offload_optimizer=true", "applies only on CUDA"),
        ("backend.cuda_graphs=true", "vLLM captures graphs of its own"),
    ],
)
def test_what_vllm_cannot_do_is_refused_before_it_loads(model_folder, override, message):
    with pytest.raises(UsageError, match=message):
        plan(*small(model_folder(num_attention_heads=6), "backend=vllm", override))


def test_the_mask_is_asked_for_only_where_every_request_can_have_one():
    top_k = "sampling.top_k=20"
    assert counts_kept(settings(top_k), "cuda")
    assert not counts_kept(settings(top_k), "cpu") and not counts_kept(settings(), "cuda")
    assert counts_kept(settings(top_k, "eval.temperature=1"), "cuda")
    assert not counts_kept(settings("sampling.top_k=1000"), "cuda")
    for distribution, top in ((Distribution(0), 1), (Distribution(top_k=5), 5)):
        arguments = sampling_arguments(distribution, masked=True)
        assert arguments["temperature"] > 0 and arguments["top_k"] == top
    with pytest.raises(UsageError, match="needs a top-k"):
        sampling_arguments(Distribution(0.7), masked=True)


def test_alibis_slopes_come_back_after_a_sleep_at_their_address():
    attention = nn.Module()
    attention.impl = SimpleNamespace(alibi_slopes=(slopes := torch.tensor([0.5, 0.25])))
    attention.kv_cache, model = torch.ones(4), nn.Sequential(attention, nn.Linear(2, 2))
    saved = save_constants(model)
    assert list(saved) == [("0", "impl.alibi_slopes")]
    slopes.zero_()
    restore_constants(model, saved)
    assert slopes.tolist() == [0.5, 0.25]


@pytest.mark.parametrize(("temperature", "logged"), [(0, 0), (1, 1)])
def test_only_a_greedy_sample_is_logged_without_its_log_probabilities(temperature, logged):
    completion = Completion.of([7], [math.nan], truncated=False, version=0)
    batch = as_batch([[Trajectory([ModelCall((5,), completion)])]])
    problem = Problem(Item(Row({}, "rows", 1), Prompt([{"role": "user", "content": "?"}])), (5,))
    rollouts = Rollouts([problem], batch, Distribution(temperature), ["7"], [0.0], [{}], [])
    assert len(Samples(rollouts)[0].logprobs) == logged


def test_an_adapter_on_experts_goes_to_vllms_kernels_or_is_refused(model_folder):
    settings = small(model_folder("qwen3_moe"), "backend=vllm", "adapter=lora")
    with pytest.raises(UsageError, match="only on a GPU"):
        plan(*settings, "model.dtype=bfloat16", "adapter.targets=[q_proj]")
    both, one = plan(*settings), plan(*settings, "adapter.targets=[down_proj]")
    config = replace(both.config, backend=replace(both.config.backend, dtype="bfloat16"))
    check_generator(config, both.policy.spec, "cuda")
    with pytest.raises(UsageError, match="both matrices"):
        check_generator(config, one.policy.spec, "cuda")
