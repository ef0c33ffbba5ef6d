"""Judges whether runs that differ only in their layout trained the same."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean, stdev

import numpy as np

from rlexp.report.bits import compare_bits
from rlexp.report.findings import (
    Finding,
    Result,
    Verdict,
    final_score,
    final_scores,
    first_score,
    grouped,
    intent,
    layout_of,
    seed_of,
    title,
)
from rlexp.report.health import find_collapse, has_moved, is_flat
from rlexp.report.history import FINGERPRINTS, settings_of
from rlexp.report.naming import meant_settings
from rlexp.report.runs import Run
from rlexp.report.statistics import difference

# How far apart two layouts may be: on the same weights, and after rounding has compounded.
_TOLERANCE = {"float32": (1e-3, 0.02), "bfloat16": (0.05, 0.2)}
# Figures that are all equal only if two steps sampled the same tokens.
_SAMPLE_TRACES = ("reward", "mean_gen_tokens_per_sample", "approx_entropy")


def judge_layouts(runs: Sequence[Run]) -> Iterator[Verdict]:
    """Compares each layout, over all its seeds, with the first layout."""
    runs = list(filter(_has_results, runs))
    for alike in grouped(runs, intent):
        base, *others = _by_layout(alike)
        for other in others:
            if finding := _judge(base, other):
                yield Verdict(finding[0], f"{title(other)} against {title(base)}: {finding[1]}")
    yield from _incomparable(runs)


def _judge(base: Sequence[Run], other: Sequence[Run]) -> Finding | None:
    """Compares two layouts. A seed that ended early is left out, unless the comparison fails."""
    finding, runs = _compare(base, other), (*base, *other)
    furthest = max(run.status["step"] for run in runs)
    behind = {seed_of(run) for run in runs if run.status["step"] < furthest}
    base, other = ([run for run in side if seed_of(run) not in behind] for side in (base, other))
    if not (behind and base and other) or (finding and finding[0] is Result.FAIL):
        return finding
    seeds = ", ".join(sorted(map(str, behind)))
    rest = _compare(base, other)
    return rest and (rest[0], f"{rest[1]} Left out, as a run ended early: seed {seeds}.")


def _compare(base: Sequence[Run], other: Sequence[Run]) -> Finding | None:
    if not base[0].series("train/loss"):
        return compare_bits(_pairs(base, other)) or _scores(base, other)
    compare = _sampled if base[0].series(f"train/{_score_name(base[0])}") else _all_losses
    finding = compare_bits(_pairs(base, other)) or compare(base, other)
    if not finding or finding[0] is not Result.PASS:
        return finding
    if not all(any(map(has_moved, side)) for side in (base, other)):
        return Result.UNSURE, "no update changed the weights, so the runs could not have differed."
    for a, b in _pairs(base, other):  # An older run was resumed with no record of what changed.
        steps, ours, theirs = a.series("train/lr").beside(b.series("train/lr"))
        if len(apart := steps[~np.isclose(ours, theirs, atol=0)]):
            return Result.UNSURE, f"they ran step {apart[0]} at different learning rates."
    return finding


def _incomparable(runs: Sequence[Run]) -> Iterator[Verdict]:
    """Reports layouts that share their first or last settings, but cannot be compared."""
    by_start = [g for g in grouped(runs, _first_settings) if any(run.changes for run in g)]
    by_end = grouped(runs, lambda run: meant_settings(run.config))
    texts = {}
    for kinds in (grouped(group, intent) for group in by_start + by_end):
        first, *others = sorted(kinds, key=lambda kind: -len(grouped(kind, layout_of)))
        compared = {
            layout_of(r) for kind in kinds if len(grouped(kind, layout_of)) > 1 for r in kind
        }
        for kind in others:
            if layout_of(kind[0]) not in {*compared, layout_of(first[0])}:
                names, cause = (
                    f"{title(kind)} against {title(first)}",
                    _difference(first[0], kind[0]),
                )
                texts[kind[0]] = f"{names}: they are different trainings, as {cause}."
    return (Verdict(Result.UNSURE, text) for text in texts.values())


def _first_settings(run: Run) -> str:
    first = settings_of(run.stretches[0], absolute=True) if run.stretches else run.config
    return meant_settings(first, "train.steps", "train.epochs")


def _difference(a: Run, b: Run) -> str:
    if a.changes != b.changes:
        change = next(c for c in (*a.changes, *b.changes) if (c in a.changes) != (c in b.changes))
        return f"only one was resumed at step {change.step} with {change}"
    names = [n for k, n in FINGERPRINTS.items() if a.fingerprints.get(k) != b.fingerprints.get(k)]
    return f"they differ in their {' and '.join(names) or 'dtype or later settings'}"


def _has_results(run: Run) -> bool:
    return bool(
        run.series(f"validation/{_score_name(run)}" if run.only_evaluates else "train/loss")
    )


def _score_name(run: Run) -> str:
    """Names the figure that a run's samples are judged by."""
    return "teacher_kl" if run.usual_metric == "teacher_kl" else "reward"


