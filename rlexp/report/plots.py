"""Draws charts and comparisons as pictures."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from rlexp.console import printable, shortened
from rlexp.report.charts import COLOURS, Chart, Curve, error_ticks, excess, legend_of
from rlexp.report.comparisons import Comparison

_STYLE = {
    "text.parse_math": False,  # a $ in a run's name is text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlesize": 10.5,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
_MOST_IN_LEGEND = 24
_MOST_INTERVALS = 40


def draw_plots(charts: Sequence[Chart], comparisons: Sequence[Comparison], out: Path) -> list[Path]:
    files = {out / f"{c.metric}.png": partial(figure_of, c) for c in charts if c.headline}
    if comparisons:
        files = {out / "comparisons.png": partial(_intervals_of, comparisons)} | files
    # A name in a script that the font lacks shows as boxes, and is readable on the page.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        for file, draw in files.items():
            draw().savefig(file, dpi=130)
    return list(files)


def _intervals_of(comparisons: Sequence[Comparison]) -> Figure:
    ordered = sorted(comparisons, key=lambda each: bool(each.given))
    shown = [each.best_first() for each in ordered[:_MOST_INTERVALS]]
    figure = Figure((9, 1.1 + 0.3 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for place, each in enumerate(shown):
        margin = each.difference.margin if math.isfinite(each.difference.margin) else None
        colour = COLOURS[0] if each.difference.excludes_zero else "#777777"
        axes.errorbar(each.lead, place, xerr=margin, fmt="o", color=colour)
    axes.axvline(0, color="black", linewidth=1)
    axes.set_yticks(range(len(shown)), [_one_line(each.title, 70) for each in shown])
    more = f", {len(shown)} of {len(ordered):,}" if len(shown) < len(ordered) else ""
    axes.set(
        xlabel=f"lead in {shown[0].metric}, with 95% intervals{more}", ylim=(len(shown) - 0.5, -0.5)
    )
    return figure


def figure_of(chart: Chart) -> Figure:
    labels = legend_of([chart])
    entries = {look: _one_line(text, 120) for look, text in list(labels.items())[:_MOST_IN_LEGEND]}
    columns = 3 if max(map(len, entries.values())) < 36 else 1
    height = 1.1 + 2.8 * len(chart.panels) + 0.22 * math.ceil(len(entries) / columns)
    figure = Figure((9, height), layout="constrained")
    width = 1 + any(panel.held_out for panel in chart.panels)
    grid = figure.subplots(
        len(chart.panels), width, sharey=True, squeeze=False, width_ratios=[2, 1][:width]
    )
    for row, panel in zip(grid, chart.panels, strict=True):
        where = f"{_one_line(panel.title, 60)}: " if panel.title else ""
        parts = {
            f"{where}{chart.metric}, training batches": panel.training,
            "held out": panel.held_out,
        }
        for axes, (title, curves) in zip(row, parts.items(), strict=False):
            thinned = any(curve.thinned for curve in curves)
            axes.set(title=title, xlabel="step (thinned, keeping peaks)" if thinned else "step")
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
            _draw(axes, curves, chart)
    handles = [Line2D([], [], **_look(look, markers=True)) for look in entries]
    more = f"The first {len(entries)} of {len(labels)}" if len(labels) > len(entries) else None
    figure.legend(handles, entries.values(), loc="outside lower center", ncols=columns, title=more)
    return figure


def _draw(axes: Axes, curves: Sequence[Curve], chart: Chart) -> None:
    scaled = excess if chart.is_error else lambda values: values
    for curve in curves:
        look = _look(curve.look, markers=len(curve.steps) <= 60)
        axes.plot(curve.steps, scaled(curve.values), **look)
        if curve.band:
            low, high = map(scaled, curve.band)
            axes.fill_between(curve.steps, low, high, color=look["color"], alpha=0.15, linewidth=0)
    if not chart.is_error:
        return
    ticks = error_ticks(chart)
    axes.set(yscale="log", ylim=(min(ticks) / 2, max(ticks) * 2))
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.yaxis.set_minor_locator(NullLocator())
    for threshold in chart.thresholds:
        axes.axhline(threshold - 1, color="#b3261e", linewidth=1)
        where = {"transform": axes.get_yaxis_transform(), "ha": "right", "va": "bottom"}
        axes.text(0.995, threshold - 1, f"threshold {threshold}", color="#b3261e", fontdict=where)


def _look(index: int, *, markers: bool) -> dict[str, Any]:
    """Returns a line's style.

    Later lines are thinner and broken, so that curves which coincide can all be seen.
    """
    turn = index and 1 + (index - 1) % 3
    return {
        "color": COLOURS[index % len(COLOURS)],
        "linewidth": (3, 1.8, 1.4, 1.2)[turn],
        "linestyle": ("-", "--", ":", "-.")[turn],
        "marker": "os^x"[turn] if markers else "",
        "markersize": (7, 4, 3, 4)[turn],
    }


def _one_line(text: str, width: int) -> str:
    return shortened(printable(" ".join(text.split())), width)
