"""The time per phase, each side's idle time, and the advice that follows."""

import pytest

from rlexp.report.runs import read_runs
from rlexp.report.timing import judge_balance, phase_seconds
from tests.report.recorded import record


def timed(folder, staleness=1, colocated=False, more=None, **seconds):
    """Its steps take 2 seconds."""
    metrics = {f"timing/{name}": value for name, value in seconds.items()} | (more or {})
    settings = {"train__staleness": staleness, "backend__colocated": colocated}
    record(folder / "1", more=metrics, algorithm__max_rollouts=1, **settings)
    return read_runs([folder / "1"])[0]


@pytest.mark.parametrize(
    ("trainer", "generator", "settings", "advice"),
    [
        (1.0, 0.1, {}, "Give the generator more devices"),
        (0.1, 1.0, {}, "Give the trainer more devices"),
        (0.1, 0.2, {}, "in balance"),
        (1.0, 0.6, {"reward": 1.8}, "Both wait for the reward, which takes 90% of a step"),
        (1.0, 0.6, {"more": {"train/turns": 3}}, "Both wait for the environment"),
        (1.5, 0.5, {"staleness": 0}, "train.staleness=1 would overlap them"),
    ],
)
def test_the_advice_follows_who_waits(tmp_path, trainer, generator, settings, advice):
    run = timed(tmp_path, trainer_idle=trainer, generator_idle=generator, **settings)
    (verdict,) = judge_balance(run)
    shares = f"idle for {trainer / 2:.0%} of a step, and the generator for {generator / 2:.0%}."
    assert shares in verdict.text and advice in verdict.text


@pytest.mark.parametrize(
    ("colocated", "phases"), [(False, {"train", "wait"}), (True, {"generate", "train", "wait"})]
)
def test_what_runs_beside_the_trainer_is_no_phase_of_its_step(tmp_path, colocated, phases):
    run = timed(tmp_path, colocated=colocated, wait=0.2, reward=1)
    assert phase_seconds(run).keys() == phases
    assert not list(judge_balance(run))