def _scores(base: Sequence[Run], other: Sequence[Run]) -> Finding:
    for a, b in _pairs(base, other) or [(base[0], other[0])]:
        if fault := _gap_before_training(a, b):
            return Result.FAIL, fault
    ours, theirs = (final_score(side, _score_name(base[0])) for side in (base, other))
    text = f"the same weights score {theirs} and {ours}"
    # A broken layout scores about 0, so the check has power only where that would have stood out.
    equal = ours.value == theirs.value and 0 < ours.margin < math.inf
    if equal or min(abs(ours.value), abs(theirs.value)) > 1.5 * max(ours.margin, theirs.margin):
        return Result.PASS, f"{text}."
    return Result.UNSURE, f"{text}, which a broken layout could have scored too."


def tolerances(run: Run) -> tuple[float, float]:
    """Returns the tolerances for the first step and for later ones.

    The later one is that of the coarsest dtype so far, since its rounding stays in the weights.
    """
    dtypes = [each.dtype for each in run.stretches if each.dtype] or [run.status["dtype"]]
    return _TOLERANCE[dtypes[0]][0], max(_TOLERANCE[dtype][1] for dtype in dtypes)


def _by_layout(runs: Sequence[Run]) -> list[list[Run]]:
    """Groups runs by layout. A repeat of a layout and seed goes in a further group."""
    turns = {
        run: turn
        for same in grouped(runs, lambda r: (layout_of(r), seed_of(r)))
        for turn, run in enumerate(same)
    }
    return grouped(runs, lambda run: (layout_of(run), turns[run]))


def _pairs(base: Sequence[Run], other: Sequence[Run]) -> list[tuple[Run, Run]]:
    return [(a, b) for a in base for b in other if seed_of(a) == seed_of(b)]


def _sampled(base: Sequence[Run], other: Sequence[Run]) -> Finding:
    """Compares scores. A late gap alone is no fault, as one different token makes runs diverge."""
    pairs, name = _pairs(base, other), _score_name(base[0])
    for a, b in pairs:
        if fault := _gap_before_training(a, b) or _first_gradient_gap(a, b):
            return Result.FAIL, fault
    parted = min((step for pair in pairs for step in _divergence_steps(*pair)), default=None)
    if pairs and parted is None:
        steps = min(len(run.series(f"train/{name}")) for pair in pairs for run in pair)
        if all(is_flat(a) and not _same_samples(a, b) for a, b in pairs):
            text = "rewards never varied within a group, so they say nothing about the samples"
            return Result.UNSURE, f"{text}, which differ."
        seeds = f", for each of {len(pairs)} seeds" if len(pairs) > 1 else ""
        return Result.PASS, f"the same {name} at each of {steps} steps{seeds}."
    subject = "their KLs" if base[0].series("train/teacher_kl") else "rewards"
    start = f"{subject} part at step {parted}; " if pairs else ""
    if len({run.series(f"train/{name}").steps[-1] for run in (*base, *other)}) > 1:
        return Result.UNSURE, f"{start}the runs have not all come equally far."
    result, text = _final_scores(base, other, pairs)
    return result, start + text


def _same_samples(a: Run, b: Run) -> bool:
    traces = (a.series(f"train/{n}").beside(b.series(f"train/{n}")) for n in _SAMPLE_TRACES)
    return all(np.allclose(ours, theirs, rtol=1e-4) for _, ours, theirs in traces)


