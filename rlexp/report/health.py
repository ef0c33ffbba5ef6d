"""Checks whether each run trained at all, and whether its reward collapsed."""

import math
from collections.abc import Iterator

import numpy as np

from rlexp.report.findings import Result, Verdict
from rlexp.report.runs import Run

_ROUNDING = 1e-4  # A KL penalty's gradient at the reference's own weights is below this.
_MANY_SKIPPED = 0.1  # of the steps
_LEAST_NOISE = 0.06  # A sparse reward is mostly 0, which would make its noise look like none.


def judge_updates(run: Run) -> Iterator[Verdict]:
    _, losses, norms = run.series("train/loss").beside(run.series("train/grad_norm"))
    if not len(norms):
        return
    broken = int((~np.isfinite(losses + norms)).sum())
    skipped = int(run.series("train/skipped_updates").values.max(initial=broken))
    if broken == len(norms):
        text = f"the loss or the gradient was not finite in any of its {broken} steps."
        yield Verdict(Result.FAIL, f"{run.name}: {text} Those updates were skipped.")
        return
    if skipped:
        text = (
            f"{skipped} update{'s were' if skipped > 1 else ' was'} skipped in {len(norms)} steps"
        )
        yield Verdict(
            Result.WARN,
            f"{run.name}: {text}, for a loss or gradient that was not finite.",
            casts_doubt=skipped > _MANY_SKIPPED * len(norms),
        )
    if not len(steps_with_gradient(run)):
        why = ", since rewards never varied within a group" if is_flat(run) else ""
        text = f"every gradient was zero{why}. Nothing was trained, so no fault could have shown."
        yield Verdict(Result.UNSURE, f"{run.name}: {text}")


def judge_evidence(run: Run) -> Iterator[Verdict]:
    """Doubts a run whose log has gaps, or whose tools never worked."""
    steps = run.status["step"]
    logged = max(
        (len(s) for name, s in run.metrics.items() if name.startswith("train/")), default=0
    )
    if logged < steps:
        text = f"its log has only {logged} of its {steps} steps, so nothing is known of the others."
        yield Verdict(Result.UNSURE, f"{run.name}: {text}")
    for split in ("train", "validation"):
        calls, errors = (
            run.series(f"{split}/tool_{kind}").values.sum() for kind in ("calls", "errors")
        )
        if calls and errors == calls:
            text = "every tool call failed. The samples show what the model was told."
            yield Verdict(Result.WARN, f"{run.name}: {text}", casts_doubt=True)
        if calls:
            break


def is_flat(run: Run) -> bool:
    """Says whether rewards were equal within every group of every step."""
    flat = run.series("train/flat_groups")
    return bool(flat) and bool((flat.values == 1).all())


def steps_with_gradient(run: Run) -> np.ndarray:
    norms, flat = run.series("train/grad_norm"), run.series("train/flat_groups")
    floor = np.where(np.isin(norms.steps, flat.steps[flat.values == 1]), _ROUNDING, 0)
    return norms.steps[np.isfinite(norms.values) & (norms.values > floor)]


def has_moved(run: Run) -> bool:
    """Says whether any step changed the weights."""
    rates = run.series("train/lr")
    return bool(np.setdiff1d(steps_with_gradient(run), rates.steps[rates.values == 0]).size)


def find_collapse(run: Run) -> str | None:
    """Describes a reward that has lost more than half of its best level, beyond the noise."""
    changed = [change.step for change in run.changes if change.name in ("reward", "held_out")]
    run = run.between(max(changed, default=0), math.inf)
    held_out, training = run.series("validation/reward"), run.series("train/reward")
    errors = run.series("validation/reward_stderr").values
    if len(held_out) > 1 and len(errors):
        margin = 3 * math.sqrt(2) * float(errors.mean())
        if fall := _fall(held_out.steps, held_out.values, margin):
            return f"held-out reward collapsed, {fall}"
    if len(training) < 3:
        return None
    rewards, width = training.values, min(max(len(training) // 6, 1), 10)
    smooth = np.convolve(rewards, np.ones(width) / width, "valid")
    # Second differences have no trend, and their median passes over the collapse itself. For
    # normal noise it is 1.65 standard deviations.
    noise = max(np.median(abs(np.diff(rewards, 2))) / 1.65, _LEAST_NOISE * max(np.ptp(smooth), 1))
    margin = (3 + math.log(len(smooth)) / 3) * noise * math.sqrt(2 / width)
    fall = _fall(training.steps[width - 1 :], smooth, margin)
    return fall and f"reward collapsed, {fall}"


def _fall(steps: np.ndarray, values: np.ndarray, margin: float) -> str | None:
    best = int(values.argmax())
    peak, last, floor = values[best], values[-1], min(0, values[0])
    if peak - last > max(margin, (peak - floor) / 2) and peak - floor > margin:
        return f"from {peak:.3f} at step {steps[best]} to {last:.3f}"
    return None
