"""Runs a sweep's jobs in the rounds that `rlexp.sweeps.pruning` asks for, and marks the pruned."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rlexp import console
from rlexp.config.keys import has_trait
from rlexp.config.schema import Trait
from rlexp.report.evaluations import scores_at
from rlexp.report.findings import yardstick
from rlexp.report.naming import meant_settings
from rlexp.report.runs import Run, read_run
from rlexp.report.statistics import Scores
from rlexp.sweeps.jobs import Member, status_if_begun
from rlexp.sweeps.pruning import Entrant, Goal, behind, next_round
from rlexp.tracking.names import label
from rlexp.tracking.scores import chosen_metric, sign_of
from rlexp.tracking.sweep_record import JobRecord, SweepRecord
from rlexp.tracking.upgrade import by_dotted_key


@dataclass(frozen=True, eq=False)
class _Job:
    entry: JobRecord
    folder: Path
    run: Run | None  # None before it has begun
    entrant: Entrant
    setting: str  # equal for the jobs that differ only in seed and layout
    layout: str
    metric: str | None  # the sweep's eval.metric

    @property
    def twins(self) -> tuple[str, int]:
        """Equal for the jobs that differ only in layout, and so go on or stop together."""
        return self.setting, self.entry.config["seed"]


def run_in_rounds(members: Sequence[Member], run_all: Callable[[Sequence[Member]], None]) -> None:
    """`members` are the sweep's jobs that have work left."""
    sweep, left = members[0].sweep, {member.job.folder.resolve(): member for member in members}
    metric = chosen_metric({"eval.metric": members[0].job.config.eval.metric})
    for number in itertools.count(1):
        jobs = list(_read_jobs(sweep, left, metric))
        if not (going := _going_on(jobs, left)):
            break
        console.say(f"\nRound {number} of eval.prune: {len(going)} of {len(jobs)} jobs go on.")
        run_all([replace(left[folder], pauses=pauses) for folder, pauses in going.items()])
        for folder in going:
            member = left.pop(folder)
            if status_if_begun(folder).get("state") == "paused":
                config = replace(member.job.config, resume=str(folder))
                left[folder] = replace(member, job=replace(member.job, config=config), planned=None)
    for race in _races(jobs):
        _mark_pruned(race, left)


def _going_on(jobs: Sequence[_Job], left: dict[Path, Member]) -> dict[Path, Callable[[], bool]]:
    """Returns the next round's jobs, each with the function that tells it to pause."""
    goals: dict[tuple[str, int], list[Goal]] = {}
    for race in _races(jobs):
        wanted = next_round([[job.entrant for job in setting] for setting in race])
        for job in (job for setting in race for job in setting if job.entrant in wanted):
            goals.setdefault(job.twins, []).append(wanted[job.entrant])
    layouts, going = Counter(job.twins for job in jobs), dict[Path, Callable[[], bool]]()
    for job in (job for job in jobs if job.folder in left and job.twins in goals):
        goal = max(goals[job.twins], key=lambda each: each.step)
        if layouts[job.twins] > 1:  # They must pause at the same step.
            goal = Goal(goal.step)
        if goal.step > job.entrant.step or goal.step == job.entrant.steps:
            going[job.folder] = partial(_has_reached, goal, job)
    return going


def _has_reached(goal: Goal, job: _Job) -> bool:
    """Runs in the job's own process, after each of its evaluations."""
    run = replace(read_run(job.folder), asked_metric=job.metric)
    return goal.is_reached(replace(job.entrant, **_progress(run)))


def _progress(run: Run | None) -> dict[str, Any]:
    evaluated = list(run.held_out.by_step) if run else []
    return {"evaluated": evaluated, "scores_at": partial(_signed_scores, run)}


def _read_jobs(sweep: Path, left: dict[Path, Member], metric: str | None) -> Iterator[_Job]:
    """Yields the jobs that have finished or can go on. One that has failed is out of the race."""
    for entry in SweepRecord.read(sweep).jobs:
        folder = (sweep / entry.folder).resolve()
        run = replace(read_run(folder), asked_metric=metric) if status_if_begun(folder) else None
        if folder not in left and not (run and run.state == "finished"):
            continue
        recorded = by_dotted_key(entry.config)
        now = by_dotted_key(asdict(left[folder].job.config)) if folder in left else recorded
        steps, epochs = now["train.steps"], now.get("train.epochs")
        if run and epochs and epochs == run.config.get("train.epochs"):
            steps = run.config["train.steps"]
        elif epochs and folder in left:  # Only a plan turns epochs into steps.
            steps = left[folder].plan().config.train.steps
        every, has_finished = now["eval.every"] or 1, folder not in left
        entrant = Entrant(steps, every, **_progress(run), has_finished=has_finished)
        layout = repr(sorted((k, v) for k, v in recorded.items() if has_trait(k, Trait.LAYOUT)))
        yield _Job(entry, folder, run, entrant, meant_settings(recorded), layout, metric)


def _signed_scores(run: Run | None, step: int) -> Scores:
    if not (run and run.metric):
        return Scores(math.nan)
    scores, sign = scores_at(run, run.metric, step), sign_of(run.metric)
    values = None if scores.values is None else sign * scores.values
    return replace(scores, value=sign * scores.value, values=values)


def _races(jobs: Sequence[_Job]) -> list[list[list[_Job]]]:
    """Groups jobs by setting, and settings that have one layout and scores which compare."""
    settings: dict[tuple[str, str], list[_Job]] = {}
    for job in jobs:
        settings.setdefault((job.setting, job.layout), []).append(job)
    races: dict[object, list[list[_Job]]] = {}
    for (_, layout), seeds in settings.items():
        seeds.sort(key=lambda job: (not job.entrant.has_finished, -job.entrant.step))
        scout = seeds[0].run
        measure = scout and scout.metric and yardstick(scout, scout.metric)
        races.setdefault((layout, measure), []).append(seeds)
    return list(races.values())


def _mark_pruned(race: Sequence[Sequence[_Job]], left: dict[Path, Member]) -> None:
    entrants = [[job.entrant for job in setting] for setting in race]
    for setting, own in zip(race, entrants, strict=True):
        stopped = [left[job.folder] for job in setting if job.folder in left]
        if not (stopped and (found := behind(own, entrants)) and (scout := setting[0].run)):
            continue
        best = race[next(i for i, each in enumerate(entrants) if each is found.best)][0]
        name = label({key: value for key, value in best.entry.swept.items() if key != "seed"})
        score = sign_of(str(scout.metric)) * own[0].last.value
        ending = "ended" if own[0].has_finished else "even at a rising pace would end"
        reason = (
            f"seed {setting[0].entry.config['seed']} had {scout.metric} {score:.3f} at step "
            f"{own[0].step}, and {ending} {-found.hope.value:.3f} behind {name}"
        )
        for member in stopped:
            member.open_folder().update_status(state="pruned", behind=reason)