def _final_scores(
    base: Sequence[Run], other: Sequence[Run], pairs: Sequence[tuple[Run, Run]]
) -> Finding:
    name = _score_name(base[0])
    score = partial(final_score, metric=name)
    ours, theirs = score(base), score(other)
    text, seeded = (
        f"{name} ends at {theirs.value:.3f} against {ours.value:.3f}",
        min(len(base), len(other)) > 1,
    )
    matched = pairs or list(zip(base, other, strict=False))
    sides = ([final_scores(pair[side], name) for pair in matched] for side in (1, 0))
    gap = difference(*sides, trained_alike=True)
    text += f", a gap of {gap}"
    if len(pairs) > 1:
        text += f" over {len(pairs)} paired seeds"
    start = fmean(first_score(run, name) for run in (*base, *other))
    low, high = sorted((ours.value, theirs.value))
    if low < start - gap.margin and high > start + gap.margin:
        return Result.FAIL, f"{text}. From {start:.3f}, one learned and the other collapsed."
    if seeded:
        spread = max(stdev(score([run]).value for run in side) for side in (base, other))
        text += f"; seeds spread by {spread:.3f}"
        if gap.excludes_zero and abs(gap.value) > 2 * spread:
            return Result.FAIL, f"{text}. Chance does not explain that."
    if any(map(find_collapse, (*base, *other))):
        return Result.UNSURE, f"{text}. After a collapse, equal rewards show nothing."
    # Agreement counts only if the runs could have shown a loss of half of what training gained.
    if abs(gap.value) + gap.margin < max(abs(high - start), abs(low - start)) / 2 and (
        seeded or not gap.excludes_zero
    ):
        return Result.PASS, f"{text}. That is small beside the change from {start:.3f}."
    more = "more seeds" if seeded else "seeds too (seed=0,1,2)"
    return Result.UNSURE, f"{text}. From {start:.3f}, that is too noisy to tell: sweep {more}."


def _divergence_steps(a: Run, b: Run) -> Iterator[int]:
    for split, name in itertools.product(("train", "validation"), ("reward", "teacher_kl")):
        rounding = tolerances(a)[0] if name == "teacher_kl" or a.has_reward_model else 0
        steps, ours, theirs = a.series(f"{split}/{name}").beside(b.series(f"{split}/{name}"))
        yield from steps[~np.isclose(ours, theirs, rtol=rounding, atol=0)][:1].tolist()


def _gap_before_training(a: Run, b: Run) -> str | None:
    name = _score_name(a)
    first, second = (
        [run.series(f"validation/{each}").at(0) for each in (name, f"{name}_stderr")]
        for run in (a, b)
    )
    if None in (*first, *second):
        return None
    (ours, our_error), (theirs, their_error) = np.array([first, second])
    # Three standard errors, since another generator draws other samples.
    if abs(ours - theirs) > 3 * math.hypot(our_error, their_error):
        figures = f"{theirs:.3f} against {ours:.3f}"
        return f"held-out {name} is {figures} before any training, on the same weights."
    return None


def _first_gradient_gap(base: Run, other: Run) -> str | None:
    """Describes a gap in gradient norm while both runs had the same samples and weights."""
    tolerance = tolerances(base)[0]
    norms = base.series("train/grad_norm").beside(other.series("train/grad_norm"))
    for step, a, b in zip(*norms, strict=True):
        for name in _SAMPLE_TRACES:
            ours, theirs = (run.series(f"train/{name}").at(step) or 0 for run in (base, other))
            if not math.isclose(ours, theirs, rel_tol=1e-4):
                return None
        if math.isnan(a) and math.isnan(b):  # both skipped the update
            continue
        if not math.isclose(a, b, rel_tol=tolerance):
            return (
                f"the same samples give a gradient norm of {b:.4f} against {a:.4f} at step {step}."
            )
        if a:  # the weights have moved
            break
    return None


def _all_losses(base: Sequence[Run], other: Sequence[Run]) -> Finding | None:
    findings = [_losses(*pair) for pair in _pairs(base, other)]
    return min(findings, key=lambda finding: list(Result).index(finding[0]), default=None)


def _losses(base: Run, other: Run) -> Finding:
    """Compares losses step by step. Without sampling, both layouts see the same batches."""
    first, later = tolerances(base)
    steps, ours, theirs = base.series("train/loss").beside(other.series("train/loss"))
    compared = ~(np.isnan(ours) & np.isnan(theirs))  # Where both skipped, nothing is known.
    steps, ours, theirs = steps[compared], ours[compared], theirs[compared]
    gaps = abs(ours - theirs) / np.maximum(1, abs(ours))
    for step, a, b, gap in zip(steps, ours, theirs, gaps, strict=True):
        if not gap <= (tolerance := first if step == 1 else later):
            figures = f"{b:.4f} against {a:.4f} at step {step}"
            return Result.FAIL, f"train/loss is {figures}, more than {tolerance} apart."
    # Only the first is compared, since later norms swing with the smallest change in the weights.
    if fault := _first_gradient_gap(base, other):
        return Result.FAIL, fault
    if not len(steps):
        return Result.UNSURE, "no step has a finite loss to compare."
    text = f"the same loss at each of {len(steps)} steps, to {gaps.max():.1e}"
    if len(steps) > 1 and not abs(ours - theirs).max() < np.ptp(ours) / 2:
        return Result.UNSURE, f"{text}. But the loss itself moved by only {np.ptp(ours):.1e}."
    return Result.PASS, f"{text}."
