"""Replay and the balancing loss, against stock transformers with its routers overruled by hand."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rlexp.algorithms.sft import CrossEntropyLoss
from rlexp.batching.batch import Batch
from rlexp.batching.packing import pack_batch
from rlexp.rollouts.mismatch import batch_mismatch
from rlexp.training.loss import Balanced
from rlexp.types import Continuation, Distribution, Example, Request, Sampling, singles
from tests import oracle, tiny
from tests.commands import plan, small, train
from tests.ranks import Rig, parse, worker_spec

SFT = CrossEntropyLoss()
LAYOUTS = ["tp1", "tp2", "cp2", "pp2", "ep2"]


@pytest.fixture
def start(layout, ranks_of):
    def rig(folder, **model):
        sizes, recomputes = parse(layout), "train.activation_checkpointing=true"
        spec = replace(worker_spec(folder, recomputes, layout=sizes, **model), reference=None)
        return Rig.alone(spec) if sizes.ranks == 1 else Rig.on(ranks_of(sizes.ranks), spec)

    return rig


def with_random_routes(batch, layers, experts, top_k):
    rng = np.random.default_rng(0)

    def routes(count):
        return rng.random((count, layers, experts)).argsort()[..., :top_k].astype(np.int16)

    return replace(
        batch, prompt_routes=routes(len(batch.prompt_ids)), routes=routes(len(batch.ids))
    )


def overruled(router, routes):
    """Qwen's router, written out, for experts that are given."""

    def forward(hidden):
        logits = hidden @ router.weight.T
        return logits, logits.softmax(-1).gather(1, chosen := torch.tensor(routes).long()), chosen

    return forward


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_token_goes_where_it_is_told_and_the_router_still_learns(start, model_folder):
    folder, examples = model_folder("qwen3_moe"), oracle.random_groups()
    batch, stock = with_random_routes(Batch.of(examples), 2, 5, 2), oracle.stock_model(folder)
    for number, one in enumerate(singles(examples)):
        prompt = batch.prompt_routes[batch.prompt_slices[batch.example_of[number]]]
        routes = np.concatenate([prompt, batch.routes[batch.token_slices[number]]])
        for index, layer in enumerate(stock.model.layers):
            layer.mlp.gate.forward = overruled(layer.mlp.gate, routes[:, index])
        logprobs = oracle.stock_logprobs(stock, one.prompt, one.continuations[0].ids)
        (-logprobs.sum() / len(batch.ids)).backward()
    outcome, gradients, _ = start(folder, replays_routes=True).gradients(batch, SFT)
    oracle.assert_same_gradients(gradients, {n: p.grad for n, p in stock.named_parameters()})
    assert gradients["model.layers.1.mlp.gate.weight"].norm() > 1e-3
    assert outcome.metrics["route_flips"] == pytest.approx(
        0.9, abs=0.06
    )  # 1 pair in 10 is its own.


@pytest.mark.parametrize("family", tiny.WITH_EXPERTS)
def test_the_generators_routes_are_the_trainers_own_and_replay_changes_nothing(
    model_folder, family
):
    plain, replaying = (
        Rig.alone(worker_spec(model_folder(family), replays_routes=each)) for each in (False, True)
    )
    requests = [Request(each.prompt, (n,), 3) for n, each in enumerate(oracle.random_groups())]
    batch = plain.clients.generator.generate(requests, Sampling(Distribution(), 6, frozenset({9})))
    (own, expected, _), (replayed, gradients, _) = (
        r.gradients(batch, SFT) for r in (plain, replaying)
    )
    assert own.metrics["route_flips"] == replayed.metrics["route_flips"] == 0
    oracle.assert_same_gradients(gradients, expected)

    shifted = replace(batch, prompt_routes=np.roll(batch.prompt_routes, 1, 0))
    assert plain.measure(shifted, SFT).metrics["route_flips"] > 0.2
    assert plain.measure(shifted, SFT).metrics["sft_loss"] == pytest.approx(own.metrics["sft_loss"])
    assert replaying.measure(shifted, SFT).metrics["sft_loss"] != own.metrics["sft_loss"]
    scores = (
        each.clients.reference.logprobs(shifted, Distribution()) for each in (plain, replaying)
    )
    assert np.array_equal(*scores)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next", "nemotron_h"])
