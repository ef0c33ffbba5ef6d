from dataclasses import replace

import pytest
import torch

from rlexp.errors import RunError
from rlexp.types import Continuation, Distribution, Example, Request, Sampling
from tests import oracle
from tests.oracle import annotate
from tests.ranks import Rig, grpo_loss, worker_spec


@pytest.mark.parametrize("budget", [1, 17, 10_000])
def test_the_micro_batch_size_does_not_change_the_result(model_folder, budget):
    (expected, expected_gradients, _), (actual, gradients, _) = (
        Rig.alone(worker_spec(model_folder(), f"train.micro_batch_tokens={size}")).gradients(
            oracle.random_groups(), grpo_loss()
        )
        for size in (30, budget)
    )
    assert actual.metrics == pytest.approx(expected.metrics, abs=1e-6)
    oracle.assert_same_gradients(gradients, expected_gradients)


def test_masked_tokens_leave_the_loss_and_its_denominator(model_folder):
    worker, whole = Rig.alone(worker_spec(model_folder())), Continuation((5, 6, 7), advantage=1.0)
    masked = replace(whole, ids=(5, 6, 7, 8, 9), loss_mask=(True,) * 3 + (False,) * 2)
    expected, actual = (
        worker.gradients([Example((1, 2), (c,))], grpo_loss()) for c in (whole, masked)
    )
    oracle.assert_same_gradients(actual[1], expected[1])


def test_a_step_with_no_signal_still_steps_the_optimizer(model_folder):
    worker, groups = Rig.alone(worker_spec(model_folder())), oracle.random_groups()
    worker.train(groups, grpo_loss(), 1e-3)
    before = worker.weights()
    outcome = worker.train(annotate(groups, advantage=[0.0] * 15), grpo_loss(), 1e-3)
    assert outcome.metrics["grad_norm"] == 0
    assert len(outcome.logprobs) == 15
    assert not any(torch.equal(before[name], after) for name, after in worker.weights().items())


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(model_folder):
    worker = Rig.alone(worker_spec(model_folder()))
    before = worker.weights()
    poisoned = annotate(oracle.random_groups(), advantage=[torch.nan] * 15)
    counts = [worker.train(poisoned, grpo_loss(), 1.0).metrics["skipped_updates"] for _ in range(3)]
    assert counts == [1, 2, 3]
    assert all(torch.equal(before[name], after) for name, after in worker.weights().items())

    assert worker.train(oracle.random_groups(), grpo_loss(), 1e-3).metrics["grad_norm"] > 0
    for _ in range(3):  # the good update began the count anew
        worker.train(poisoned, grpo_loss(), 1.0)
    with pytest.raises(RunError, match="4 updates in a row that are not finite"):
        worker.train(poisoned, grpo_loss(), 1.0)


def test_the_reference_stays_the_starting_model(model_folder):
    worker, groups = Rig.alone(worker_spec(model_folder())), oracle.random_groups()
    start = worker.train(groups, grpo_loss(), 1e-2).logprobs
    moved = worker.measure(groups, grpo_loss()).logprobs
    reference = worker.score_reference(groups, grpo_loss().distribution)
    assert sum(reference, ()) == pytest.approx(sum(start, ()), abs=1e-5)
    assert sum(reference, ()) != pytest.approx(sum(moved, ()), abs=1e-2)


def test_activation_checkpointing_saves_memory(model_folder):
    plain, checkpointed = (
        Rig.alone(worker_spec(model_folder(), f"train.activation_checkpointing={on}"))
        for on in (False, True)
    )
    groups = oracle.random_groups()
    assert checkpointed.saved_bytes(groups) < 0.3 * plain.saved_bytes(groups)


def test_memory_is_linear_in_the_group_size(model_folder):
    worker = Rig.alone(worker_spec(model_folder(), "train.micro_batch_tokens=10000"))
    # Each starts with a token of its own, or the packer would merge them.
    continuations = tuple(Continuation((first, *[4] * 29), advantage=1.0) for first in range(80))
    small, large = ([Example((3,) * 20, continuations[:size])] for size in (8, 80))
    assert 5 < worker.saved_bytes(large) / worker.saved_bytes(small) < 10.5


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2", "qwen3_5", "bamba", "mamba"])
def test_bfloat16_computes_in_16_bits_on_float32_weights(model_folder, family):
    worker = Rig.alone(
        worker_spec(model_folder(family), dtype="bfloat16", packed=family != "mamba")
    )
    requests = [Request(e.prompt, (i,), 4) for i, e in enumerate(oracle.random_groups())]
    for _ in range(3):  # a cached 16-bit copy of the weights would go stale
        groups = worker.generate(requests, Sampling(Distribution(), 10, frozenset({0})))
        outcome = worker.train(oracle.as_examples(requests, groups), grpo_loss(), 1e-2)
        assert oracle.prob_error(groups, outcome) < 1.05
    assert {weight.dtype for weight in worker.weights().values()} == {torch.float32}
    exact, rounded = (
        sum(
            Rig.alone(worker_spec(model_folder(family), dtype=dtype, packed=family != "mamba"))
            .measure(oracle.random_groups(), grpo_loss())
            .logprobs,
            (),
        )
        for dtype in ("float32", "bfloat16")
    )
    assert 1e-4 < oracle.relative_error(torch.tensor(rounded), torch.tensor(exact)) < 0.02
