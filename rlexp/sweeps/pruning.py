"""Decides which jobs of a sweep go on, and how far (`eval.prune`).

Each setting's first seed is its scout. All scouts run a short way, and the one in the lead runs on
until it ends or loses the lead. Another goes on, rung by rung, while it could still reach the best
final score. So no job is stopped by a rival's early lead, which may not last, and a slow starter
goes on while it rises. Further seeds run only for settings that finish and are not behind.

The decision depends only on the scores so far, so it is made anew in every round and at a resume.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, variance

from rlexp.report.statistics import Estimate, Scores, difference, estimate

_RUNGS = (1 / 4, 3 / 8, 1 / 2, 3 / 4)  # shares of a job's steps
_ALPHA = 0.3  # A setting is behind where this two-sided interval excludes the best score.
_COLLAPSE_ALPHA = 0.001  # A dip below the start often passes, so it must be beyond doubt.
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
    def rungs(self) -> list[int]:
        return [
            min(max(round(s * self.steps / self.every), 1) * self.every, self.steps) for s in _RUNGS
        ]

    @property
    def next_rung(self) -> int:
        return next((rung for rung in self.rungs if rung > self.step), self.steps)

    @property
    def is_too_early(self) -> bool:
        """Before its first rung a job can be judged only if it has collapsed."""
        if self.has_finished or self.step >= self.rungs[0]:
            return False
        return len(self.evaluated) < 2 or not _is_below(
            self.last, self.scores_at(self.evaluated[0]), _COLLAPSE_ALPHA
        )


Setting = Sequence[Entrant]  # by seed


@dataclass(frozen=True)
class Goal:
    """How far a job is to run. It looks at each of its scores itself, as a pause takes time."""

    step: int
    rival: Entrant | None = None  # which it leads, and pauses if it falls behind
    is_first: bool = False  # If so, it pauses as soon as it can be judged.

    def is_reached(self, job: Entrant) -> bool:
        if job.step >= self.step or (self.is_first and not job.is_too_early):
            return True
        return self.rival is not None and _is_below(job.last, self.rival.last, _ALPHA)


@dataclass(frozen=True)
class Behind:
    best: Setting
    hope: Estimate  # of a setting's final score, less the best one's


def next_round(settings: Sequence[Setting]) -> dict[Entrant, Goal]:
    """Returns the jobs to run next, and how far. Once it is empty, all others are pruned."""
    scouts = [setting[0] for setting in settings]
    if unseen := [scout for scout in scouts if scout.is_too_early]:
        return {scout: Goal(scout.next_rung, is_first=True) for scout in unseen}
    *others, leader = sorted(scouts, key=lambda job: (_finite(job.last.value), job.has_finished))
    if not leader.has_finished:
        return {leader: Goal(leader.steps, others[-1] if others else None)}
    racing = [setting for setting in settings if not behind(setting, settings)]
    if climbing := [setting[0] for setting in racing if not setting[0].has_finished]:
        return {scout: Goal(scout.next_rung) for scout in climbing}
    best = _best(settings)
    if waiting := [job for job in best if not job.has_finished]:
        return {job: Goal(job.steps) for job in waiting}
    following = (next((job for job in own if not job.has_finished), None) for own in racing)
    return {job: Goal(job.steps) for job in following if job}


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


def _is_below(ours: Scores, theirs: Scores, alpha: float) -> bool:
    return replace(difference([ours], [theirs]), alpha=alpha).high < 0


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
