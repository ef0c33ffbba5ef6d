from collections import Counter

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rlexp.generation.token_choice import draw, gumbel_noise
from rlexp.modeling.caches.paged import PagedCache
from rlexp.modeling.logprobs import target_logprobs
from rlexp.parallel.groups import SingleGroup
from rlexp.rollouts.mismatch import mismatch_metrics
from rlexp.types import Distribution, Request, Sampling
from tests import oracle, tiny
from tests.generation.sampling import PLAIN, REQUESTS, STOPS, check_stop_strings, feeds_of
from tests.ranks import Rig, grpo_loss, worker_spec


def ids_of(groups):
    return [[completion.ids for completion in group] for group in groups]


def test_a_stop_string_ends_a_completion_on_the_token_that_completes_it(model_folder):
    check_stop_strings(Rig.alone(worker_spec(model_folder())), REQUESTS)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_decoding_gives_the_logprobs_of_stock_transformers(model_folder, family):
    worker = Rig.alone(worker_spec(model_folder(family), packed=family not in tiny.UNPACKABLE))
    stock = oracle.stock_model(model_folder(family))
    for request, group in zip(REQUESTS, worker.generate(REQUESTS, PLAIN), strict=True):
        for completion in group:
            expected = oracle.stock_logprobs(stock, request.prompt, completion.ids)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "minimax"])
@pytest.mark.parametrize(("top_k", "top_p"), [(None, 0.9), (20, 1.0), (5, 0.7)])
def test_both_sides_score_the_distribution_that_was_sampled(model_folder, family, top_k, top_p):
    distribution = Distribution(0.7, top_p, top_k)
    worker = Rig.alone(worker_spec(model_folder(family), packed=family == "llama"))
    groups = worker.generate(REQUESTS, Sampling(distribution, 14, STOPS))
    examples = oracle.as_examples(REQUESTS, groups)
    outcome, gradients, _ = worker.gradients(examples, grpo_loss(distribution))
    assert oracle.prob_error(groups, outcome) < 1.0001

    stock, tokens = oracle.stock_model(model_folder(family)), sum(map(len, outcome.logprobs))
    sequences = [(e.prompt, c) for e in examples for c in e.continuations]
    for (prompt, c), actual in zip(sequences, outcome.logprobs, strict=True):
        logits = oracle.stock_logits(stock, prompt, c.ids) / 0.7
        logits = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 1000)(None, logits))
        expected = logits.log_softmax(-1)[range(len(c.ids)), list(c.ids)]
        assert actual == pytest.approx(expected.tolist(), abs=1e-4)
        (-c.advantage * expected.sum() / tokens).backward()
    oracle.assert_same_gradients(gradients, {n: p.grad for n, p in stock.named_parameters()})


def test_a_sampled_token_that_rounding_pushed_out_stays_in_the_trainers_set():
    logits = torch.tensor([[2.0, 1.0, 1.0 - 1e-6, 0.0]])
    sampled, *_ = target_logprobs(
        logits, torch.tensor([2]), [2], Distribution(top_k=2), SingleGroup()
    )
    assert sampled.item() == pytest.approx(1 - np.log(np.e**2 + np.e), abs=1e-5)


def test_the_metric_fails_when_the_generator_has_other_weights(model_folder):
    trainer, stale = (Rig.alone(worker_spec(model_folder())) for _ in range(2))

    def error():
        groups = stale.generate(REQUESTS, PLAIN)
        outcome = trainer.train(oracle.as_examples(REQUESTS, groups), grpo_loss(), 3e-3)
        generated = [completion.logprobs for group in groups for completion in group]
        return mismatch_metrics(generated, outcome.logprobs)["token_mult_prob_error"]

    assert error() < 1.0001
    assert error() > 1.05  # the trainer has moved on


def test_any_stop_token_ends_a_completion_and_is_kept(model_folder):
    groups = Rig.alone(worker_spec(model_folder())).generate(REQUESTS * 4, PLAIN)
    completions = [completion for group in groups for completion in group]
    assert len({c.ids[-1] for c in completions if not c.truncated}) > 1
    assert any(c.truncated for c in completions)
    for completion in completions:
        assert not STOPS & set(completion.ids[:-1])
        assert len(completion.ids) == 14 if completion.truncated else completion.ids[-1] in STOPS


def test_padding_rows_of_the_embedding_are_never_sampled(model_folder):
    worker = Rig.alone(worker_spec(model_folder()))

    def highest(vocab_size):
        sampling = Sampling(Distribution(5.0, vocab_size=vocab_size), 30, frozenset())
        return max(max(map(max, group)) for group in ids_of(worker.generate(REQUESTS, sampling)))

    assert highest(77) == 76 < highest(None)


