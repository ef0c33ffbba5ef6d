"""Tensor parallelism against stock, unsharded transformers."""

import pytest
import torch

from rlexp.types import Distribution, Request, Sampling
from tests import oracle, tiny
from tests.parallel.parity import LOSS, assert_matches_stock, gradients_on_threads
from tests.ranks import Rig, grpo_loss, worker_spec


@pytest.fixture(params=["tp2", "tp3", "tp4"])
def layout(request):
    return request.param


@pytest.fixture
def ranks(layout, ranks_of):
    return ranks_of(int(layout[2:]))


@pytest.mark.parametrize("family", tiny.SHARDABLE)
def test_gradients_across_processes_match_stock(ranks, model_folder, family):
    ranks = Rig.on(ranks, worker_spec(model_folder(family)))
    assert_matches_stock(model_folder(family), ranks.gradients(oracle.random_groups(), LOSS))


@pytest.mark.parametrize(
    "tp_size",
    [
        *(1, 5),
        pytest.param(9, marks=pytest.mark.slow),
        *(pytest.param(n, marks=pytest.mark.extra) for n in (6, 7, 8)),
    ],
)
@pytest.mark.parametrize("family", tiny.SHARDABLE)
def test_gradients_match_stock_up_to_one_head_per_rank(model_folder, family, tp_size):
    folder = model_folder(family)
    assert_matches_stock(folder, gradients_on_threads(worker_spec(folder), tp_size))


@pytest.mark.parametrize(
    ("family", "tp_size"), [("gpt2", 1), ("gpt_neox", 3), ("mixtral", 1), ("lfm2", 1), ("mamba", 1)]
)
def test_other_architectures_match_stock(model_folder, family, tp_size):
    spec = worker_spec(model_folder(family), packed=family not in tiny.UNPACKABLE)
    assert_matches_stock(model_folder(family), gradients_on_threads(spec, tp_size))


@pytest.mark.parametrize("family", ["gemma2", "gpt_neox"])
def test_recomputing_layers_and_logits_changes_nothing(model_folder, monkeypatch, family):
    monkeypatch.setattr("rlexp.modeling.packed.chunk_rows", lambda *_: 2)
    spec = worker_spec(model_folder(family), "train.activation_checkpointing=true")
    assert_matches_stock(model_folder(family), gradients_on_threads(spec, 2))


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_three_updates_match_stock_adamw_and_leave_replicas_identical(ranks, model_folder, family):
    stock = oracle.stock_model(model_folder(family))
    start = torch.nn.utils.parameters_to_vector(stock.parameters()).detach()
    optimizer = torch.optim.AdamW(stock.parameters(), lr=1e-3, weight_decay=0.1)
    spec = worker_spec(model_folder(family), "train.weight_decay=0.1", "train.max_grad_norm=0.1")
    ranks = Rig.on(ranks, spec)
    for seed in range(3):
        oracle.stock_policy_gradient(stock, oracle.random_groups(seed))
        assert torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.1) > 0.1
        optimizer.step()
        optimizer.zero_grad()
        ranks.train(oracle.random_groups(seed), LOSS, 1e-3)

    weights = ranks.weights()
    assert "lm_head.weight" not in weights  # still one parameter with the embedding
    expected = torch.nn.utils.parameters_to_vector(stock.parameters()).detach() - start
    actual = torch.nn.utils.parameters_to_vector(weights.values()) - start
    assert oracle.relative_error(actual, expected) < 1e-3
    assert ranks.replicas_agree()


@pytest.mark.parametrize(
    "distribution",
    [Distribution(), Distribution(0.7, top_p=0.9), Distribution(top_k=60, vocab_size=50)],
)
def test_ranks_sample_and_score_what_one_rank_does(ranks, model_folder, distribution):
    requests = [Request(e.prompt, (0, i), 4) for i, e in enumerate(oracle.random_groups())]
    sampling = Sampling(distribution, 12, frozenset({0, 2, 7}))
    spec = worker_spec(model_folder("gemma2"))
    alone = Rig.alone(spec)
    expected = alone.generate(requests, sampling)
    ranks = Rig.on(ranks, spec)
    actual = ranks.generate(requests, sampling)
    assert [[c.ids for c in group] for group in actual] == [[c.ids for c in g] for g in expected]

    groups = oracle.as_examples(requests, actual)
    outcome, gradients, _ = ranks.gradients(groups, grpo_loss(distribution))
    assert oracle.prob_error(actual, outcome) < 1.0001
    oracle.assert_same_gradients(gradients, alone.gradients(groups, grpo_loss(distribution))[1])


def test_a_rank_holds_only_its_share(model_folder):
    spec = worker_spec(model_folder("llama_untied"))
    assert Rig.on_threads(spec, 3).held_bytes() < 0.36 * Rig.alone(spec).held_bytes()


def test_ranks_that_round_a_whole_weights_gradient_differently_keep_equal_copies(model_folder):
    """On GPUs, each tp rank's comes from another NCCL ring, and from atomic additions."""

    def round_in_its_own_way(worker):
        factor = 1 + 1e-3 * worker.model.mesh.tp.rank * torch.linspace(-1, 1, 36)
        worker.model.module.model.norm.weight.register_hook(lambda grad: grad * factor)

    ranks = Rig.on_threads(worker_spec(model_folder(), "train.eps=1"), 2)
    ranks.ask(round_in_its_own_way)
    ranks.train(oracle.random_groups(), grpo_loss(), 1.0)
    assert ranks.replicas_agree()