def test_in_bfloat16_replay_takes_away_the_error_of_other_routes(model_folder, family):
    errors, requests = (
        [],
        [Request(e.prompt, (n,), 8) for n, e in enumerate(oracle.random_groups())],
    )
    for replays in (False, True):
        rig = Rig.alone(worker_spec(model_folder(family), dtype="bfloat16", replays_routes=replays))
        batch = rig.clients.generator.generate(requests, Sampling(Distribution(), 8, frozenset()))
        scored = rig.clients.trainer.train(batch, SFT, 1e-3)
        assert 0 < scored.metrics["grad_norm"] < np.inf and scored.metrics["route_flips"] < 0.05
        errors.append(batch_mismatch(batch, scored.logprobs)["token_mult_prob_error"])
    assert errors[1] <= errors[0] and errors[1] < 1.05


def test_a_replayed_expert_outside_the_routers_own_groups_keeps_its_weight(model_folder):
    grouped = {"topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1}
    rig = Rig.alone(worker_spec(model_folder("deepseek_v2", **grouped), replays_routes=True))
    weights, experts = [], rig.model.module.model.layers[1].mlp.experts
    experts.register_forward_pre_hook(lambda _, args: weights.append(args[2]))
    rig.measure(with_random_routes(Batch.of(oracle.random_groups()), 1, 12, 4), SFT)
    assert torch.cat(weights).min() > 0


def test_equal_tokens_with_other_routes_do_not_share_a_row():
    batch = Batch.of([Example((1, 2), (Continuation((3, 4, 5)),) * 3)])
    routes = np.tile(np.int16([0, 1]), (11, 1, 1))
    routes[6], routes[9] = [0, 2], [1, 0]  # The third sequence has only another order.
    pack = pack_batch(replace(batch, prompt_routes=routes[:2], routes=routes[2:]))
    assert pack.ids.tolist() == [1, 2, 3, 4, 4]
    assert pack.routes[-1].tolist() == [[0, 2]]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_balancing_loss_is_stocks_on_each_sequence_alone(start, model_folder, family):
    stock, ones = oracle.stock_model(model_folder(family)), singles(oracle.random_groups())
    tokens, total, loads = sum(len(one.continuations[0].ids) for one in ones), 0, 0
    for one in ones:
        ids = torch.tensor([[*one.prompt, *one.continuations[0].ids]])
        output = stock(ids, output_router_logits=True)
        logprobs = oracle.stock_logprobs(stock, one.prompt, one.continuations[0].ids)
        (0.5 * output.aux_loss / len(ones) - logprobs.sum() / tokens).backward()
        total += output.aux_loss.item() / len(ones)
        logits = torch.stack(output.router_logits)
        loads += torch.zeros_like(logits).scatter(2, logits.topk(2).indices, 1).sum(1)
    rig = start(model_folder(family), router_loss_coef=0.5)
    outcome, gradients, _ = rig.gradients(oracle.random_groups(), Balanced(SFT, 0.5))
    oracle.assert_same_gradients(gradients, {n: p.grad for n, p in stock.named_parameters()})
    assert outcome.metrics["router_loss"] == pytest.approx(total, rel=1e-5)
    busiest = (loads.amax(1) / loads.mean(1)).mean().item()
    assert outcome.metrics["expert_load_max"] == pytest.approx(busiest)


@pytest.mark.parametrize("layout", ["ep2"])
def test_a_rank_whose_experts_get_no_token_has_gradients_of_zero(start, model_folder):
    batch = with_random_routes(Batch.of(oracle.random_groups()), 2, 2, 2)  # Rank 0 has these two.
    outcome, gradients, _ = start(model_folder("gpt_oss"), replays_routes=True).gradients(
        batch, SFT
    )
    assert outcome.metrics["experts_idle"] == 0.5
    for name in (name for name in gradients if ".experts." in name):
        assert gradients[name][:2].any() and not gradients[name][2:].any(), name


def test_by_default_only_sft_has_the_balancing_loss_that_the_model_asks_for(model_folder):
    def coef(folder, *overrides):
        return plan(*small(folder, *overrides)).policy.spec.router_loss_coef

    asking = model_folder("qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.02)
    assert coef(asking, "algorithm=sft") == 0.02
    assert coef(asking) == coef(model_folder("qwen3_moe"), "algorithm=sft") == 0
    assert coef(asking, "train.router_loss_coef=0.1") == 0.1


@pytest.mark.parametrize("family", ["deepseek_v3", "minimax"])
def test_a_run_logs_its_routing(model_folder, tmp_path, family):
    settings = "train.router_loss_coef=0.01", "train.steps=1", "eval.every=0", "checkpoint.every=0"
    (row,) = train(tmp_path / "run", *small(model_folder(family), *settings))
    assert row["train/expert_load_max"] > 1 and row["train/router_loss"] > 1
    assert row.get("train/route_flips") == (None if family in tiny.UNPACKABLE else 0)
