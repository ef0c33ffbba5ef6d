"""Data, context and pipeline parallelism, alone and combined, against one rank and stock."""

import time
from dataclasses import replace

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from rlexp.algorithms.dpo import PreferenceLoss
from rlexp.algorithms.policy_loss import PolicyLoss
from rlexp.algorithms.sft import CrossEntropyLoss
from rlexp.checkpoints.folder import Checkpoint, Manifest
from rlexp.generation.weight_sync.buckets import unpack
from rlexp.types import Continuation, Distribution, Example, Request, Sampling
from tests import oracle
from tests.oracle import annotate
from tests.ranks import Rig, grpo_loss, parse, settings, worker_spec

# tp 2 cuts 9 heads into 5 and 4.
LAYOUTS = [
    *("dp2", "cp2", "pp2"),
    *("dp3", "cp3", "pp3"),
    *("dp2 tp2", "cp2 tp2", "pp2 tp2", "dp2 cp2", "dp2 pp2", "cp2 pp2"),
    "dp2 pp2 tp2",
    *("dp2 sh1", "dp4 sh2"),
    *(pytest.param(f"dp2 {name} sh1", marks=pytest.mark.extra) for name in ("tp2", "cp2", "pp2")),
    *(pytest.param(f"{name} cuda", marks=pytest.mark.gpu) for name in ("dp2", "cp2", "pp2", "tp2")),
    *(pytest.param(f"{name} cuda", marks=pytest.mark.gpu) for name in ("dp2 pp2", "cp2 tp2")),
]
LOSS, REQUESTS = (
    grpo_loss(),
    [Request(e.prompt, (i,), 4) for i, e in enumerate(oracle.random_groups())],
)


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture
def pair(layout, ranks_of, model_folder):
    """The ranks of the layout, and one rank alone, on the same model. 4 layers make 2, 1 and 1."""

    def start(family, *overrides, reference=False, **model):
        spec = worker_spec(model_folder(family, layers=4), *overrides, **model)
        spec = spec if reference else replace(spec, reference=None)
        sizes, device = parse(layout), "cuda" if "cuda" in layout else "cpu"
        ranks = ranks_of(sizes.ranks, device)
        ranks = Rig.on(ranks, replace(spec, parallelism=sizes, device=device))
        return ranks, Rig.alone(spec)

    return start


def assert_same_pass(ranks, alone, examples, loss):
    outcome, gradients, norm = ranks.gradients(examples, loss)
    expected, expected_gradients, expected_norm = alone.gradients(examples, loss)
    assert outcome.metrics == pytest.approx(expected.metrics, rel=1e-4, abs=1e-5)
    assert sum(outcome.logprobs, ()) == pytest.approx(sum(expected.logprobs, ()), abs=1e-4)
    oracle.assert_same_gradients(gradients, expected_gradients)
    assert norm == pytest.approx(expected_norm, rel=1e-4)
    return gradients


@pytest.mark.parametrize("family", ["gemma2", "llama_untied"])
def test_grpo_trains_as_on_one_rank(pair, model_folder, family):
    """Gemma 2 is tied, and has sliding windows and soft caps."""
    ranks, alone = pair(family, "train.max_grad_norm=0.1", "train.weight_decay=0.1")
    stock = oracle.stock_model(model_folder(family, layers=4))
    oracle.stock_policy_gradient(stock, oracle.random_groups())
    gradients = assert_same_pass(ranks, alone, oracle.random_groups(), LOSS)
    oracle.assert_same_gradients(gradients, {n: p.grad for n, p in stock.named_parameters()})
    # One row of one token leaves most ranks with nothing.
    assert_same_pass(ranks, alone, [Example((5,), (Continuation((6,), advantage=1.0),))], LOSS)

    start = parameters_to_vector(alone.weights().values())
    for seed in range(3):
        ranks.train(oracle.random_groups(seed), LOSS, 1e-3)
        assert alone.train(oracle.random_groups(seed), LOSS, 1e-3).metrics["grad_norm"] > 0.1
    actual, expected = (
        parameters_to_vector(weights.values()) - start
        for weights in (ranks.weights(), alone.weights())
    )
    assert oracle.relative_error(actual, expected) < 1e-3
    assert ranks.replicas_agree()


