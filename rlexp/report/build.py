"""Writes a report: the plots, summary.csv, report.html, and the verdict on the console."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from rlexp import console
from rlexp.errors import UsageError
from rlexp.report.plots import Plot, draw_plots
from rlexp.report.runs import Run, read_runs
from rlexp.report.summary import as_table, summarise, write_csv
from rlexp.report.verdicts import Result, Verdict, judge


@dataclass(frozen=True)
class Report:
    runs: list[Run]
    verdicts: list[Verdict]

    @property
    def result(self) -> Result:
        found = {verdict.result for verdict in self.verdicts} or {Result.UNSURE}
        return next(
            result for result in (Result.FAIL, Result.UNSURE, Result.PASS) if result in found
        )

    @property
    def failed(self) -> bool:
        return self.result is Result.FAIL

    @property
    def headline(self) -> str:
        if not self.verdicts:
            return (
                "No two of these runs should have trained the same, so there is nothing to check."
            )
        count = sum(verdict.result is self.result for verdict in self.verdicts)
        outcome = {
            Result.PASS: "passed",
            Result.FAIL: "failed",
            Result.UNSURE: "had no clear result",
        }
        return f"{count} of {len(self.verdicts)} checks {outcome[self.result]}."


def write_report(folders: Sequence[Path], out: Path) -> Report:
    runs = read_runs(folders)
    report = Report(runs, judge(runs))
    rows = [summarise(run) for run in runs]
    page = out / "report.html"
    try:
        out.mkdir(parents=True, exist_ok=True)
        write_csv(rows, out / "summary.csv")
        page.write_text(_page(report, as_table(rows), draw_plots(runs, out)), encoding="utf-8")
    except OSError as error:
        raise UsageError(
            f"Cannot write the report to {out}: {error.strerror}. Use --out."
        ) from None

    console.say()
    console.table(as_table(rows))
    console.say()
    for verdict in report.verdicts:
        console.say(f"{verdict.result.upper()}  {verdict.text}")
    console.say(f"\nVerdict: {report.result.upper()}. {report.headline}")
    console.say(f"Report: {page.resolve()}")
    return report


def _page(report: Report, table: list[list[str]], plots: Sequence[Plot]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rlexp.report", ""), autoescape=True
    )
    keys = dict.fromkeys(key for run in report.runs for key in run.config)
    settings = {
        key: [json.dumps(run.config.get(key), ensure_ascii=False) for run in report.runs]
        for key in keys
    }
    html = environment.get_template("report.html.j2").render(
        report=report,
        table=table,
        images={plot.caption: base64.b64encode(plot.file.read_bytes()).decode() for plot in plots},
        varied={key: values for key, values in settings.items() if len(set(values)) > 1},
        shared={key: values[0] for key, values in settings.items() if len(set(values)) == 1},
    )
    return console.printable(html)
