"""What can go wrong on vLLM's own side. Each test starts an engine, and so a Ray, of its own."""

from functools import partial

import pytest

from rlexp.errors import RunError, UsageError
from rlexp.types import Distribution, Request, Sampling
from tests import oracle, tiny
from tests.runtime.refits import EVEN, LONG, abandon_update, on_vllm, refit, started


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
