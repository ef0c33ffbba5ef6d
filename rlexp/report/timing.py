"""Where a step's time goes, and whether the trainer or the generator waits for the other."""

from collections.abc import Iterator

import numpy as np

from rlexp.report.findings import Result, Verdict
from rlexp.report.runs import Run

_PHASES = ("refit", "generate", "reward", "reference", "teacher", "train", "probe", "copy", "wait")
_SIDES = ("trainer", "generator")
_BALANCED = 0.15  # of a step. A smaller difference in idle time is not worth a device.
_MORE = {
    "trainer": "Give the trainer more devices (parallelism.world_size), or the generator fewer.",
    "generator": "Give the generator more devices (backend.replicas), or the trainer fewer.",
}


def phase_seconds(run: Run) -> dict[str, float]:
    """Returns the mean seconds of what follows one another in a step, and of nothing beside it."""
    phases = {name: _mean(run, name) for name in _PHASES if run.series(f"timing/{name}")}
    beside: tuple[str, ...] = ()
    if "wait" in phases and not run.config.get("backend.colocated"):
        beside = "generate", "reward"
    elif "wait" in phases and run.config.get("algorithm.max_rollouts") == 1:
        beside = ("reward",)
    return {name: seconds for name, seconds in phases.items() if name not in beside}


def idle_shares(run: Run) -> dict[str, float]:
    """Returns the share of a typical step for which each side is idle, if each has its devices.

    It is the median, since one side starts alone, and goes on alone before each evaluation.
    """
    shares = {}
    for side in _SIDES:
        _, idle, whole = run.series(f"timing/{side}_idle").beside(run.series("timing/step"))
        if len(idle):
            shares[side] = float(np.median(np.nan_to_num(idle / whole)).clip(0, 1))
    return shares


def judge_balance(run: Run) -> Iterator[Verdict]:
    if len(idle := idle_shares(run)) == len(_SIDES):
        figures = (
            f"the trainer is idle for {idle['trainer']:.0%} of a step, and the generator for "
            f"{idle['generator']:.0%}."
        )
        yield Verdict(Result.NOTE, f"{run.name}: {figures} {_advice(run, idle)}")


def _advice(run: Run, idle: dict[str, float]) -> str:
    if not run.config.get("train.staleness"):
        return "They take turns, and train.staleness=1 would overlap them."
    busier = min(idle, key=lambda side: idle[side])
    reward = _mean(run, "reward") / _mean(run, "step")
    if idle[busier] > _BALANCED and reward > _BALANCED:
        text = f"Both wait for the reward, which takes {reward:.0%} of a step"
        return f"{text}. Make it faster, as with dataset.reward_workers, before adding devices."
    if idle[busier] > _BALANCED and run.series("train/turns"):
        return "Both wait for the environment, so more devices would not help."
    if max(idle.values()) - idle[busier] < _BALANCED:
        return "The two sides are in balance."
    return _MORE[busier]


def _mean(run: Run, phase: str) -> float:
    values = run.series(f"timing/{phase}").values
    return float(np.nan_to_num(values).mean()) if len(values) else 0