def test_a_gradient_that_is_not_finite_on_one_rank_is_skipped_on_all(ranks_of, model_folder):
    spec, ranks = worker_spec(model_folder(), layout=parse("dp2")), ranks_of(2)
    ranks = Rig.on(ranks, spec)
    poisoned = annotate(oracle.random_groups(), advantage=[torch.nan] + [1.0] * 14)
    assert ranks.train(poisoned, LOSS, 1.0).metrics["skipped_updates"] == 1
    expected = Rig.alone(spec).weights()
    torch.testing.assert_close(ranks.weights(), expected, rtol=0, atol=0)


def test_a_checkpoint_moves_between_this_layout_and_one_rank(pair, tmp_path):
    hand_over_and_back(*pair("gemma3"), tmp_path)  # its one kv head is on every tp rank


@pytest.mark.parametrize("layout", ["ep2", "dp2 tp2", "ep2 tp2"])
def test_so_does_one_with_experts_and_fused_weights(layout, ranks_of, model_folder, tmp_path):
    spec, sizes = replace(worker_spec(model_folder("nemotron_h")), reference=None), parse(layout)
    ranks = Rig.on(ranks_of(sizes.ranks), replace(spec, parallelism=sizes))
    alone = Rig.alone(spec)
    sent = ranks.ask(gathered_buckets)
    for name, each in alone.weights().items():
        is_decay = name.endswith((".A_log", ".dt_bias", ".D"))
        assert torch.equal(sent[name], each if is_decay else each.bfloat16()), name
    hand_over_and_back(ranks, alone, tmp_path)


def hand_over_and_back(ranks, alone, tmp_path):
    def hand_over(save, restore, folder):
        _, progress = save(folder)
        restore(Checkpoint(folder, Manifest(1, 0, progress, True, {}, {})))
        torch.testing.assert_close(ranks.state(), alone.state(), rtol=0, atol=0)

    ranks.train(oracle.random_groups(0), LOSS, 1e-2)
    hand_over(ranks.save, alone.restore, tmp_path / "there")
    alone.train(oracle.random_groups(1), LOSS, 1e-2)
    hand_over(alone.save, ranks.restore, tmp_path / "back")
    assert ranks.replicas_agree()
    assert_same_pass(ranks, alone, oracle.random_groups(2), LOSS)


def gathered_buckets(worker):
    """Returns the weights as the generator gets them."""
    worker.start_sender("bfloat16", 10_000)
    sender, found = worker.sender, {}
    for index in range(sender.start_update(shared=False)[0]):
        found |= {name: t.cpu().clone() for name, t in unpack(sender._memory, sender.fill(index))}
    return found


def test_every_rank_gathers_whole_weights_for_a_generator(pair):
    """`unpack` checks each rank's tensors against their owners' checksums."""
    ranks, alone = pair("gemma3")
    expected = {name: weight.bfloat16() for name, weight in alone.weights().items()}
    torch.testing.assert_close(ranks.ask(gathered_buckets), expected, rtol=0, atol=0)


def test_the_other_losses_and_the_reference_match_one_rank(pair):
    ranks, alone = pair("qwen3", "train.activation_checkpointing=true", reference=True)
    pairs = [Example(e.prompt, e.continuations[1:]) for e in oracle.random_groups()]
    reference = ranks.score_reference(pairs, Distribution())
    expected = alone.score_reference(pairs, Distribution())
    assert sum(reference, ()) == pytest.approx(sum(expected, ()), abs=1e-4)

    shifted = [(sum(each) + index % 3,) for index, each in enumerate(expected)]
    dpo = PreferenceLoss(settings("algorithm=dpo", "algorithm.sft_coef=0.3").algorithm)
    assert_same_pass(ranks, alone, annotate(pairs, ref_logprobs=shifted), dpo)
    masks = [tuple(i % 3 != 1 for i in range(len(each))) for each in expected]
    assert_same_pass(ranks, alone, annotate(pairs, loss_mask=masks), CrossEntropyLoss())

    old = [
        tuple(value + 0.1 * (index % 5 - 2) for value in each)
        for index, each in enumerate(expected)
    ]
    for name in (
        ["dr_grpo", "gspo", "rloo", "cispo"] if ranks.clients.workers.size == 2 else ["gspo"]
    ):
        config = settings(f"algorithm={name}", "algorithm.entropy_coef=0.1").algorithm
        loss = PolicyLoss(config, Distribution(with_entropy=True), 12)
        assert_same_pass(ranks, alone, annotate(pairs, old_logprobs=old), loss)


