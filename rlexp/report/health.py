"""Checks whether each run trained at all, and whether its reward collapsed or was hacked."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rlexp.config.mix import benchmark_entry
from rlexp.report.evaluations import scores_at
from rlexp.report.findings import Result, Verdict
from rlexp.report.history import settings_of
from rlexp.report.runs import Run
from rlexp.report.statistics import Scores, difference
from rlexp.tracking.scores import RANKED, comparable_from, held_out_names, sign_of, split_metric

_ROUNDING = 1e-4  # A KL penalty's gradient at the reference's own weights is below this.
_RARELY = 0.005  # the chance that noise alone raises a doubt about a run's parts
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
    """Doubts a run whose log has gaps, or whose tools never worked. Counts its agent's faults."""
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
    faults = (run.series(f"{split}/agent_faults").values.sum() for split in ("train", "validation"))
    if count := int(sum(faults)):
        text = f"the agent raised, hung or never called in {count:,} episode{'s' * (count > 1)}"
        yield Verdict(Result.WARN, f"{run.name}: {text}. The samples say how.")


def judge_parts(run: Run) -> Iterator[Verdict]:
    """Doubts a run in which a part of the reward, a source or a benchmark got clearly worse.

    The policy may be raising one part at the others' cost, which the sum would hide.
    """
    run = run.between(comparable_from(run.stretches)[-1], math.inf)
    total, watched = run.series("validation/reward"), _watched_metrics(run)
    for metric in watched:
        if fall := _held_out_fall(run, metric, _RARELY / len(watched)):
            text = f"{run.name}: held-out {metric} {fall}"
            if total and total.values[-1] > total.values[0]:
                text += (
                    f", while the reward rose from {total.values[0]:.3f} to {total.values[-1]:.3f}"
                    ". The policy may be hacking the reward, so read its samples"
                )
            yield Verdict(Result.WARN, f"{text}.", casts_doubt=True)


def _watched_metrics(run: Run) -> list[str]:
    """Leaves out the parts that may well fall: a length's, and those that are subtracted."""
    settings = repr(
        [run.config.get(k) for k in ("dataset.reward", "dataset.mix", "eval.benchmarks")]
    )
    subtracted = re.findall(r"-[\d.]+(?:e-?\d+)?\s*\*([^+']+)", settings)
    spared = {
        "length",
        *(re.sub(r"@[0-9a-f]{8}$|.*[:/]", "", t.strip()).replace("@", "_") for t in subtracted),
    }
    watched = []
    for section, names in itertools.groupby(
        sorted(map(split_metric, held_out_names(run.metrics))), lambda pair: pair[0]
    ):
        logged = [name for _, name in names]
        parts = [name for name in logged if re.fullmatch("reward/[^/]+", name)]
        whole = [name for name in RANKED if name in logged][:1] if section else []
        kept = (part for part in parts if len(parts) > 1 and part[len("reward/") :] not in spared)
        watched += [section + name for name in (*whole, *kept)]
    return watched


def _held_out_fall(run: Run, metric: str, alpha: float) -> str | None:
    """Describes an end that is a tenth worse than the start, or half of the best, beyond noise."""
    series, sign, (section, _) = (
        run.series(f"validation/{metric}"),
        sign_of(metric),
        split_metric(metric),
    )
    if is_benchmark := section.startswith("benchmark/"):
        series = series.between(_benchmark_since(run, section), math.inf)
    if len(series) < 2:
        return None
    for index, share in ((0, 0.1), (int((sign * series.values).argmax()), 0.5)):
        before, last = series.values[[index, -1]]
        if not sign * (before - last) > share * abs(before):
            continue
        sides = [scores_at(run, metric, int(step)) for step in series.steps[[index, -1]]]
        if is_benchmark and not np.array_equal(
            np.asarray(sides[0].keys), np.asarray(sides[1].keys)
        ):
            continue  # Its file was edited before a resume.
        sides = [replace(each, error=each.error or _rough_error(run, each)) for each in sides]
        if replace(difference(sides[:1], sides[1:]), alpha=alpha).excludes_zero:
            verb = "fell" if sign > 0 else "rose"
            return f"{verb} from {before:.3f} at step {series.steps[index]} to {last:.3f}"
    return None


def _benchmark_since(run: Run, section: str) -> int:
    """Returns the first step from which a benchmark has had its present settings."""
    entries = [benchmark_entry(settings_of(each, absolute=True), section) for each in run.stretches]
    changes = zip(run.stretches[1:], itertools.pairwise(entries), strict=True)
    return max((each.first_step for each, (old, new) in changes if old != new), default=0)


def _rough_error(run: Run, scores: Scores) -> float | None:
    """Bounds a share's standard error, for an older run that logged only a part's mean."""
    if not (0 <= scores.value <= 1 and (count := run.status.get("rows", {}).get("held_out"))):
        return max(run.series("validation/reward_stderr").values, default=None)
    return math.sqrt((scores.value * (1 - scores.value) + 1 / count) / count)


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
