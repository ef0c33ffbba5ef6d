"""What the runs show, in plain words and with the numbers."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from rlexp.report.findings import (
    Result,
    Verdict,
    final_score,
    final_scores,
    first_score,
    fully_run,
    grouped,
    intent,
    seed_of,
    title,
    yardstick,
)
from rlexp.report.health import find_collapse, judge_evidence, judge_parts, judge_updates
from rlexp.report.history import FINGERPRINTS, TASK
from rlexp.report.layouts import judge_layouts
from rlexp.report.metrics import ERROR
from rlexp.report.runs import ENDED, Run
from rlexp.report.statistics import difference
from rlexp.report.timing import judge_balance
from rlexp.tracking.names import label
from rlexp.tracking.scores import sign_of

_TIE = "model.tie_word_embeddings"
_DRIFT_STEPS = 6
_HIGH_TRUNCATION, _NO_REWARD = 0.25, 0.02


def judge(runs: Sequence[Run], unstarted: Sequence[str] = ()) -> list[Verdict]:
    """Returns the verdicts, the gravest first."""
    rewarded = [run for run in runs if run.series("train/reward")]
    verdicts = [
        *(_unfinished(run) for run in runs if run.state not in ENDED),
        *(Verdict(Result.UNSURE, f"{name} has not started.") for name in unstarted),
        *_mismatches([part for run in runs for part in run.by_threshold() if part.series(ERROR)]),
        *(verdict for run in runs for verdict in judge_updates(run)),
        *(verdict for run in runs for verdict in judge_evidence(run)),
        *judge_layouts(runs),
        *_collapses(rewarded),
        *(verdict for run in runs for verdict in judge_parts(run)),
        *_pruned(runs),
        *_truncation(runs),
        *(verdict for run in runs for verdict in _resumes(run)),
        *(_stopped_early(run) for run in runs if run.status.get("stopped_early")),
        *(verdict for run in runs for verdict in judge_balance(run)),
        *_sets(runs),
        *(verdict for peers in grouped(runs, lambda run: run.task) for verdict in _rankings(peers)),
    ]
    return sorted(verdicts, key=lambda verdict: list(Result).index(verdict.result))


def _unfinished(run: Run) -> Verdict:
    if run.state == "failed":
        cause = run.status.get("error")
        return Verdict(Result.FAIL, f"{run.name} failed after step {run.status['step']}: {cause}")
    return Verdict(Result.UNSURE, f"{run.name} is {run.state}, at step {run.status['step']}.")


def _pruned(runs: Sequence[Run]) -> Iterator[Verdict]:
    if not (stopped := [run for run in runs if run.state == "pruned"]):
        return
    settings = {label(run.condition): run.status.get("behind") for run in stopped}
    left = "; ".join(dict.fromkeys(label(run.condition) for run in fully_run(runs)))
    text = (
        f"eval.prune stopped {len(stopped)} of {len(runs)} jobs, and left {left or 'none'}. These "
        "settings are out of the comparisons:"
    )
    yield Verdict(
        Result.NOTE, text + "".join(f"\n  {name}: {why}" for name, why in settings.items())
    )


def _stopped_early(run: Run) -> Verdict:
    scores, text = run.held_out, f"{run.name} stopped early, at step {run.status['step']}"
    best = f" Its best was {scores.describe(scores.ranking[0])}." if scores.ranking else ""
    reason = run.status.get("stopped_because") or "eval.patience ran out"
    return Verdict(Result.NOTE, f"{text}, as {reason}.{best}")


def _mismatches(runs: Sequence[Run]) -> Iterator[Verdict]:
    sound = []
    for run in runs:
        assert run.worst_error is not None
        (step, worst), threshold, drift = run.worst_error, run.error_threshold, _drift(run)
        at = run.folder, step
        if not worst <= threshold:
            figure = f"{worst:.6f}" if math.isfinite(worst) else "not finite"
            text = f"token_mult_prob_error is {figure} at step {step}, past {threshold}."
            if drift:
                text += f" It drifts upward, {drift}, as when the generator's weights are stale."
            yield Verdict(Result.FAIL, f"{run.name}: generator and trainer disagree. {text}", at=at)
        elif run.is_exact and worst != 1:
            text = f"token_mult_prob_error is {worst!r} at step {step}, and must be exactly 1."
            yield Verdict(Result.FAIL, f"{run.name}: with numerics=exact, {text}", at=at)
        elif drift:
            text = f"token_mult_prob_error is within {threshold}, but drifts upward, {drift}."
            yield Verdict(Result.WARN, f"{run.name}: {text}", at=at)
        else:
            sound.append(run)
    for alike in grouped(sound, lambda run: (run.error_threshold, run.is_exact)):
        peaks = [(run.worst_error, run.folder) for run in alike if run.worst_error]
        (step, worst), folder = max(peaks, key=lambda peak: peak[0][1])
        which = alike[0].name if len(alike) == 1 else f"{len(alike)} runs"
        enough = all(len(run.series(ERROR)) >= _DRIFT_STEPS for run in alike)
        trend = ", and does not drift" if enough else ". There are too few steps to see a drift"
        figure = f"at most {worst:.6f}, within {alike[0].error_threshold}{trend}"
        figure = "exactly 1 at every step" if worst == 1 else figure
        text = f"generator and trainer agree. token_mult_prob_error is {figure}."
        yield Verdict(Result.PASS, f"{which}: {text}", at=(folder, step) if worst > 1 else None)


def _drift(run: Run) -> str | None:
    """Describes an error that rises, by the medians of the run's thirds.

    They must not fall, and last - 1 > max(2 * (first - 1), (threshold - 1) / 10). With a threshold
    of 1.001, medians of 1.00001, 1.0001 and 1.0003 are a drift.
    """
    errors = run.series(ERROR).values
    if len(errors) < _DRIFT_STEPS:
        return None
    early, middle, late = (np.median(third) - 1 for third in np.array_split(errors, 3))
    if early <= middle <= late and late > max(2 * early, (run.error_threshold - 1) / 10):
        return f"from {1 + early:.6f} in the first third to {1 + late:.6f} in the last"
    return None


def _collapses(runs: Sequence[Run]) -> Iterator[Verdict]:
    for run in runs:
        score, start = final_score([run]), first_score(run)
        # Forcing the tie of a model that was tied anyway discards nothing.
        forced = run.config.get(_TIE) is True and run.status.get("head_discarded", True)
        if forced and (evidence := _after_forced_tie(run, runs)):
            fine = run.worst_error and run.worst_error[1] <= run.error_threshold
            yield Verdict(
                Result.FAIL,
                f"{run.name}: reward collapsed after a forced tie, {evidence}. The tie threw the "
                "trained head away"
                + (" on both sides, so token_mult_prob_error cannot show it." if fine else "."),
            )
        elif collapse := find_collapse(run):
            yield Verdict(Result.WARN, f"{run.name}: {collapse}.", casts_doubt=True)
        elif start > 0 and score.value + score.margin < start / 2 and not run.changes:
            text = f"reward collapsed, from {start:.3f} to {score}."
            yield Verdict(Result.WARN, f"{run.name}: {text}", casts_doubt=True)
        elif run.status.get("head_discarded"):
            text = "a forced tie threw the trained head away, so this is not the released model."
            yield Verdict(Result.WARN, f"{run.name}: {text}")


def _after_forced_tie(run: Run, runs: Sequence[Run]) -> str | None:
    score, intended = final_score([run]), intent(run, _TIE)
    for other in runs:
        alike = intent(other, _TIE) == intended and other.status["step"] == run.status["step"]
        if alike and not other.config.get(_TIE):
            loose = final_score([other])
            gap = difference([final_scores(other)], [final_scores(run)])
            fallen = score.value < loose.value - abs(loose.value) / 2 and gap.excludes_zero
            return f"to {score} against {loose} for {other.name}" if fallen else None
    return f"to {score}" if abs(score.value) < _NO_REWARD else None


def _truncation(runs: Sequence[Run]) -> Iterator[Verdict]:
    rates = {}
    for run in (run for run in runs if run.usual_metric != "teacher_kl"):
        series = run.series("train/truncation_rate") or run.series("validation/truncation_rate")
        if series and (rate := series.recent().mean()) > _HIGH_TRUNCATION:
            rates[run.name] = rate
    if rates:
        listed = ", ".join(f"{rate:.0%} in {name}" for name, rate in list(rates.items())[:6])
        if len(rates) > 6:
            listed += " and others"
        yield Verdict(
            Result.WARN,
            f"Toward the end, many completions reach the token limit: {listed}. Their rewards "
            "measure length as much as skill, and cannot be compared. Raise "
            "sampling.max_new_tokens.",
        )


def _resumes(run: Run) -> Iterator[Verdict]:
    for step in dict.fromkeys(change.step for change in run.changes):
        changes = [change for change in run.changes if change.step == step]
        text = f"{run.name} was resumed at step {step} with {', '.join(map(str, changes))}."
        if any(change.name in TASK for change in changes):
            yield Verdict(Result.WARN, f"{text} Its scores before and after do not compare.")
        else:
            yield Verdict(Result.NOTE, text)


def _sets(runs: Sequence[Run]) -> Iterator[Verdict]:
    if len(sets := grouped(runs, lambda run: run.task)) < 2:
        return
    changed = {change.name for run in runs for change in run.changes}
    causes = [
        FINGERPRINTS[name]
        for name in TASK
        if name in changed or len({run.fingerprints.get(name) for run in runs}) > 1
    ]
    lines = [f"\n  Set {peers[0].set_number}, {_task_of(peers)}" for peers in sets]
    listed = ", ".join([*causes[:-2], " and ".join(causes[-2:])])
    yield Verdict(
        Result.NOTE,
        f"The runs differ in their {listed}, so they form {len(sets)} sets, and are charted and "
        f"ranked only within each.{''.join(lines)}",
    )


def _task_of(peers: Sequence[Run]) -> str:
    first, count = peers[0], len(peers)
    data = first.config.get("dataset.path") or first.config.get("dataset.generate")
    if mix := first.config.get("dataset.mix"):
        data = " + ".join(str(source.get("path") or source.get("generate")) for source in mix)
    text = f"{count} run{'s' * (count > 1)} on {data}"
    if not mix and (first.series("train/reward") or first.series("validation/reward")):
        keys = (
            "dataset.reward",
            "environment.factory",
            "environment.dialogue",
            "environment.agent",
        )
        text += f", with the reward {' and '.join(filter(None, map(first.config.get, keys)))}"
    names = (run.name.removeprefix(f"set {run.set_number}: ") for run in peers)
    return f"{text}: {'; '.join(names)}"


def _rankings(runs: Sequence[Run]) -> Iterator[Verdict]:
    """Runs that were meant to differ are put in order, and none fails for its place."""
    scored = [run for run in fully_run(runs) if run.metric]
    for peers in grouped(scored, lambda run: run.metric):
        metric = str(peers[0].metric)
        if len(settings := grouped(peers, intent)) < 2:
            continue
        if metric == "teacher_kl" and len(grouped(peers, partial(yardstick, metric=metric))) > 1:
            yield Verdict(Result.NOTE, "The runs' teachers differ, so their KLs are not ranked.")
            continue
        scores = []
        for alike in settings:  # A seed's other layouts are no further evidence.
            seeds = [same[0] for same in grouped(alike, seed_of)]
            scores.append((title(alike), final_score(seeds, metric)))
        scores.sort(key=lambda pair: np.nan_to_num(-sign_of(metric) * pair[1].value, nan=math.inf))
        lines = [f"\n  {place}. {name}: {score}" for place, (name, score) in enumerate(scores, 1)]
        which = f"Set {runs[0].set_number}, ranked" if runs[0].set_number else "Ranked"
        text = (
            f"{which} by final {metric}. Each ± is a 95% interval of that score alone, so two that "
            "overlap may still differ."
        )
        yield Verdict(Result.NOTE, text + "".join(lines))
