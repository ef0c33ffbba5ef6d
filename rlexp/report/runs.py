"""Reads run folders, finished or not."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rlexp.algorithms.base import algorithm_of
from rlexp.config.algorithms import settings_types
from rlexp.errors import UsageError
from rlexp.report.history import TASK, Change, changes_of, settings_of
from rlexp.report.metrics import ERROR, Series, read_metrics
from rlexp.report.naming import told_apart
from rlexp.tracking.folder import CONFIG, FORMAT, METRICS, STATUS, SWEEP, read_object, read_status
from rlexp.tracking.lock import is_locked
from rlexp.tracking.scores import (
    RANKED,
    HeldOutScores,
    check_metric,
    chosen_metric,
    comparable_from,
    held_out_names,
)
from rlexp.tracking.stretches import Stretch, in_effect
from rlexp.tracking.sweep_record import SweepRecord
from rlexp.tracking.upgrade import read_history

ENDED = ("finished", "pruned")  # the states of a job that a sweep is done with


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    name: str
    status: dict[str, Any]
    config: dict[str, Any]  # by dotted key
    metrics: dict[str, Series]
    varied: dict[str, str] = field(default_factory=dict)  # what sets it apart from the others
    stretches: Sequence[Stretch] = ()  # that made its steps; `config` is that of the last
    fingerprints: dict[str, str] = field(default_factory=dict)
    set_number: int = 0  # Runs compare only within a set. It is 0 where all are in one.
    asked_metric: str | None = None  # by `--metric`, or for all runs of a report

    @property
    def state(self) -> str:
        return self.status["state"]

    @property
    def error_threshold(self) -> float:
        return self.status.get("error_threshold", 1.05)

    @property
    def is_exact(self) -> bool:
        return self.config.get("numerics") == "exact"

    @property
    def only_evaluates(self) -> bool:
        return self.config.get("train.steps") == 0

    @property
    def usual_metric(self) -> str | None:
        logged = (n for n in RANKED if self.series(f"train/{n}") or self.series(f"validation/{n}"))
        return next(logged, None)

    @property
    def metric(self) -> str | None:
        """What ranks it, or None if it has not logged that."""
        if not (chosen := self.asked_metric or chosen_metric(self.config)):
            return self.usual_metric
        return chosen if self.series(f"validation/{chosen}") else None

    @property
    def has_reward_model(self) -> bool:
        """If so, one text's reward can differ by rounding. A function's is always the same."""
        rewards = f"{self.config.get('dataset.reward')} {self.config.get('dataset.mix')}"
        return bool(re.search(r"(?<![\w./])model:", rewards))  # my_model:score is a function.

    @cached_property
    def charts(self) -> tuple[str, ...]:
        """The metrics that lead its report. For an algorithm that is not here, those it logged."""
        if settings := settings_types().get(self.config.get("algorithm.name", "")):
            rewarded = self.series("train/reward") or self.series("validation/reward")
            charts = algorithm_of(settings).charts
            return (*charts, "reward") if rewarded and "reward" not in charts else charts
        usual = ("reward", "token_mult_prob_error", "loss")
        return tuple(name for name in usual if self.series(f"train/{name}")) or usual[:2]

    @property
    def condition(self) -> dict[str, str]:
        """What sets it apart other than the seed. Runs that share it are repeats of each other."""
        return {key: value for key, value in self.varied.items() if key != "seed"}

    @cached_property
    def changes(self) -> list[Change]:
        return changes_of(self.stretches)

    @property
    def task(self) -> tuple[Any, ...]:
        """A key that is equal for runs whose scores measure the same thing."""
        changed = [(change.name, change.before) for change in self.changes if change.name in TASK]
        return *map(self.fingerprints.get, TASK), *changed

    def between(self, first: int, last: float) -> "Run":
        """Returns the run with only those steps' metrics."""
        metrics = {name: series.between(first, last) for name, series in self.metrics.items()}
        return replace(self, metrics=metrics)

    def by_threshold(self) -> Iterator["Run"]:
        """Splits the run where a resume changed its precision, and so its error's threshold."""
        starts: list[Stretch] = []
        for stretch in (each for each in self.stretches if each.error_threshold):
            if not starts or starts[-1].error_threshold != stretch.error_threshold:
                starts.append(stretch)
        if len(starts) < 2:
            yield self
            return
        ends = [*(each.first_step - 1 for each in starts[1:]), self.status["step"]]
        for stretch, last in zip(starts, ends, strict=True):
            yield replace(
                self.between(stretch.first_step, last),
                name=f"{self.name} (steps {stretch.first_step} to {last})",
                status=self.status | {"error_threshold": stretch.error_threshold},
            )

    def series(self, metric: str) -> Series:
        return self.metrics.get(metric) or Series.empty()

    @property
    def started(self) -> datetime:
        return datetime.fromisoformat(self.stretches[0].started or "")

    @property
    def held_out(self) -> HeldOutScores:
        metric = self.metric or "reward"
        series = self.series(f"validation/{metric}").between(
            comparable_from(self.stretches)[-1], math.inf
        )
        scores = zip(series.steps.tolist(), series.values.tolist(), strict=True)
        return HeldOutScores(metric, dict(scores))

    @property
    def worst_error(self) -> tuple[int, float] | None:
        """The step and value of the highest token_mult_prob_error. NaN is the highest of all."""
        if not (errors := self.series(ERROR)):
            return None
        worst = np.nan_to_num(errors.values, nan=math.inf).argmax()
        return int(errors.steps[worst]), float(errors.values[worst])