def test_generation_follows_the_weights_and_matches_one_rank(pair):
    ranks, alone = pair("llama")
    distribution = Distribution(0.7, top_p=0.9)
    sampling, loss = Sampling(distribution, 8, frozenset({0, 2, 7})), grpo_loss(distribution)
    for requests in (REQUESTS, REQUESTS[:1]):  # then with replicas that have nothing to do
        groups, expected = (
            ranks.generate(requests, sampling),
            alone.generate(requests, sampling),
        )
        assert [[c.ids for c in g] for g in groups] == [[c.ids for c in g] for g in expected]
        examples = oracle.as_examples(requests, groups)
        alone.train(examples, loss, 1e-2)
        assert oracle.prob_error(groups, ranks.train(examples, loss, 1e-2)) < 1.0001


@pytest.mark.parametrize("family", ["mixtral", "lfm2"])
def test_data_parallelism_takes_models_that_cannot_be_cut(ranks_of, model_folder, family):
    spec, ranks = worker_spec(model_folder(family), packed=family != "lfm2"), ranks_of(2)
    ranks = Rig.on(ranks, replace(spec, parallelism=parse("dp2")))
    groups = ranks.generate(REQUESTS[:3], Sampling(Distribution(), 8, frozenset({0, 2})))
    examples, alone = oracle.as_examples(REQUESTS[:3], groups), Rig.alone(spec)
    assert oracle.prob_error(groups, alone.measure(examples, LOSS)) < 1.0001
    assert_same_pass(ranks, alone, examples, LOSS)


@pytest.mark.parametrize("name", ["dp2", "tp2", "pp2"])
def test_two_ranks_each_hold_little_more_than_half(ranks_of, model_folder, name):
    spec, ranks = worker_spec(model_folder("llama", layers=4)), ranks_of(2)
    ranks = Rig.on(ranks, replace(spec, parallelism=parse(name)))
    alone = Rig.alone(spec)
    ranks.train(oracle.random_groups(), LOSS, 1e-3)
    alone.train(oracle.random_groups(), LOSS, 1e-3)
    assert ranks.held_bytes() < 0.65 * alone.held_bytes()


def test_generation_leaves_no_weights_gathered(ranks_of, model_folder):
    """They would hold memory, and stand in for any that are restored or swapped in next."""
    ranks = Rig.on(ranks_of(2), worker_spec(model_folder(), layout=parse("dp2")))
    before = ranks.held_bytes()
    ranks.generate(REQUESTS, Sampling(Distribution(), 2, frozenset()))
    assert ranks.held_bytes() == before


def test_context_parallelism_halves_a_long_sequences_activations(ranks_of, model_folder):
    spec, ranks = worker_spec(model_folder()), ranks_of(2)
    ranks = Rig.on(ranks, replace(spec, parallelism=parse("cp2")))
    ids = tuple(torch.randint(77, (1000,), generator=torch.manual_seed(0)).tolist())
    long = [Example(ids[:200], (Continuation(ids[200:], advantage=1.0),))]
    assert ranks.saved_bytes(long) < 0.65 * Rig.alone(spec).saved_bytes(long)


def test_busy_ranks_report_no_count_of_updates_until_they_are_idle(
    ranks_of, model_folder, tmp_path
):
    rig = Rig.on(ranks_of(2), worker_spec(model_folder(), layout=parse("dp2")))
    gate = tmp_path / "go"

    def wait(_worker, rank):
        while rank and not gate.exists():
            time.sleep(0.01)

    rig.train(oracle.random_groups(), LOSS, 1e-3)
    rig.clients.workers.submit(wait)
    try:
        assert rig.clients.trainer.updates_at_rest(0.2) is None
    finally:
        gate.touch()
    assert rig.clients.trainer.updates_at_rest() == 1
