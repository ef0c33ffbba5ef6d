"""Reads run folders, finished or not."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlexp.errors import UsageError
from rlexp.tracking.folder import CONFIG, FORMAT, METRICS, STATUS, flatten, read_object
from rlexp.tracking.lock import is_locked
from rlexp.tracking.names import distinguishing_names

ERROR = "train/token_mult_prob_error"
Series = dict[int, float]  # by step


@dataclass(frozen=True)
class Run:
    folder: Path
    name: str
    status: dict[str, Any]
    config: dict[str, Any]  # by dotted key
    metrics: dict[str, Series]

    @property
    def state(self) -> str:
        return self.status["state"]

    @property
    def label(self) -> str:
        return self.name if self.state == "finished" else f"{self.name} ({self.state})"

    def series(self, metric: str) -> Series:
        return self.metrics.get(metric, {})

    @property
    def worst_error(self) -> tuple[int, float] | None:
        """The step and value of the highest token_mult_prob_error. NaN is the highest of all."""
        points = self.series(ERROR).items()
        return max(points, key=lambda p: math.inf if math.isnan(p[1]) else p[1], default=None)


def read_runs(folders: Sequence[Path]) -> list[Run]:
    found = dict.fromkeys(run.resolve() for folder in folders for run in _run_folders(folder))
    runs = [_read(folder) for folder in found]
    parents = {folder.parent for folder in found}
    if len(runs) == 1 or (len(parents) == 1 and (parents.pop() / "multirun.yaml").exists()):
        return runs  # a sweep has named its jobs already
    settings = [[f"{key}={value}" for key, value in run.config.items()] for run in runs]
    names = distinguishing_names(settings)
    return [replace(run, name=name) for run, name in zip(runs, names, strict=True)]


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
    config = flatten(read_object(folder / CONFIG))
    config.pop("resume", None)  # where it went on from is no part of what it is
    return Run(folder, status.get("name", folder.name), status, config, _metrics(folder / METRICS))


def _metrics(file: Path) -> dict[str, Series]:
    metrics: dict[str, Series] = {}
    lines = file.read_bytes().splitlines() if file.exists() else []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            step = int(record.pop("step"))
            values = {name: math.nan if v is None else float(v) for name, v in record.items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            if number == len(lines):  # being written, or cut off by a crash
                break
            raise UsageError(f"{file}, line {number}: this is not a step's metrics.") from None
        for name, value in values.items():
            metrics.setdefault(name, {})[step] = value
    return metrics
