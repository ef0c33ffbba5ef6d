"""Reads run folders, finished or not, and finds what varied between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rlexp.algorithms.base import algorithm_of
from rlexp.config.algorithms import settings_types
from rlexp.config.paths import anchored
from rlexp.errors import UsageError
from rlexp.report.metrics import ERROR, Series, read_metrics
from rlexp.tracking.folder import (
    CONFIG,
    FORMAT,
    IMPLIED_SETTINGS,
    METRICS,
    STATUS,
    SWEEP,
    flatten,
    read_object,
)
from rlexp.tracking.lock import is_locked
from rlexp.tracking.names import distinguishing_names, varied_settings

# Settings that change how the work is done, and must not change what is learned.
LAYOUT = (
    "parallelism",
    "backend",
    "cluster",
    "checkpoint",
    "logger",
    "train.micro_batch_tokens",
    "train.activation_checkpointing",
    "train.compile",
)


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    name: str
    status: dict[str, Any]
    config: dict[str, Any]  # by dotted key
    metrics: dict[str, Series]
    varied: dict[str, str] = field(default_factory=dict)  # what sets it apart from the others

    @property
    def state(self) -> str:
        return self.status["state"]

    @property
    def error_threshold(self) -> float:
        return self.status.get("error_threshold", 1.05)

    @property
    def is_exact(self) -> bool:
        return self.config.get("numerics") == "exact"

    @cached_property
    def charts(self) -> tuple[str, ...]:
        """The metrics that lead its report. For an algorithm that is not here, those it logged."""
        if settings := settings_types().get(self.config.get("algorithm.name", "")):
            return algorithm_of(settings).charts
        usual = ("reward", "token_mult_prob_error", "loss")
        return tuple(name for name in usual if self.series(f"train/{name}")) or usual[:2]

    @property
    def condition(self) -> dict[str, str]:
        """Runs with the same one are repeats of each other."""
        return {key: value for key, value in self.varied.items() if key != "seed"}

    def series(self, metric: str) -> Series:
        return self.metrics.get(metric) or Series.empty()

    @property
    def worst_error(self) -> tuple[int, float] | None:
        """The step and value of the highest token_mult_prob_error. NaN is the highest of all."""
        if not (errors := self.series(ERROR)):
            return None
        worst = np.nan_to_num(errors.values, nan=math.inf).argmax()
        return int(errors.steps[worst]), float(errors.values[worst])


def read_runs(folders: Sequence[Path]) -> list[Run]:
    found = dict.fromkeys(run.resolve() for folder in folders for run in _run_folders(folder))
    runs = [_read(folder) for folder in found]
    if len(runs) == 1:
        return runs
    if len({run.status.get("cwd") for run in runs}) > 1:  # one file may go by two paths
        runs = [replace(run, config=_config(run.folder, run.status.get("cwd"))) for run in runs]
    settings = _swept(runs) or _settings(runs)
    named = zip(runs, distinguishing_names(settings), varied_settings(settings), strict=True)
    return [replace(run, name=name, varied=varied) for run, name, varied in named]


def unstarted_jobs(folders: Sequence[Path]) -> list[str]:
    return [
        job["name"]
        for folder in folders
        if (folder / SWEEP).exists()
        for number, job in enumerate(read_object(folder / SWEEP)["jobs"])
        if not (folder / str(number) / STATUS).exists()
    ]


def _swept(runs: Sequence[Run]) -> list[list[str]] | None:
    """One sweep's jobs go by their overrides, of which one can stand for many settings."""
    parent = runs[0].folder.parent
    if not (parent / SWEEP).exists() or any(run.folder.parent != parent for run in runs):
        return None
    jobs = {str(number): job for number, job in enumerate(read_object(parent / SWEEP)["jobs"])}
    if any(run.folder.name not in jobs for run in runs):
        return None
    return [[f"{k}={v}" for k, v in jobs[run.folder.name]["swept"].items()] for run in runs]


def _settings(runs: Sequence[Run]) -> list[list[str]]:
    """Less those that only come with a choice such as `algorithm=dapo`."""

    def implied(key: str) -> bool:
        choice = f"{key.partition('.')[0]}.name"
        pairs = {(run.config.get(choice), repr(run.config.get(key))) for run in runs}
        return key != choice and 1 < len(pairs) == len({name for name, _ in pairs})

    keys = [key for key in dict.fromkeys(k for run in runs for k in run.config) if not implied(key)]
    return [[f"{key}={run.config[key]}" for key in keys if key in run.config] for run in runs]


def _run_folders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}.")
    found = [status.parent for status in folder.rglob(STATUS) if status.with_name(CONFIG).exists()]
    if not found:
        raise UsageError(f"{folder} holds no run: there is no {STATUS} in it or below it.")
    return sorted(found, key=lambda run: (run.parent, len(run.name), run.name))  # 2 before 10


def _read(folder: Path) -> Run:
    status = read_object(folder / STATUS)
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
    return Run(folder, name, {"step": 0} | status, _config(folder), metrics)


def _config(folder: Path, cwd: str | None = None) -> dict[str, Any]:
    settings = read_object(folder / CONFIG)
    settings.pop("resume", None)  # where it went on from is no part of what it is
    return IMPLIED_SETTINGS | flatten(anchored(settings, cwd) if cwd else settings)
