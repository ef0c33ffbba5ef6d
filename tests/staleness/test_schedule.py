"""Which weights sample and score what under staleness, against stock transformers."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import rlexp
from rlexp.errors import RunError, UsageError
from rlexp.generation.engine import Engine
from rlexp.report.findings import Result
from rlexp.report.samples import pick_samples
from tests import oracle
from tests.commands import plan, read_lines, small, train, write_lines
from tests.staleness.runs import stale


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    """A run, and a function that gives stock transformers' model of the weights after a step."""
    out, chosen = tmp_path_factory.mktemp("stale"), ("numerics=fast", "checkpoint.every=1")
    train(out / "run", *stale(model_folder(), *chosen, "sampling.max_new_tokens=16"))

    @cache
    def after(step):
        saved = out / f"run/checkpoints/step_{step}"
        return oracle.stock_model(
            rlexp.export_model(saved, out / str(step)) if step else model_folder()
        )

    return out / "run", after


def scored(model, sample):
    logits = oracle.stock_logits(model, sample["prompt_ids"], sample["completion_ids"])[:, :77]
    return logits.log_softmax(-1)[range(len(logits)), sample["completion_ids"]]


def of_step(run, log, step):
    return [each for each in read_lines(run / f"{log}.jsonl") if each["step"] == step]


@pytest.mark.parametrize(("step", "sampled_after"), [(1, 0), (2, 0), (3, 0), (4, 1), (6, 3)])
def test_a_step_trains_on_the_weights_that_the_schedule_names(run, step, sampled_after):
    folder, after = run
    (metrics,), gaps = of_step(folder, "metrics", step), []
    for sample in of_step(folder, "samples", step):
        old, new = (scored(after(each), sample).detach() for each in (sampled_after, step - 1))
        assert sample["weight_version"] == sampled_after
        assert sample["logprobs"] == pytest.approx(old.tolist(), abs=1e-4)
        column = "newer_logprobs" if step > 1 else "trainer_logprobs"
        assert sample[column] == pytest.approx(new.tolist(), abs=1e-4)
        gaps += (new - old).tolist()
    assert metrics["train/lag"] == step - 1 - sampled_after
    assert metrics["train/stale_prob_error"] == pytest.approx(np.exp(np.abs(gaps)).mean(), rel=1e-4)
    assert (metrics["train/stale_prob_error"] > 1.01) == (step > 1)
    assert metrics["train/token_mult_prob_error"] < 1.0001


def test_the_loss_has_truncated_importance_weights_by_default(run):
    folder, after = run
    (metrics,), samples = of_step(folder, "metrics", 5), of_step(folder, "samples", 5)
    rewards = torch.tensor([each["reward"] for each in samples]).view(3, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    model, count = after(4), sum(len(each["logprobs"]) for each in samples)
    for sample, advantage in zip(samples, advantages.flatten(), strict=True):
        logprobs = scored(model, sample)
        weights = (logprobs - scored(after(2), sample)).detach().exp().clamp(max=2)
        (-advantage * (weights * logprobs).sum() / count).backward()
    norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm()
    assert metrics["train/correction_fraction"] > 0
    assert metrics["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def test_the_probe_is_of_the_trainers_weights_and_reaches_into_completions(run):
    folder, after = run
    contexts = set()
    for step in range(2, 7):
        (worst,) = of_step(folder, "worst_samples", step)
        for side in ("logprobs", "trainer_logprobs"):
            assert worst[side] == pytest.approx(scored(after(step - 1), worst).tolist(), abs=1e-4)
        prompts = {tuple(each["prompt_ids"]) for each in of_step(folder, "samples", step)}
        contexts.add(tuple(worst["prompt_ids"]) in prompts)
    assert False in contexts


def test_an_evaluation_scores_the_step_that_it_names(run, tmp_path):
    def completions(folder, step):
        return [each["completion"] for each in of_step(folder, "held_out_samples", step)]

    def alone(step):
        saved = f"model.name={run[0]}/checkpoints/step_{step}"
        rlexp.evaluate(rlexp.load_config(saved), out=tmp_path / str(step))
        return [each["completion"] for each in of_step(tmp_path / str(step), "samples", 0)]

    assert completions(run[0], 4) == alone(4) != alone(2)


def test_the_report_does_not_take_staleness_for_a_mismatch(run):
    report = rlexp.compare(run[0])
    assert report.result == Result.PASS
    assert "stale_prob_error" in [chart.metric for chart in report.charts]
    shaded = {each["step"] for each in pick_samples(report.runs[0], 10**6) if each["gaps"]}
    assert shaded == {1} and not (run[0] / "mismatches.jsonl").exists()


def test_a_generator_that_strays_is_caught_by_the_probe(model_folder, tmp_path, monkeypatch):
    def session(self, sampling, version, session=Engine.session):
        warmer = replace(sampling.distribution, temperature=1.1 if version >= 2 else 1)
        return session(self, replace(sampling, distribution=warmer), version)

    monkeypatch.setattr(Engine, "session", session)
    with pytest.raises(RunError, match=r"token_mult_prob_error is 1\.\d+ at step 3, past"):
        train(tmp_path, *stale(model_folder(), "backend.on_mismatch=stop", "eval.every=0"))
    assert {each["weight_version"] for each in read_lines(tmp_path / "mismatches.jsonl")} == {2}


def test_the_correction_follows_staleness_unless_it_is_chosen(model_folder, tmp_path, capsys):
    short = "train.steps=2", "eval.every=0"
    assert (
        "train/correction_fraction" in train(tmp_path / "auto", *stale(model_folder(), *short))[1]
    )
    chosen = "algorithm.correction=none", "train.steps=2", "eval.every=0"
    assert (
        "train/correction_fraction"
        not in train(tmp_path / "none", *stale(model_folder(), *chosen))[1]
    )
    assert "does not correct for train.staleness" in capsys.readouterr().err


@pytest.mark.parametrize("algorithm", ["dpo", "sft"])
def test_an_algorithm_without_rollouts_refuses_staleness(algorithm):
    with pytest.raises(UsageError, match=f"does not apply to algorithm={algorithm}"):
        rlexp.load_config(f"algorithm={algorithm}", "train.staleness=1")


def test_rows_are_tokenised_for_the_steps_past_the_end(model_folder, tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": f"Say {n}."} for n in range(1500)])
    sizes = "train.batch_size=300", "train.steps=2", "train.staleness=2"
    found = plan(
        *small(
            model_folder(),
            "dataset=file",
            f"dataset.path={rows}",
            *sizes,
            "sampling.max_new_tokens=8",
        )
    )
    assert len(found.dataset.train) == 1200
