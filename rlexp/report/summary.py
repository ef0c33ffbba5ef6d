"""The tables: a row of figures for each run, and one for each comparison."""

import csv
import math
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlexp.console import printable
from rlexp.report.comparisons import Comparison
from rlexp.report.findings import final_score, seed_of
from rlexp.report.runs import Run
from rlexp.report.timing import idle_shares

# The columns that the console and the page show, with their headings and formats.
_SHOWN = {
    "run": ("run", "{}"),
    "set": ("set", "{}"),
    "state": ("state", "{}"),
    "steps": ("steps", "{}"),
    "validation_reward_first": ("held-out reward: first", "{:.3f}"),
    "validation_reward_last": ("last", "{:.3f}"),
    "validation_loss_first": ("held-out loss: first", "{:.4f}"),
    "validation_loss_last": ("last", "{:.4f}"),
    "validation_teacher_kl_first": ("held-out teacher KL: first", "{:.4f}"),
    "validation_teacher_kl_last": ("last", "{:.4f}"),
    "validation_accuracy_last": ("accuracy", "{:.3f}"),
    "best_score": ("best", "{:.3f}"),
    "best_step": ("at step", "{}"),
    "max_token_mult_prob_error": ("max prob error", "{:.6f}"),
    "median_step_seconds": ("s/step", "{:.1f}"),
    "tokens_per_second": ("tokens/s", "{:,.0f}"),
    "trainer_idle": ("idle: trainer", "{:.0%}"),
    "generator_idle": ("generator", "{:.0%}"),
    "folder": ("folder", "{}"),
}
_COMPARED = (
    *("key", "a", "b", "given", "difference", "low", "high", "seeds", "prompts", "verdict"),
    *("metric", "group"),
)
_CURVES = (
    "train/reward",
    "train/loss",
    "validation/reward",
    "validation/loss",
    "validation/accuracy",
)


def summarise(run: Run) -> dict[str, Any]:
    row: dict[str, Any] = {"run": run.name, "state": run.state, "steps": run.status["step"]}
    for metric in _CURVES:
        row |= _ends(run, metric)
    seconds = run.series("timing/step")
    _, tokens, taken = run.series("train/tokens").beside(seconds)
    scores, idle = run.held_out, idle_shares(run)
    best = next(iter(scores.ranking), None) if run.status["step"] else None
    return row | {
        "max_token_mult_prob_error": run.worst_error and run.worst_error[1],
        "error_threshold": run.status.get("error_threshold"),
        "median_step_seconds": float(np.median(seconds.values)) if seconds else None,
        "tokens_per_second": float(tokens.sum() / taken.sum()) if taken.any() else None,
        "error": run.status.get("error"),
        "folder": str(run.folder),
        "set": run.set_number or None,
        "best_step": best,
        "best_score": None if best is None else scores.by_step[best],
        **_ends(run, "validation/teacher_kl"),
        **{f"{side}_idle": idle.get(side) for side in ("trainer", "generator")},
    }


def _ends(run: Run, metric: str) -> dict[str, float | None]:
    values: list[float | None] = run.series(metric).values.tolist() or [None]
    name = metric.replace("/", "_")
    return {f"{name}_first": values[0], f"{name}_last": values[-1]}


def as_table(rows: Sequence[dict[str, Any]]) -> list[list[str]]:
    """Returns a heading row and the formatted figures, less the columns that no run has."""
    keys = [key for key in _SHOWN if any(row.get(key) is not None for row in rows)]
    within = os.path.commonpath([Path(row["folder"]).parent for row in rows])
    rows = [row | {"folder": os.path.relpath(row["folder"], within)} for row in rows]
    body = [[_cell(row.get(key), _SHOWN[key][1]) for key in keys] for row in rows]
    return [[_SHOWN[key][0] for key in keys], *body]


def _cell(value: Any, form: str) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return "not finite"
    return "" if value is None else form.format(value)


def write_summary(runs: Sequence[Run], file: Path) -> None:
    keys, rows = dict.fromkeys(key for run in runs for key in run.condition), []
    for run in runs:
        score = final_score([run], run.metric) if run.metric else None
        error = math.sqrt(score.of_prompts) if score else math.inf
        if run.metric and (logged := run.series(f"validation/{run.metric}_stderr")):
            error = float(logged.values[-1])
        ranked = {
            "seed": seed_of(run),
            "metric": run.metric,
            "score": score and score.value,
            "stderr": error if math.isfinite(error) else None,
        }
        own = summarise(run) | ranked
        rows.append(own | {key: run.condition.get(key) for key in keys if key not in own})
    _write_csv(list(rows[0]), rows, file)


def write_comparisons(comparisons: Sequence[Comparison], file: Path) -> None:
    rows = (
        vars(each)
        | {name: getattr(each.difference, name) for name in ("low", "high", "seeds", "prompts")}
        | {"difference": each.difference.value, "verdict": each.verdict}
        | {"group": each.group or None}
        for each in comparisons
    )
    _write_csv(_COMPARED, rows, file)


def _write_csv(columns: Sequence[str], rows: Iterable[dict[str, Any]], file: Path) -> None:
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream)
        writer.writerow(map(_inert, columns))
        writer.writerows([_inert(row[column]) for column in columns] for row in rows)


def _inert(cell: Any) -> Any:
    """Escapes a cell. A spreadsheet would run text that starts like a formula."""
    if not isinstance(cell, str) or re.fullmatch(r"-[\d.]+(?:e-?\d+)?", cell):
        return cell
    text = printable(cell)
    return f"'{text}" if cell.lstrip().startswith(("=", "+", "-", "@")) else text
