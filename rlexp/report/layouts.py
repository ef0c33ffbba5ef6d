"""Did layouts that should agree train the same?"""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev

import numpy as np

from rlexp.report.bits import compare_bits
from rlexp.report.findings import (
    Estimate,
    Finding,
    Result,
    Verdict,
    final_score,
    first_score,
    grouped,
    intent,
    title,
)
from rlexp.report.runs import LAYOUT, Run

# How far apart two layouts may be: on the same weights, and after rounding has compounded.
_TOLERANCE = {"float32": (1e-3, 0.02), "bfloat16": (0.05, 0.2)}
# Figures that are all equal only if two steps sampled the same tokens.
_SAMPLE_TRACES = ("reward", "mean_gen_tokens_per_sample", "approx_entropy")


def judge_layouts(runs: Sequence[Run]) -> Iterator[Verdict]:
    """Each layout, with all its seeds, against the first."""
    for alike in grouped(filter(_has_results, runs), intent):
        base, *others = _by_layout(alike)
        for other in others:
            compare = _rewards if base[0].series("train/reward") else _all_losses
            if not base[0].series("train/loss"):
                compare = _scores
            if finding := compare_bits(_pairs(base, other)) or compare(base, other):
                yield Verdict(finding[0], f"{title(other)} against {title(base)}: {finding[1]}")


def _has_results(run: Run) -> bool:
    only_scored = run.config.get("train.steps") == 0
    return bool(run.series("validation/reward" if only_scored else "train/loss"))


def _scores(base: Sequence[Run], other: Sequence[Run]) -> Finding:
    if fault := _gap_before_training(base[0], other[0]):
        return Result.FAIL, fault
    return Result.PASS, f"the same weights score {final_score(other)} and {final_score(base)}."


def _by_layout(runs: Sequence[Run]) -> list[list[Run]]:
    """A seed that comes again under one layout starts another group, to be compared as well."""
    turns = {
        run: turn
        for same in grouped(runs, lambda r: (_layout(r), _seed(r)))
        for turn, run in enumerate(same)
    }
    return grouped(runs, lambda run: (_layout(run), turns[run]))


def _layout(run: Run) -> str:
    return repr(sorted(item for item in run.config.items() if item[0].startswith(LAYOUT)))


def _seed(run: Run) -> int | None:
    return run.config.get("seed")


def _pairs(base: Sequence[Run], other: Sequence[Run]) -> list[tuple[Run, Run]]:
    return [(a, b) for a in base for b in other if _seed(a) == _seed(b)]


def _rewards(base: Sequence[Run], other: Sequence[Run]) -> Finding:
    """One token drawn differently sends two sound runs apart, so a late gap alone is no fault."""
    pairs = _pairs(base, other)
    for a, b in pairs:
        if fault := _gap_before_training(a, b) or _first_gradient_gap(a, b):
            return Result.FAIL, fault
    parted = min((step for pair in pairs for step in _partings(*pair)), default=None)
    if pairs and parted is None:
        steps = min(len(run.series("train/reward")) for pair in pairs for run in pair)
        if not any(
            np.ptp(a.series("train/reward").values) or a.series("train/grad_norm").values.any()
            for a, _ in pairs
        ):
            return Result.UNSURE, "reward never varied, so the runs could not have differed."
        seeds = f", for each of {len(pairs)} seeds" * (len(pairs) > 1)
        return Result.PASS, f"the same reward at each of {steps} steps{seeds}."
    start = f"rewards part at step {parted}; " * bool(pairs)
    if len({run.series("train/reward").steps[-1] for run in (*base, *other)}) > 1:
        return Result.UNSURE, f"{start}the runs have not all come equally far."
    result, text = _final_rewards(base, other, pairs)
    return result, start + text


def _final_rewards(
    base: Sequence[Run], other: Sequence[Run], pairs: Sequence[tuple[Run, Run]]
) -> Finding:
    ours, theirs = final_score(base), final_score(other)
    text, seeded = (
        f"reward ends at {theirs.value:.3f} against {ours.value:.3f}",
        min(len(base), len(other)) > 1,
    )
    gap = theirs - ours
    if len(pairs) > 1:
        gap = Estimate.over_seeds([final_score([b]) - final_score([a]) for a, b in pairs])
    text += f", a gap of {gap}" + f" over {len(pairs)} paired seeds" * (len(pairs) > 1)
    start = fmean(map(first_score, (*base, *other)))
    low, high = sorted((ours.value, theirs.value))
    if low < start - gap.margin and high > start + gap.margin:
        return Result.FAIL, f"{text}. From {start:.3f}, one learned and the other collapsed."
    if seeded:
        spread = max(stdev(final_score([run]).value for run in side) for side in (base, other))
        text += f"; seeds spread by {spread:.3f}"
        if gap.excludes_zero and abs(gap.value) > 2 * spread:
            return Result.FAIL, f"{text}. Chance does not explain that."
    # Agreement counts only if the runs could have shown a loss of half of what training gained.
    if abs(gap.value) + gap.margin < max(abs(high - start), abs(low - start)) / 2 and (
        seeded or not gap.excludes_zero
    ):
        return Result.PASS, f"{text}. That is small beside the change from {start:.3f}."
    more = "more seeds" if seeded else "seeds too (seed=0,1,2)"
    return Result.UNSURE, f"{text}. From {start:.3f}, that is too noisy to tell: sweep {more}."


def _partings(a: Run, b: Run) -> Iterator[int]:
    for metric in ("train/reward", "validation/reward"):
        steps, ours, theirs = a.series(metric).beside(b.series(metric))
        yield from steps[ours != theirs][:1].tolist()


def _gap_before_training(a: Run, b: Run) -> str | None:
    first, second = (
        [run.series(f"validation/{name}").at(0) for name in ("reward", "reward_stderr")]
        for run in (a, b)
    )
    if None in (*first, *second):
        return None
    (ours, our_error), (theirs, their_error) = np.array([first, second])
    # Three standard errors, since another generator draws other samples.
    if abs(ours - theirs) > 3 * math.hypot(our_error, their_error):
        figures = f"{theirs:.3f} against {ours:.3f}"
        return f"held-out reward is {figures} before any training, on the same weights."
    return None


def _first_gradient_gap(base: Run, other: Run) -> str | None:
    """The same samples on the same weights must give the same gradient."""
    tolerance = _TOLERANCE[base.status["dtype"]][0]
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
    return max(findings, key=lambda finding: finding[0] is Result.FAIL, default=None)


def _losses(base: Run, other: Run) -> Finding:
    """Without sampling, two layouts see the same batches and should have the same losses."""
    first, later = _TOLERANCE[base.status["dtype"]]
    gaps = []
    # After the first step the norm swings with the smallest change in the weights.
    for metric, count in (("train/loss", None), ("train/grad_norm", 1)):
        shared = base.series(metric).beside(other.series(metric))
        for step, a, b in zip(*(column[:count] for column in shared), strict=True):
            gaps.append(0 if math.isnan(a) and math.isnan(b) else abs(a - b) / max(1, abs(a)))
            if not gaps[-1] <= (tolerance := first if step == 1 else later):
                figures = f"{b:.4f} against {a:.4f} at step {step}"
                return Result.FAIL, f"{metric} is {figures}, more than {tolerance} apart."
    return Result.PASS, f"the same loss at each of {len(gaps) - 1} steps, to {max(gaps):.1e}."