def test_samples_depend_on_their_key_and_not_on_the_batch(model_folder):
    worker = Rig.alone(worker_spec(model_folder()))
    expected = ids_of(worker.generate(REQUESTS, PLAIN))
    assert all(len(set(group)) > 1 for group in expected)
    assert expected[1] != expected[2]  # the same prompt twice
    assert ids_of(worker.generate(REQUESTS[::-1], PLAIN)) == expected[::-1]
    assert ids_of(worker.generate([Request(REQUESTS[0].prompt, (1, 0), 4)], PLAIN)) != expected[:1]


@pytest.mark.parametrize(("limit", "most"), [("max_sequences=3", 3), ("cache_tokens=200", 6)])
def test_a_large_batch_waits_for_room_with_the_same_result(model_folder, monkeypatch, limit, most):
    expected = ids_of(Rig.alone(worker_spec(model_folder())).generate(REQUESTS, PLAIN))
    worker, seen = Rig.alone(worker_spec(model_folder(), f"backend.{limit}")), []
    advance = PagedCache.advance

    def watched(cache, running):
        seen.append((len(running), cache._capacity * cache.page))
        return advance(cache, running)

    monkeypatch.setattr(PagedCache, "advance", watched)
    assert ids_of(worker.generate(REQUESTS, PLAIN)) == expected
    assert max(running for running, _ in seen) == most
    assert "cache" not in limit or max(tokens for _, tokens in seen) <= 200


def test_a_groups_prompt_takes_room_only_once(model_folder):
    """A prompt of 4 pages, and one page for each of 8 samples."""
    folder = model_folder(max_position_embeddings=256)
    worker = Rig.alone(worker_spec(folder, f"backend.cache_tokens={12 * 32}"))
    feeds = feeds_of(worker)
    worker.generate([Request((6,) * 128, (0,), 8)], Sampling(Distribution(), 3, frozenset()))
    assert feeds == [128, 8, 8]


def test_a_prompt_is_fed_once_and_a_finished_sequence_no_more(model_folder):
    worker = Rig.alone(worker_spec(model_folder()))
    feeds = feeds_of(worker)
    (group,) = worker.generate([Request(REQUESTS[0].prompt, (0,), 16)], PLAIN)
    assert len({len(c.ids) for c in group}) > 1
    assert sum(feeds) == len(REQUESTS[0].prompt) + sum(len(c.ids) - 1 for c in group)


def test_temperature_zero_is_stock_greedy_decoding(model_folder):
    prompt = REQUESTS[0].prompt
    sampling = Sampling(Distribution(0.0), 10, frozenset({0}))
    ((ours,),) = Rig.alone(worker_spec(model_folder())).generate(
        [Request(prompt, (0,), 1)], sampling
    )
    logits = oracle.stock_logits(oracle.stock_model(model_folder()), prompt, ours.ids)
    assert list(ours.ids) == logits.argmax(-1).tolist()


def test_draws_follow_the_probabilities():
    probabilities = torch.tensor([0.02, 0.3, 0.0, 0.08, 0.15, 0.05, 0.4])
    streams = [np.random.default_rng([1, index]) for index in range(20_000)]
    counts = Counter(draw(probabilities.log().expand(20_000, -1), streams).tolist())
    assert set(counts) == {0, 1, 3, 4, 5, 6}
    shares = [counts[token] / 20_000 for token in range(7)]
    assert shares == pytest.approx(probabilities.tolist(), abs=0.01)  # 3 standard errors


@pytest.mark.parametrize("cut", [Distribution(top_k=2), Distribution(top_p=0.6)])
def test_with_no_record_of_the_set_a_token_outside_it_is_forced_in_and_counted(cut):
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]] * 2).log()
    sampled, _, forced, _ = target_logprobs(logits, torch.tensor([1, 3]), None, cut, SingleGroup())
    assert sampled.exp().tolist() == pytest.approx([0.3 / 0.8, 0.05 / 0.85])
    assert forced.tolist() == [0, 1]


def test_the_noise_is_numpys_own_so_that_a_key_keeps_its_tokens():
    ours = gumbel_noise([np.random.default_rng(k) for k in range(3)], (2, 50), torch.device("cpu"))
    theirs = [np.random.default_rng(key).gumbel(size=(2, 50)) for key in range(3)]
    np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-14)
