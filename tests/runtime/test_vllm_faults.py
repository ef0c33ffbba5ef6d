"""What can go wrong on vLLM's own side. Each test starts an engine, and so a Ray, of its own."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from rlexp.errors import RunError, UsageError
from rlexp.types import Distribution, Request, Sampling
from tests import oracle, tiny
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
