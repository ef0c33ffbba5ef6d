"""`rlexp runs`: a line for each run in a folder."""

import json
import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rlexp import console
from rlexp.errors import UsageError, first_line
from rlexp.report.findings import final_value, grouped
from rlexp.report.runs import Run, read_run, run_folders
from rlexp.tracking.names import label
from rlexp.tracking.sweep_record import SweepRecord, sweep_around

_HEADING = ("folder", "start", "state", "model", "what differs", "last score", "best")
_WIDEST = 60


def show_runs(folder: Path) -> None:
    runs = []
    for path in run_folders(folder.expanduser()):
        try:
            runs.append(read_run(path.resolve()))
        except (UsageError, OSError) as error:  # One damaged run must not hide the others.
            console.warn(f"{path} is left out: {first_line(error)}")
    if not runs:
        raise UsageError(f"No run in {folder} can be read.")
    names = _swept_names(runs)
    alone = [run for run in runs if run.folder not in names]
    for peers in grouped(alone, lambda run: run.config.get("algorithm.name")):
        names |= _unusual_settings(peers, names_algorithm=len(peers) < len(alone))
    rows = [_row(run, names[run.folder]) for run in sorted(runs, key=lambda run: run.started)]
    console.table([_HEADING, *rows])


def _swept_names(runs: Sequence[Run]) -> dict[Path, str]:
    names: dict[Path, str] = {}
    for sweep in filter(None, {sweep_around(run.folder) for run in runs}):
        try:
            names |= {sweep / job.folder: job.name for job in SweepRecord.read(sweep).jobs}
        except UsageError as error:
            console.warn(str(error))
    return names


def _unusual_settings(runs: Sequence[Run], *, names_algorithm: bool) -> dict[Path, str]:
    """Names each run by the settings in which it is not like most of the others."""
    values = [{k: json.dumps(v).strip('"') for k, v in run.config.items()} for run in runs]
    counts = Counter(item for each in values for item in each.items())
    names = {}
    for run, own in zip(runs, values, strict=True):
        unusual = {"algorithm": own.get("algorithm.name", "")} if names_algorithm else {}
        for key, text in own.items():
            if 2 * counts[key, text] <= len(runs) and key != "model.name":
                unusual[key] = run.config[key] if isinstance(run.config[key], str) else text
        names[run.folder] = label(unusual)
    return names


def _row(run: Run, differences: str) -> list[str]:
    state, step = run.state, run.status["step"]
    if state != "finished":
        state += f" at step {step}"
    metric, scores = run.metric, run.held_out
    last = f"{metric} {_figure(final_value(run, metric))}" if metric else ""
    best = ""
    if scores.ranking and step:
        best = f"{scores.by_step[scores.ranking[0]]:.3f} at step {scores.ranking[0]}"
    inside = run.folder.is_relative_to(Path.cwd())
    folder = os.path.relpath(run.folder) if inside else str(run.folder)
    model, differences = (
        console.one_line(text, _WIDEST)
        for text in (str(run.config.get("model.name", "")), differences)
    )
    started = f"{run.started.astimezone():%Y-%m-%d %H:%M}"
    return [folder, started, state, model, differences, last, best]


def _figure(score: float) -> str:
    return f"{score:.3f}" if math.isfinite(score) else "not finite"
