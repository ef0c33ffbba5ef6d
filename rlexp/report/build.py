"""Writes a report: the pictures, the tables, report.html, report.md, and the console's verdict."""

from collections.abc import Sequence
from pathlib import Path

from rlexp import console
from rlexp.errors import UsageError
from rlexp.report.charts import make_charts
from rlexp.report.comparisons import compare_settings
from rlexp.report.page import html_page, markdown_page
from rlexp.report.plots import draw_plots
from rlexp.report.report import Report
from rlexp.report.runs import read_runs, unstarted_jobs
from rlexp.report.summary import as_table, summarise, write_comparisons, write_summary
from rlexp.report.verdicts import judge

PAGE = "report.html"


def make_report(folders: Sequence[Path], metric: str | None = None) -> Report:
    runs = read_runs(folders, metric)
    verdicts, table = judge(runs, unstarted_jobs(folders)), as_table(list(map(summarise, runs)))
    return Report(runs, verdicts, make_charts(runs), table, compare_settings(runs))


def write_page(report: Report, out: Path, *, live: bool = False) -> Path:
    """Replaces the page in one step, as a browser may be loading it."""
    draft = out / f".{PAGE}"
    draft.write_text(html_page(report, live=live), encoding="utf-8")
    return draft.replace(out / PAGE)


def write_report(folders: Sequence[Path], out: Path, metric: str | None = None) -> Report:
    report = make_report(folders, metric)
    try:
        out.mkdir(parents=True, exist_ok=True)
        write_summary(report.runs, out / "summary.csv")
        write_comparisons(report.comparisons, out / "comparisons.csv")
        pictures = draw_plots(report.charts, report.comparisons, out)
        page = write_page(report, out)
        page.with_suffix(".md").write_text(markdown_page(report, pictures), encoding="utf-8")
    except OSError as error:
        raise UsageError(
            f"Cannot write the report to {out}: {error.strerror}. Use --out."
        ) from None

    console.say()
    console.table(report.table)
    console.say()
    for verdict in report.verdicts:
        console.say(f"{verdict.result.upper()}  {verdict.text}")
    for answer in report.answers:
        console.say(f"\n{answer}")
    console.say(f"\nVerdict: {report.result.upper()}. {report.headline}")
    console.say(f"Report: {page.resolve()}")
    return report
