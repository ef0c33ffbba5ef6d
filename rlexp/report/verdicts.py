"""What the runs show, in plain words and with the numbers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from rlexp.report.runs import ERROR, Run

# Settings that change how the work is done, and must not change what is learned.
_LAYOUT = (
    "parallelism.",
    "backend.",
    "cluster.",
    "checkpoint.",
    "logger.",
    "train.micro_batch_tokens",
    "train.activation_checkpointing",
)
# How far apart two layouts may be: on the same weights, and after rounding has compounded.
_TOLERANCE = {"float32": (1e-3, 0.02), "bfloat16": (0.05, 0.2)}

# Figures that are all equal only if two steps sampled the same tokens.
_SAMPLE_TRACES = ("reward", "mean_gen_tokens_per_sample", "approx_entropy")


class Result(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    UNSURE = "cannot tell"


@dataclass(frozen=True)
class Verdict:
    result: Result
    text: str


def judge(runs: Sequence[Run]) -> list[Verdict]:
    verdicts = [_unfinished(run) for run in runs if run.state != "finished"]
    verdicts += [_mismatch(run) for run in runs if run.series(ERROR)]
    for base, other in _layout_pairs(runs):
        compare = _rewards if base.series("train/reward") else _losses
        result, text = compare(base, other)
        verdicts.append(Verdict(result, f"{other.name} against {base.name}: {text}"))
    return verdicts


def _unfinished(run: Run) -> Verdict:
    if run.state == "failed":
        cause = run.status.get("error")
        return Verdict(Result.FAIL, f"{run.name} failed after step {run.status['step']}: {cause}")
    return Verdict(Result.UNSURE, f"{run.name} is {run.state}, at step {run.status['step']}.")


def _mismatch(run: Run) -> Verdict:
    assert run.worst_error is not None
    (step, worst), threshold = run.worst_error, run.status["error_threshold"]
    if worst <= threshold:
        text = f"agree. token_mult_prob_error is at most {worst:.6f}, within {threshold}."
    else:
        text = f"disagree. token_mult_prob_error is {worst:.6f} at step {step}, past {threshold}."
    result = Result.PASS if worst <= threshold else Result.FAIL
    return Verdict(result, f"{run.name}: generator and trainer {text}")


def _layout_pairs(runs: Sequence[Run]) -> Iterator[tuple[Run, Run]]:
    """Each run with the first one that should have trained the same."""
    firsts: dict[str, Run] = {}
    for run in runs:
        if run.series("train/loss"):
            meant = sorted(item for item in run.config.items() if not item[0].startswith(_LAYOUT))
            base = firsts.setdefault(repr((meant, run.status.get("dtype"))), run)
            if base is not run:
                yield base, run


def _shared(base: Run, other: Run, metric: str) -> dict[int, tuple[float, float]]:
    theirs = other.series(metric)
    return {step: (v, theirs[step]) for step, v in base.series(metric).items() if step in theirs}


def _rewards(base: Run, other: Run) -> tuple[Result, str]:
    """One token drawn differently sends two sound runs apart, so a late gap alone is no fault."""
    train, held_out = (_shared(base, other, f"{part}/reward") for part in ("train", "validation"))
    errors = _shared(base, other, "validation/reward_stderr")
    noise = {step: 2 * math.hypot(*pair) for step, pair in errors.items()}
    if 0 in noise and abs(held_out[0][0] - held_out[0][1]) > noise[0]:
        figures = f"{held_out[0][1]:.3f} against {held_out[0][0]:.3f}"
        return (
            Result.FAIL,
            f"held-out reward is {figures} before any training, on the same weights.",
        )

    if gap := _first_gradient_gap(base, other):
        return Result.FAIL, gap

    parted = [step for step, (a, b) in sorted([*train.items(), *held_out.items()]) if a != b]
    if not parted and len({a for a, _ in train.values()}) == 1 and not _learned(base):
        return Result.UNSURE, "reward never varied, so the runs could not have differed."
    if not parted:
        return Result.PASS, f"the same reward at each of {len(train)} steps."
    last = max(noise, default=0)
    if last == 0:
        return (
            Result.UNSURE,
            f"rewards part at step {parted[0]}, with no later evaluation to go by.",
        )
    a, b = held_out[last]
    text = f"rewards part at step {parted[0]}; held-out reward ends at {b:.3f} against {a:.3f}"
    if abs(a - b) <= noise[last]:
        return Result.PASS, f"{text}, within two standard errors ({noise[last]:.3f})."
    start = held_out.get(0, (math.nan,))[0]
    if min(a, b) < start - noise[last] and max(a, b) > start + noise[last]:
        return Result.FAIL, f"{text}. From {start:.3f}, one learned and the other collapsed."
    return Result.UNSURE, f"{text}. Sweep seeds too, to see whether chance does as much."


def _first_gradient_gap(base: Run, other: Run) -> str | None:
    """The same samples on the same weights must give the same gradient."""
    tolerance = _TOLERANCE[base.status["dtype"]][0]
    traces = [_shared(base, other, f"train/{name}") for name in _SAMPLE_TRACES]
    for step, (a, b) in _shared(base, other, "train/grad_norm").items():
        if not all(math.isclose(*trace[step], rel_tol=1e-4) for trace in traces if step in trace):
            break
        if not math.isclose(a, b, rel_tol=tolerance):
            return (
                f"the same samples give a gradient norm of {b:.4f} against {a:.4f} at step {step}."
            )
        if a:  # the weights have moved
            break
    return None


def _learned(run: Run) -> bool:
    return any(run.series("train/grad_norm").values())


def _losses(base: Run, other: Run) -> tuple[Result, str]:
    """Without sampling, two layouts see the same batches and should have the same losses."""
    first, later = _TOLERANCE[base.status["dtype"]]
    gaps = []
    for metric in ("train/loss", "train/grad_norm"):
        for step, (a, b) in _shared(base, other, metric).items():
            if metric == "train/grad_norm" and step > 1:
                break  # it swings with the smallest change in the weights
            gaps.append(abs(a - b) / max(1, abs(a)))
            if not gaps[-1] <= (tolerance := first if step == 1 else later):
                figures = f"{b:.4f} against {a:.4f} at step {step}"
                return Result.FAIL, f"{metric} is {figures}, more than {tolerance} apart."
    return Result.PASS, f"the same loss at each of {len(gaps) - 1} steps, to {max(gaps):.1e}."
