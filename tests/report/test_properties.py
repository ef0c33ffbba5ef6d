"""Over generated sweeps, one with a planted fault never passes, and a sound one never fails."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from rlexp.report.findings import Result
from rlexp.report.metrics import ERROR, Series
from rlexp.report.report import Report
from rlexp.report.runs import Run
from rlexp.report.verdicts import judge

SWEEPS = 150


def grpo(shape, chance):
    """Each step's reward is a mean of 64 samples, and each evaluation's of 256."""
    steps, low, high = shape
    skill = np.linspace(low, high, steps + 1)
    held_out = np.full(steps + 1, None)
    held_out[[0, -1]] = round(low * 256) / 256, chance.binomial(256, high) / 256
    return {
        "train/reward": chance.binomial(64, skill[1:]) / 64,
        "train/loss": chance.normal(0, 0.01, steps),
        "train/grad_norm": chance.uniform(1, 3, steps),
        "train/flat_groups": chance.uniform(0, 0.8, steps),
        "train/approx_entropy": chance.uniform(0.5, 1, steps),
        ERROR: 1 + chance.uniform(1e-6, 1e-5, steps),
        "validation/reward": held_out,
        "validation/reward_stderr": np.array(
            [x and math.sqrt(x * (1 - x) / 256) for x in held_out]
        ),
    }


def dpo(shape, chance):
    steps, _, high = shape
    losses = np.linspace(0.693, 0.693 - high / 2, steps) + chance.normal(0, 0.02, steps)
    return {"train/loss": losses, "train/grad_norm": chance.uniform(1e-3, 3) * np.ones(steps)}


def twin(curves, make, shape, chance):
    """The same run under another layout: rounded otherwise, and for GRPO perhaps parting."""
    copy = {name: values.copy() for name, values in curves.items()}
    for name in ("train/loss", "train/grad_norm"):
        copy[name] *= 1 + chance.normal(0, 1e-5, shape[0])
    if make is grpo and chance.random() < 0.5:
        step = chance.integers(shape[0])
        for name, values in make(shape, chance).items():
            copy[name][step:] = values[step:]
    return copy


def sweep(seed, fault=None, make=None):
    chance = np.random.default_rng(seed)
    make = make or (grpo, dpo)[chance.integers(2)]
    shape = chance.integers(8, 100), chance.uniform(0.1, 0.3), chance.uniform(0.6, 0.9)
    runs = []
    for run_seed in range(chance.integers(1, 4)):
        base = make(shape, chance)
        other = twin(base, make, shape, chance)
        if fault:
            fault(base, other, chance)
        runs += [as_run(curves, tp, run_seed) for tp, curves in enumerate((base, other), start=1)]
    return runs


def as_run(curves, tp_size, seed, state="finished"):
    metrics = {}
    for name, values in curves.items():
        steps = np.arange(len(values)) + name.startswith("train/")
        logged = np.array([value is not None for value in values])
        metrics[name] = Series(steps[logged], values[logged].astype(float))
    config = {"parallelism.tp_size": tp_size, "seed": seed}
    status = {"state": state, "step": len(curves["train/loss"]), "dtype": "float32"}
    varied = {key: str(value) for key, value in config.items()}
    return Run(
        Path(), f"{tp_size}-{seed}", status | {"error_threshold": 1.001}, config, metrics, varied
    )


def result_of(runs):
    return Report(runs, judge(runs), [], []).result


def all_nan(base, other, _):
    for curves in (base, other):
        curves["train/loss"][:] = curves["train/grad_norm"][:] = math.nan


def nan_from_halfway(base, other, _):
    for curves in (base, other):
        half = len(curves["train/loss"]) // 2
        curves["train/loss"][half:] = curves["train/grad_norm"][half:] = math.nan


def no_gradient(base, other, _):
    base["train/grad_norm"][:] = other["train/grad_norm"][:] = 0


def only_rounding_as_gradient(base, other, _):
    for curves in (base, other):
        curves["train/grad_norm"][:], curves["train/flat_groups"][:] = 1e-7, 1


def reward_by_prompt_alone(base, other, _):
    """A length penalty gives a gradient, and the second model samples quite otherwise."""
    for name in ("train/reward", "validation/reward"):
        other[name] = base[name]
    base["train/flat_groups"][:] = other["train/flat_groups"][:] = 1
    other["train/approx_entropy"] += 1


def no_learning_rate(base, other, _):
    base["train/lr"] = other["train/lr"] = np.zeros(len(base["train/loss"]))


def scaled_gradient(base, other, chance):
    for name in base.keys() - {"validation/reward", "validation/reward_stderr"}:
        other[name][0] = base[name][0]
    other["train/grad_norm"] *= chance.choice([0.5, 1.01, 2])


def mismatch(_, other, chance):
    other[ERROR][chance.integers(len(other[ERROR]))] = chance.choice([1.002, 1.5, math.nan])


def rise_and_fall(base, other, chance):
    count = len(base["train/reward"])
    skill = np.interp(np.linspace(0, 1, count), [0, 0.4, 0.6, 0.8, 1], [0, 1, 1, 0, 0])
    base["train/reward"] = other["train/reward"] = chance.binomial(64, skill) / 64
    for curves in (base, other):
        del curves["validation/reward"], curves["validation/reward_stderr"]


def one_learns_nothing(base, other, chance):
    start = base["validation/reward"][0]
    other["train/reward"][1:] = chance.binomial(64, start, len(other["train/reward"]) - 1) / 64
    other["validation/reward"][-1] = chance.binomial(256, start) / 256


def loss_stays(base, other, _):
    """So little is learned that the two stay within the tolerance."""
    base["train/loss"] = np.linspace(0.693, 0.68, len(base["train/loss"]))
    other["train/loss"][:] = 0.693


FAULTS = {
    **dict.fromkeys([all_nan, nan_from_halfway, no_gradient, no_learning_rate, scaled_gradient]),
    **dict.fromkeys([only_rounding_as_gradient, mismatch, rise_and_fall, one_learns_nothing], grpo),
    reward_by_prompt_alone: grpo,
    loss_stays: dpo,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_never_passes(fault):
    passed = [s for s in range(SWEEPS) if result_of(sweep(s, fault, FAULTS[fault])) is Result.PASS]
    assert passed == []


def test_a_sound_sweep_never_fails_and_mostly_passes():
    results = Counter(result_of(sweep(seed)) for seed in range(4 * SWEEPS))
    assert results[Result.FAIL] == 0 and results[Result.PASS] > 0.95 * results.total(), results


@pytest.mark.parametrize("make", [grpo, dpo])
def test_a_failed_seed_leaves_the_comparison_of_the_others(make):
    runs, shape = [], (20, 0.2, 0.8)
    for seed in range(3):
        base, other = (make(shape, np.random.default_rng(seed)) for _ in range(2))
        if make is grpo:
            other["train/reward"][2] += 1 / 64
        if seed == 1:
            other = {name: values[:4] for name, values in other.items()}
        runs += [
            as_run(base, 1, seed),
            as_run(other, 2, seed, "failed" if seed == 1 else "finished"),
        ]
    (compared,) = (verdict for verdict in judge(runs) if " against " in verdict.text)
    assert compared.result is Result.PASS and compared.text.endswith("ended early: seed 1.")
    assert result_of(runs) is Result.FAIL


def test_a_skipped_update_is_reported():
    curves = dpo((40, 0, 0.8), np.random.default_rng(0))
    curves["train/loss"][7] = math.nan
    (warning,) = judge([as_run(curves, 1, 0)])
    assert (warning.result, "1 update was skipped in 40" in warning.text) == (Result.WARN, True)