def read_runs(folders: Sequence[Path], metric: str | None = None) -> list[Run]:
    found = dict.fromkeys(run.resolve() for folder in folders for run in run_folders(folder))
    runs = [read_run(folder) for folder in found]
    if metric:
        logged = dict.fromkeys(name for run in runs for name in held_out_names(run.metrics))
        check_metric("--metric ", metric, logged)
        runs = [replace(run, asked_metric=metric.removeprefix("validation/")) for run in runs]
    elif chosen := [run for run in runs if chosen_metric(run.config)]:
        # A resume may have chosen it after the other jobs had finished.
        latest = chosen_metric(max(chosen, key=lambda run: run.stretches[-1].started or "").config)
        runs = [
            replace(r, asked_metric=latest) if r.series(f"validation/{latest}") else r for r in runs
        ]
    return runs if len(runs) == 1 else told_apart(runs)


def unstarted_jobs(folders: Sequence[Path]) -> list[str]:
    return [
        job.name
        for folder in folders
        if (folder / SWEEP).exists()
        for job in SweepRecord.read(folder).jobs
        if not (folder / job.folder / STATUS).exists()
    ]


def run_folders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}.")
    found = [status.parent for status in folder.rglob(STATUS) if status.with_name(CONFIG).exists()]
    if not found:
        raise UsageError(f"{folder} holds no run: there is no {STATUS} in it or below it.")
    return sorted(found, key=lambda run: (run.parent, len(run.name), run.name))  # 2 before 10


def read_run(folder: Path) -> Run:
    status = read_status(folder) or {"format": FORMAT, "state": "interrupted"}
    if not isinstance(status.get("format"), int) or "state" not in status:
        raise UsageError(f"{folder / STATUS} is not the status of an rlexp run.")
    if status["format"] > FORMAT:
        raise UsageError(
            f"{folder} is in format {status['format']}. Reading it needs a newer rlexp."
        )
    if status["state"] == "running" and is_locked(folder) is False:
        status = read_object(folder / STATUS)  # it may have ended just now
        status["state"] = status["state"].replace("running", "interrupted")  # or it was killed
    name, metrics = status.get("name", folder.name), read_metrics(folder / METRICS)
    status = {"step": max((int(s.steps[-1]) for s in metrics.values() if s), default=0)} | status
    stretches = in_effect(read_history(folder), status["step"])
    last = stretches[-1]
    # A resume that ended before its first step has left its own figures in the status.
    for key in ("dtype", "device", "error_threshold"):
        status |= {key: value} if (value := getattr(last, key)) else {}
    config = settings_of(last, absolute=False)
    return Run(folder, name, status, config, metrics, {}, stretches, last.fingerprints)
