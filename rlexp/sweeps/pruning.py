"""Decides which jobs of a sweep go on, and how far (`eval.prune`).

Each setting's first seed is its scout. All scouts run a short way, and any that is in the lead runs
to the end. Another goes on, rung by rung, while it could still reach the best final score. So no
job is stopped by a rival's early lead, which may not last, and a slow starter goes on while it
rises. Further seeds run only for settings that finish and are not behind.

The decision depends only on the scores so far, so it is made anew in every round and at a resume.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, variance

from rlexp.report.statistics import Estimate, Scores, estimate

_RUNGS = (1 / 4, 3 / 8, 1 / 2, 3 / 4)  # shares of a job's steps
_ALPHA = 0.3  # A setting is behind where this two-sided interval excludes the best score.
_OPTIMISM = 2  # A slow starter may gain more in a later doubling of its steps than in its last.


@dataclass(frozen=True, eq=False)
class Entrant:
    """A job, as far as it has come."""

    steps: int  # that it is to have
    every: int  # steps between evaluations
    evaluated: Sequence[int]  # the steps with a score
    scores_at: Callable[[int], Scores]  # more is better
    has_finished: bool

    @property
    def step(self) -> int:
        return self.evaluated[-1] if self.evaluated else 0

    @property
    def last(self) -> Scores:
        return self.scores_at(self.step)

    @property
    def next_rung(self) -> int:
        return next_rung(self.step, self.steps, self.every)


Setting = Sequence[Entrant]  # by seed


@dataclass(frozen=True)
class Behind:
    best: Setting
    hope: Estimate  # of a setting's final score, less the best one's


def next_rung(step: int, steps: int, every: int) -> int:
    rungs = (max(round(share * steps / every), 1) * every for share in _RUNGS)
    return min(next((rung for rung in rungs if rung > step), steps), steps)


def next_round(settings: Sequence[Setting]) -> dict[Entrant, int]:
    """Returns the jobs to run next, each with the step to run to. None is left once it is empty."""
    scouts = [setting[0] for setting in settings]
    if unseen := [scout for scout in scouts if not (scout.step or scout.has_finished)]:
        return {scout: scout.next_rung for scout in unseen}
    leader = max(scouts, key=lambda scout: (_finite(scout.last.value), scout.has_finished))
    if not leader.has_finished:
        return {leader: leader.steps}
    racing = [setting for setting in settings if not behind(setting, settings)]
    if climbing := [setting[0] for setting in racing if not setting[0].has_finished]:
        return {scout: scout.next_rung for scout in climbing}
    best = _best(settings)
    if waiting := [job for job in best if not job.has_finished]:
        return {job: job.steps for job in waiting}
    following = (next((job for job in own if not job.has_finished), None) for own in racing)
    return {job: job.steps for job in following if job}


def behind(setting: Setting, settings: Sequence[Setting]) -> Behind | None:
    """Says how far a setting is behind the best finished one, or None unless it surely is."""
    if setting is (best := _best(settings)):
        return None
    theirs, scout = [job.last for job in best if job.has_finished], setting[0]
    if scout.has_finished:
        ours = [job.last for job in setting if job.has_finished]
        terms = [(1 / len(ours), [each]) for each in ours]
    else:
        ours, terms = [scout.last], _hoped_for(scout)
    hope = estimate([*terms, *((-1 / len(theirs), [each]) for each in theirs)])
    by_seeds = _seed_variance(settings) * (1 / len(ours) + 1 / len(theirs))
    hope = replace(hope, of_prompts=hope.of_prompts + by_seeds, alpha=_ALPHA)
    return Behind(best, hope) if hope.high < 0 or math.isnan(ours[0].value) else None


def _hoped_for(job: Entrant) -> list[tuple[float, list[Scores]]]:
    """Returns the terms of a final score, if each doubling of its steps gains twice the last."""
    earlier = min(job.evaluated[:-1], key=lambda step: abs(step - job.step / 2), default=None)
    if earlier is None or not job.last.value > (before := job.scores_at(earlier)).value:
        return [(1, [job.last])]
    doublings = math.log2(job.steps / job.step) / (math.log2(job.step / earlier) if earlier else 1)
    return [(1 + _OPTIMISM * doublings, [job.last]), (-_OPTIMISM * doublings, [before])]


def _best(settings: Sequence[Setting]) -> Setting:
    def final(setting: Setting) -> float:
        return _finite(fmean(job.last.value for job in setting if job.has_finished))

    return max((setting for setting in settings if setting[0].has_finished), key=final)


def _seed_variance(settings: Sequence[Setting]) -> float:
    """Returns the variance of a final score between seeds, as far as any have shown it."""
    finals = ([job.last.value for job in setting if job.has_finished] for setting in settings)
    known = [variance(own) for own in finals if len(own) > 1 and all(map(math.isfinite, own))]
    return fmean(known) if known else 0


def _finite(score: float) -> float:
    return score if math.isfinite(score) else -math.inf
