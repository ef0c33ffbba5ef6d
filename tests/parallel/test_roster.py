"""Today's kinds of model under every layout, in full and with LoRA, against stock and PEFT."""

import random
from dataclasses import replace

import pytest
import torch

from rlexp.modeling.lora.peft_folder import in_peft_form
from rlexp.types import Continuation, Example, Request, Sampling
from tests import oracle, tiny
from tests.ranks import Rig, grpo_loss, lora_spec, parse, worker_spec

ROSTER = list(dict.fromkeys([*tiny.WITH_EXPERTS, *tiny.RECURRENT, *tiny.OTHER_KINDS]))
STAGED = [each for each in ROSTER if each != "bamba"]  # Its layers return tuples.
# Between them, these have every kind of layer.
USUAL = ["deepseek_v3", "gpt_oss", "qwen3_next", "nemotron_h", "gemma4_shared_keys"]
LOSS = grpo_loss()


def examples():
    """Adds prompts long enough for a recurrent state to be handed on, once and then again."""
    rng = random.Random(0)
    ids = tuple(rng.randrange(77) for _ in range(90))
    replies = tuple(Continuation(ids[n : 2 * n], advantage=n - 4.0) for n in (3, 7))
    return [
        *oracle.random_groups(),
        Example(ids[:75], replies),
        Example(ids[:40] + ids[80:], replies),
    ]


def start(folder, adapter, *overrides):
    """Returns a spec, and stock's log-probabilities and gradients."""
    overrides = ("train.micro_batch_tokens=200", *overrides)
    if adapter:
        spec = lora_spec(folder, f"adapter.path={adapter}", *overrides)
        stock = oracle.peft_model(folder, adapter)
    else:
        spec, stock = worker_spec(folder, *overrides), oracle.stock_model(folder)
    logprobs = torch.cat(oracle.stock_policy_gradient(stock, examples())).tolist()
    named = oracle.adapter_gradients(stock) if adapter else dict(stock.named_parameters())
    gradients = {name: each if adapter else each.grad for name, each in named.items()}
    reached = {name: each for name, each in gradients.items() if each is not None}
    return replace(spec, reference=None), logprobs, reached


def assert_as_stock(rig, spec, logprobs, expected):
    outcome, gradients, _ = rig.gradients(examples(), LOSS)
    assert sum(outcome.logprobs, ()) == pytest.approx(logprobs, abs=1e-4)
    if adapter := spec.policy.adapter:
        gradients = in_peft_form(adapter, gradients)
    oracle.assert_same_gradients(gradients, expected)
    requests = [Request(each.prompt, (n,), 3) for n, each in enumerate(examples())]
    groups = rig.generate(requests, Sampling(LOSS.distribution, 5, frozenset({7, 8, 9, 10})))
    scored = rig.measure(oracle.as_examples(requests, groups), LOSS)
    assert oracle.prob_error(groups, scored) < 1.0001


@pytest.fixture(params=["full", "lora"])
def adapter(request, family, model_folder, adapter_folder):
    return adapter_folder(model_folder(family)) if request.param == "lora" else None


@pytest.mark.parametrize("family", ROSTER)
def test_it_trains_and_samples_as_stock_under_tensor_parallelism(model_folder, family, adapter):
    spec, *expected = start(model_folder(family), adapter)
    for tp_size in (3,) if adapter else (1, 2, 3):
        assert_as_stock(Rig.on_threads(spec, tp_size), spec, *expected)


def cases(layouts, families, usual):
    return [
        pytest.param(layout, family, marks=() if family in usual else pytest.mark.extra)
        for layout in layouts
        for family in families
    ]


@pytest.mark.parametrize(
    ("layout", "family"),
    [
        *cases(["dp2"], ROSTER, ["gemma4_shared_keys"]),
        *cases(["cp2"], ROSTER, USUAL),
        *cases(["pp2"], STAGED, USUAL),
        *cases(["ep2"], tiny.WITH_EXPERTS, USUAL),
        *cases(["ep3", "dp4 ep2", "dp4 ep2 sh2"], tiny.WITH_EXPERTS, ["gpt_oss"]),
        *cases(["ep2 cp2 tp2", "ep2 pp2 tp2"], tiny.WITH_EXPERTS, ["nemotron_h"]),
        *cases(["cp2 pp2 tp2"], [each for each in STAGED if each not in tiny.WITH_EXPERTS], []),
    ],
)
def test_it_trains_and_samples_as_stock_on_several_ranks(
    model_folder, ranks_of, layout, family, adapter
):
    recomputes = f"train.activation_checkpointing={adapter is None}"
    spec, *expected = start(model_folder(family), adapter, recomputes)
    sizes = parse(layout)
    assert_as_stock(
        Rig.on(ranks_of(sizes.ranks), replace(spec, parallelism=sizes)), spec, *expected
    )
