"""Mini-batches and users' own maths in whole runs, against a plain loop over stock transformers."""

import inspect
from statistics import fmean, stdev

import pytest
import torch
from torch.nn.utils import parameters_to_vector

import rlexp
from tests import oracle
from tests.commands import read_lines, small, status, train
from tests.fixtures import maths

STEP = ("train.steps=1", "train.warmup_steps=0", "train.lr=2e-3", "eval.every=0")
STEP += ("algorithm.group_size=4", "logger.samples_per_step=null")


def standardised(rewards, lengths):
    return [(reward - fmean(rewards)) / (stdev(rewards) + 1e-4) for reward in rewards]


def stock_step(folder, samples, minibatches, loss=maths.clipped, advantages=standardised):
    """Returns the model after one step on the samples, and its log-probabilities before."""
    model = oracle.stock_model(folder)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=0)

    def logprobs(sample):
        logits = oracle.stock_logits(model, sample["prompt_ids"], sample["completion_ids"])
        return logits[:, :77].log_softmax(-1)[range(len(logits)), sample["completion_ids"]]

    rows = []
    for group in (samples[start : start + 4] for start in range(0, len(samples), 4)):
        lengths = [len(sample["completion_ids"]) for sample in group]
        values = advantages(rewards=[sample["reward"] for sample in group], lengths=lengths)
        for sample, value in zip(group, values, strict=True):
            old = logprobs(sample).detach()
            rows.append((sample, old, torch.tensor(value).expand_as(old)))
    size = len(rows) // minibatches
    for part in (rows[start : start + size] for start in range(0, len(rows), size)):
        for sample, old, advantage in part:
            more = {"old_logprobs": old} if loss is maths.clipped else {}
            losses = loss(logprobs=logprobs(sample), advantages=advantage, **more)
            if losses.requires_grad:
                (losses.sum() / sum(len(old) for _, old, _ in part)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model, [old.tolist() for _, old, _ in rows]


def errors_against_stock(folder, run, *variants):
    """Returns how far the run's update is from that of each variant of the plain loop."""
    samples = read_lines(run / "samples.jsonl")
    start, ours = (
        parameters_to_vector(oracle.stock_model(each).parameters()).detach()
        for each in (folder, rlexp.export_model(run, run / "export"))
    )
    errors = []
    for variant in variants:
        stock, before = stock_step(folder, samples, *variant)
        for sample, expected in zip(samples, before, strict=True):
            assert sample["trainer_logprobs"] == pytest.approx(expected, abs=1e-4)
        theirs = parameters_to_vector(stock.parameters()).detach()
        errors.append(oracle.relative_error(ours - start, theirs - start))
    return errors


@pytest.mark.parametrize("layout", ["tp1", "dp2", "dp2 tp2"])
def test_four_mini_batches_match_a_plain_loop(model_folder, tmp_path, on_layout):
    sizes = ("train.batch_size=8", "train.minibatches=4")
    (metrics,) = train(tmp_path, *small(model_folder(), *STEP, *sizes, *on_layout))
    four, one = errors_against_stock(model_folder(), tmp_path, [4], [1])
    assert four < 1e-3 < 0.5 < one
    assert metrics["train/token_mult_prob_error"] < 1.0001
    assert metrics["train/clip_fraction"] > 0


@pytest.mark.parametrize("layout", ["tp1", "tp2", "dp2", "cp2", "pp2"])
def test_users_maths_match_a_plain_loop(model_folder, tmp_path, on_layout):
    own = {"loss": "whole_completion", "advantages": "discounted"}
    keys = [f"algorithm.custom_{key}={maths.__file__}:{name}" for key, name in own.items()]
    train(tmp_path, *small(model_folder(), *STEP, *keys, *on_layout))
    theirs = [1, maths.whole_completion, maths.discounted]
    same, built_in = errors_against_stock(model_folder(), tmp_path, theirs, [1])
    assert same < 1e-3 < 0.1 < built_in


def test_a_custom_loss_may_leave_completions_out(model_folder, tmp_path):
    options = small(model_folder(), *STEP, "train.micro_batch_tokens=1")
    train(tmp_path, *options, loss=maths.only_winners)
    assert errors_against_stock(model_folder(), tmp_path, [1, maths.only_winners])[0] < 1e-3


def test_a_custom_loss_never_sees_a_completion_that_is_wholly_masked(model_folder, tmp_path):
    def loss(logprobs, loss_mask):
        return -logprobs * loss_mask / loss_mask.sum()

    options = small(model_folder(), *STEP, "algorithm.mask_truncated=true")
    (metrics,) = train(tmp_path, *options, loss=loss)
    assert 0 < metrics["train/truncation_rate"] < 1
    assert metrics["train/grad_norm"] > 0 == metrics["train/skipped_updates"]


def test_a_single_rank_runs_a_copy_of_a_custom_loss_as_others_do(model_folder, tmp_path):
    calls = []
    options = small(model_folder(), *STEP)
    (metrics,) = train(tmp_path, *options, loss=lambda logprobs: calls.append(1) or -logprobs)
    assert metrics["train/grad_norm"] > 0 and not calls


def test_a_custom_loss_is_differentiated_even_where_advantages_are_zero(model_folder, tmp_path):
    options = small(model_folder(), *STEP, "dataset.reward=exact")
    (metrics,) = train(tmp_path, *options, loss=maths.whole_completion)
    assert metrics["train/flat_groups"] == 1
    assert metrics["train/grad_norm"] > 0


@pytest.mark.parametrize("layout", ["tp2", "dp2", "pp2"])
def test_under_exact_numerics_no_layout_changes_a_bit(model_folder, tmp_path, on_layout):
    options = small(model_folder(), *STEP, "numerics=exact", "train.minibatches=2")
    for name, layout in (("one", ()), ("many", on_layout)):
        own = {"loss": maths.whole_completion, "advantages": maths.discounted}
        (metrics,) = train(tmp_path / name, *options, *layout, **own)
        assert metrics["train/token_mult_prob_error"] == 1
        assert metrics["train/grad_norm"] > 0
    assert status(tmp_path / "one")["weights"] == status(tmp_path / "many")["weights"]


@pytest.mark.parametrize(
    ("layout", "function", "offset", "fault"),
    [
        ("tp1", maths.raises, 1, "raised RuntimeError"),
        ("tp2", maths.raises, 1, "raised RuntimeError"),
        ("tp1", maths.scalar, 0, r"returned the shape \(\). It must return a loss for each token"),
        ("tp1", maths.detached, 0, "returned a loss that has no gradient"),
        ("tp1", maths.listed, 0, "returned a list, not a tensor"),
        ("tp1", maths.misnamed, 0, "raised TypeError: .* It can take the keywords logprobs, old_"),
    ],
)
def test_a_faulty_loss_is_named_with_its_line(
    model_folder, tmp_path, on_layout, function, offset, fault
):
    name, line = function.__name__, inspect.getsourcelines(function)[1] + offset
    key = f"algorithm.custom_loss={maths.__file__}:{name}"
    message = rf"^algorithm.custom_loss: {name} \(.*maths.py, line {line}\) {fault}"
    with pytest.raises(rlexp.UsageError, match=message):
        train(tmp_path, *small(model_folder(), *STEP, key, *on_layout))
    assert status(tmp_path)["state"] == "failed"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("absent.py:f", "there is no file absent.py"),
        (maths.__file__, "write FILE.py:FUNCTION"),
        (f"{maths.__file__}:cliped", "has no function or class cliped. Did you mean clipped?"),
        ("no_such_module:f", "raised ModuleNotFoundError"),
    ],
)
def test_a_function_that_cannot_be_loaded_stops_the_run_before_it_starts(
    model_folder, tmp_path, value, message
):
    with pytest.raises(rlexp.UsageError, match=f"algorithm.custom_loss.*{message}"):
        train(tmp_path / "run", *small(model_folder(), f"algorithm.custom_loss={value}"))
    assert not (tmp_path / "run").exists()
