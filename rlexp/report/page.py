"""The report as one HTML file that needs no network, and as Markdown."""

import base64
import hashlib
import json
import math
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from rlexp.console import printable
from rlexp.report.charts import COLOURS, Chart, Curve
from rlexp.report.error_axis import error_ticks, excess
from rlexp.report.report import Report
from rlexp.report.samples import pick_samples
from rlexp.report.summary import phase_seconds

_SAMPLE_BYTES = 6_000_000  # of samples.jsonl, over all runs


def html_page(report: Report) -> str:
    # Plotly's source is inside a script element, which these two would end or confuse.
    plotly = resources.files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8")
    own = resources.files(__package__).joinpath("page.js").read_text("utf-8")
    scripts = [re.sub("<(?=/script|!--)", r"\\x3c", script) for script in (plotly, own)]
    hashes = [base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts]
    settings = _settings(report)
    return _template("report.html.j2").render(
        report=report,
        varied={key: values for key, values in settings.items() if len(set(values)) > 1},
        shared={key: values[0] for key, values in settings.items() if len(set(values)) == 1},
        data=_data(report),
        scripts=map(Markup, scripts),
        allowed=" ".join(f"'sha256-{each}'" for each in hashes),
    )


def markdown_page(report: Report, pictures: Sequence[Path]) -> str:
    def text(raw: str) -> str:
        escaped = re.sub(r"([\\`*\[\]<>|&~$@#!]|(?<!\w)_|_(?!\w)|:(?=//))", r"\\\1", printable(raw))
        return re.sub(r"\n *", "<br>", escaped)

    heading, *rows = (f"| {' | '.join(map(text, row))} |" for row in report.table)
    lines = [f"## {report.result.capitalize()}: {text(report.headline)}", ""]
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


def _settings(report: Report) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for run in report.runs for key in run.config)
    return {
        key: [json.dumps(run.config.get(key), ensure_ascii=False) for run in report.runs]
        for key in keys
    }


def _data(report: Report) -> dict[str, Any]:
    runs = [
        {
            "name": run.name,
            "threshold": run.error_threshold,
            "phases": phase_seconds(run),
            "samples": pick_samples(run, min(_SAMPLE_BYTES // len(report.runs), 1_500_000)),
        }
        for run in report.runs
    ]
    return {"colours": COLOURS, "charts": list(map(_chart, report.charts)), "runs": runs}


def _chart(chart: Chart) -> dict[str, Any]:
    def curve(each: Curve) -> dict[str, Any]:
        rows = [each.values, *(each.band or ())]
        values, *band = (_rounded(excess(row) if chart.is_error else row) for row in rows)
        names = {"name": each.name, "remark": each.remark, "look": each.look}
        return names | {"steps": each.steps.tolist(), "values": values, "band": band}

    parts = [
        {"title": ", ".join(filter(None, (panel.title, part))), "curves": list(map(curve, curves))}
        for panel in chart.panels
        for part, curves in (("training batches", panel.training), ("held out", panel.held_out))
        if any(len(each.steps) for each in curves) and (chart.headline or curves is panel.training)
    ]
    ticks = list(error_ticks(chart).items()) if chart.is_error else None
    return {"metric": chart.metric, "parts": parts, "ticks": ticks, "thresholds": chart.thresholds}


def _rounded(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.4g}") if math.isfinite(value) else None for value in values.tolist()]
