"""The report as one HTML file that needs no network, and as Markdown."""

import base64
import hashlib
import json
import math
import re
from collections.abc import Sequence
from datetime import datetime
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from rlexp.console import printable
from rlexp.report.answers import interval
from rlexp.report.charts import COLOURS, DETAILS, Chart, Curve, error_ticks, legend_of
from rlexp.report.comparisons import Comparison
from rlexp.report.metrics import ERROR
from rlexp.report.report import Report
from rlexp.report.samples import (
    held_out_steps,
    pick_held_out,
    pick_prompts,
    pick_samples,
    thumbnails,
    training_steps,
    worst_tokens,
)
from rlexp.report.timing import idle_shares, phase_seconds
from rlexp.tracking.scores import sign_of

_SAMPLE_BYTES = 6_000_000  # of samples.jsonl, over all runs
_WORST_TOKENS = 4_000  # over all runs
_MOST_RUNS_ALONE = 100  # Past this, the page holds only the mean of seeds.
_MOST_INTERVALS = 200
_SCRIPTS = ("common", "charts", "phases", "samples", "prompts", "start")


def html_page(report: Report, *, live: bool = False) -> str:
    """Returns the page. A `live` one loads itself anew from time to time."""
    # Plotly's source is inside a script element, which these two would end or confuse.
    plotly = resources.files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8")
    folder = resources.files(__package__).joinpath("scripts")
    own = "\n".join(folder.joinpath(f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    scripts = [re.sub("<(?=/script|!--)", r"\\x3c", script) for script in (plotly, own)]
    hashes = [base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts]
    settings = _settings(report)
    return _template("report.html.j2").render(
        report=report,
        varied={key: values for key, values in settings.items() if len(set(values)) > 1},
        shared={key: values[0] for key, values in settings.items() if len(set(values)) == 1},
        data=_data(report) | {"live": live},
        intervals=_intervals(report.comparisons),
        written=datetime.now().astimezone(),
        numbers={run.folder: number for number, run in enumerate(report.runs)},
        scripts=map(Markup, scripts),
        allowed=" ".join(f"'sha256-{each}'" for each in hashes),
    )


def markdown_page(report: Report, pictures: Sequence[Path]) -> str:
    def text(raw: str) -> str:
        escaped = re.sub(r"([\\`*\[\]<>|&~$@#!]|(?<!\w)_|_(?!\w)|:(?=//))", r"\\\1", printable(raw))
        return re.sub(r"\n *", "<br>", escaped)

    heading, *rows = (f"| {' | '.join(map(text, row))} |" for row in report.table)
    lines = [f"## {report.result.capitalize()}: {text(report.headline)}", ""]
    lines += [text(report.subject), ""]
    lines += [f"{text(answer)}\n" for answer in report.answers]
    lines += [f"- **{v.result.capitalize()}.** {text(v.text)}" for v in report.verdicts]
    lines += ["", heading, "|---" * len(report.table[0]) + "|", *rows, ""]
    lines += [f"![{picture.stem}]({picture.name})" for picture in pictures]
    return "\n".join(lines) + "\n"


def _template(name: str) -> jinja2.Template:
    def finalize(value: Any) -> Any:
        return printable(value) if type(value) is str else value

    loader = jinja2.PackageLoader("rlexp.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, finalize=finalize)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template(name)


def _intervals(comparisons: Sequence[Comparison]) -> list[list[dict[str, Any]]]:
    """Returns the averages and the other comparisons, placed in percent of a common axis."""
    parts = [
        [each.best_first() for each in comparisons if bool(each.given) == at][:_MOST_INTERVALS]
        for at in (False, True)
    ]
    ends = [
        each.lead + side * each.difference.margin if side else each.lead
        for part in parts
        for each in part
        for side in (-1, 0, 1)
    ]
    finite = [0, *filter(math.isfinite, ends)]
    low, span = min(finite), (max(finite) - min(finite)) or 1

    def place(value: float) -> float:
        return round(min(max(2 + 96 * (value - low) / span, 0), 100), 2)

    def drawn(each: Comparison) -> dict[str, Any]:
        found = each.difference
        places = {"low": -found.margin, "value": 0, "high": found.margin}
        return {name: place(each.lead + offset) for name, offset in places.items()} | {
            "zero": place(0),
            "title": each.title,
            "figures": interval(found, sign_of(each.metric)),
            "is_clear": found.excludes_zero,
        }

    return [list(map(drawn, part)) for part in parts]


def _settings(report: Report) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for run in report.runs for key in run.config)
    return {
        key: [json.dumps(run.config.get(key), ensure_ascii=False) for run in report.runs]
        for key in keys
    }


def _data(report: Report) -> dict[str, Any]:
    count = len(report.runs)
    budget = min(_SAMPLE_BYTES // count, 1_500_000)
    steps = {"training": training_steps(report.runs), "held_out": held_out_steps(report.runs)}
    followed = pick_prompts(report.runs, steps["held_out"])
    runs = [
        {
            "name": run.name,
            "state": run.state,
            "threshold": run.error_threshold,
            "phases": phase_seconds(run),
            "idle": idle_shares(run),
            "training": pick_samples(run, budget, steps["training"]),
            "held_out": pick_held_out(run, budget // 4, steps["held_out"]),
            "worst": worst_tokens(run, max(_WORST_TOKENS // count, 4)),
            "seed": run.config.get("seed"),
            "prompts": followed.get(run),
        }
        for run in report.runs
    ]
    numbers = {run.folder: number for number, run in enumerate(report.runs)}
    return {
        "colours": COLOURS,
        "legend": list(legend_of(report.charts).items()),
        "charts": [_chart(chart, numbers) for chart in report.charts],
        "runs": runs,
        "thumbnails": thumbnails(report.runs, runs),
    }


def _chart(chart: Chart, numbers: dict[Path, int]) -> dict[str, Any]:
    parts = [
        {
            "title": ", ".join(filter(None, (panel.title, part))),
            "curves": [_curve(curve, chart, numbers) for curve in curves],
        }
        for panel in chart.panels
        for part, curves in (("training batches", panel.training), ("held out", panel.held_out))
        if any(len(each.steps) for each in curves)
        and (curves is panel.training or chart.metric not in DETAILS)
    ]
    ticks = list(error_ticks(chart).items()) if chart.is_error else None
    return {"metric": chart.metric, "parts": parts, "ticks": ticks, "thresholds": chart.thresholds}


def _curve(curve: Curve, chart: Chart, numbers: dict[Path, int]) -> dict[str, Any]:
    """Values go to the page unrounded, so that whatever digits it prints are true."""
    seeds = curve.seeds if len(numbers) <= _MOST_RUNS_ALONE else ()
    own = [numbers[run.folder] for run in curve.runs]
    return {
        "name": curve.name,
        "look": curve.look,
        "runs": own,
        "steps": curve.steps.tolist(),
        "values": _finite(curve.values),
        "band": list(map(_finite, curve.band or ())),
        "seeds": [_curve(seed, chart, numbers) for seed in seeds],
        "worst": [own[i] for i in _worst_runs(curve)] if chart.is_error and curve.seeds else None,
        "thinned": curve.thinned,
    }


def _worst_runs(curve: Curve) -> list[int]:
    """Returns, for each point of an error's curve, which of its runs had that error."""
    errors = np.full((len(curve.runs), len(curve.steps)), -np.inf)
    for row, run in zip(errors, curve.runs, strict=True):
        series = run.series(ERROR)
        _, ours, theirs = np.intersect1d(curve.steps, series.steps, return_indices=True)
        row[ours] = series.values[theirs]
    return errors.argmax(0).tolist()  # It takes NaN for the largest.


def _finite(values: np.ndarray) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]
