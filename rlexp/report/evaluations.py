"""Reads what each held-out prompt scored in a run's evaluations."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from rlexp.errors import UsageError
from rlexp.report.runs import Run
from rlexp.report.statistics import Scores
from rlexp.report.steps import lines_of_step
from rlexp.tracking.folder import HELD_OUT, SAMPLES, SCORES
from rlexp.tracking.scores import split_metric

_read = WeakKeyDictionary[Run, dict[tuple[str, int], Scores]]()


@dataclass(frozen=True)
class Evaluation:
    """One set of held-out rows at one step."""

    rows: list[str]  # their places, or for an older run their prompts
    keys: list[str]  # equal for the same row in two runs
    scores: dict[str, list[float | None]]  # by metric
    is_older: bool = False  # If so, its keys are of another kind, and only the rows' order holds.


def read_evaluation(run: Run, step: int, section: str = "") -> Evaluation | None:
    """Reads the held-out rows, or those of a section such as `benchmark/NAME/`."""
    for record in _records(run, SCORES, step):
        if f"{record['section']}/" == f"validation/{section}":
            return Evaluation(record["rows"], _numbered(record["hashes"]), record["scores"])
    return None if section else _from_samples(run, step)


def held_out_samples(run: Run, step: int, section: str = "") -> Iterator[dict[str, Any]]:
    """Yields a sample for each episode. An agent's has its last context, or what it returned."""
    for *_, sample in by_episode(_records(run, SAMPLES if run.only_evaluates else HELD_OUT, step)):
        source = sample.get("source", "")
        if section == (f"{source}/" if source.startswith("benchmark/") else ""):
            returned = sample.get("returned")
            yield sample if returned is None else sample | {"completion": returned}


def by_episode(samples: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """Yields the lines of each episode, which are several where an agent had several contexts."""
    lines: list[dict[str, Any]] = []
    for sample in samples:
        if lines and not sample.get("context"):
            yield lines
            lines = []
        lines.append(sample)
    if lines:
        yield lines


def row_of(sample: dict[str, Any]) -> str:
    return str(sample.get("row", sample["prompt"]))


def scores_at(run: Run, metric: str, step: int) -> Scores:
    """Returns a logged held-out metric, with each prompt's part in it if the run has those."""
    known = _read.setdefault(run, {})
    if (metric, step) not in known:
        known[metric, step] = _scores(run, metric, step)
    return known[metric, step]


def _scores(run: Run, metric: str, step: int) -> Scores:
    value, error = (run.series(f"validation/{metric}{end}").at(step) for end in ("", "_stderr"))
    section, name = split_metric(metric)
    if value is None or not (found := read_evaluation(run, step, section)):
        return Scores(math.nan if value is None else value, error)
    values = np.array(found.scores.get(name, ()), float)
    if (is_scored := np.isfinite(values)).sum() < 2:
        return Scores(value, error)
    keys, values = np.array(list(map(hash, found.keys)))[is_scored], values[is_scored]
    if not math.isclose(values.mean(), value, abs_tol=1e-9):  # as with unscored completions
        values += value - values.mean()
    return Scores(value, error, keys, values)


def _from_samples(run: Run, step: int) -> Evaluation | None:
    """Averages a prompt's samples, for a run from before held_out_scores.jsonl."""
    rows, scores = list[str](), dict[str, dict[int, float]]()
    for row, samples in groupby(held_out_samples(run, step), row_of):
        values: dict[str, list[float]] = {}
        for sample in samples:
            parts = {f"reward/{name}": v for name, v in sample.get("rewards", {}).items()}
            for name, value in {"reward": sample["reward"], **parts}.items():
                if value is not None:
                    values.setdefault(name, []).append(value)
        for name, own in values.items():
            scores.setdefault(name, {})[len(rows)] = fmean(own)
        rows.append(row)
    columns = {name: list(map(own.get, range(len(rows)))) for name, own in scores.items()}
    return Evaluation(rows, _numbered(rows), columns, is_older=True) if rows else None


def _numbered(keys: list[str]) -> list[str]:
    """Tells repeated rows apart by their order."""
    if len(set(keys)) == len(keys):
        return keys
    seen, numbered = Counter[str](), []
    for key in keys:
        numbered.append(f"{key}\0{seen[key]}" if seen[key] else key)
        seen[key] += 1
    return numbered


def _records(run: Run, log: str, step: int) -> Iterator[dict[str, Any]]:
    try:
        yield from map(json.loads, lines_of_step(run.folder / log, step))
    except ValueError:
        raise UsageError(f"{run.folder / log} has a damaged line at step {step}.") from None
