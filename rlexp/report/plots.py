"""Draws the runs' curves, one line for each run."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from rlexp.console import printable
from rlexp.report.runs import ERROR, Run

_STYLE = {
    "text.parse_math": False,  # a $ in a run's name is text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555")
_SMALLEST_EXCESS, _LARGEST_EXCESS = 1e-8, 1e3  # what is beyond them is drawn at the edge


@dataclass(frozen=True)
class Plot:
    file: Path
    caption: str


def draw_plots(runs: Sequence[Run], out: Path) -> list[Plot]:
    offline = [run for run in runs if run.config.get("algorithm.name") in ("dpo", "sft")]
    online = [run for run in runs if run not in offline]
    wanted = {"reward": online, "token_mult_prob_error": online, "loss": offline}
    if any(run.config["algorithm.name"] == "dpo" for run in offline):
        wanted |= {"accuracy": offline, "margin": offline}
    plots = []
    # A name in a script that the font lacks shows as boxes, and is readable on the page.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        for metric, shown in wanted.items():
            if shown:
                plots.append(Plot(out / f"{metric}.png", metric))
                _figure(metric, shown).savefig(plots[-1].file, dpi=130)
    return plots


def _figure(metric: str, runs: Sequence[Run]) -> Figure:
    columns = 3 if max(len(run.label) for run in runs) < 30 else 1
    figure = Figure((9, 3.9 + 0.22 * math.ceil(len(runs) / columns)), layout="constrained")
    titles = {f"train/{metric}": f"{metric}, training batches"}
    if any(run.series(f"validation/{metric}") for run in runs):
        titles[f"validation/{metric}"] = f"{metric}, held out"
    panels = figure.subplots(
        1, len(titles), sharey=True, squeeze=False, width_ratios=[2, 1][: len(titles)]
    )
    for axes, (name, title) in zip(panels[0], titles.items(), strict=True):
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        for index, run in enumerate(runs):
            steps, values = list(run.series(name)), list(run.series(name).values())
            values = [_excess(value) for value in values] if name == ERROR else values
            axes.plot(steps, values, **_look(index, markers=len(steps) <= 60))
        if name == ERROR:
            _error_axis(axes, runs)
    handles = [Line2D([], [], **_look(index, markers=True)) for index in range(len(runs))]
    labels = [textwrap.shorten(printable(run.label), 110, placeholder="...") for run in runs]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)
    return figure


def _look(index: int, *, markers: bool) -> dict[str, Any]:
    """Later lines are thinner and broken, so that curves which coincide can all be seen."""
    turn = index % 4
    return {
        "color": _COLOURS[index % len(_COLOURS)],
        "linewidth": (3, 1.8, 1.4, 1.2)[turn],
        "linestyle": ("-", "--", ":", "-.")[turn],
        "marker": "os^x"[turn] if markers else "",
        "markersize": (7, 4, 3, 4)[turn],
    }


def _excess(error: float) -> float:
    if math.isnan(error):
        return _LARGEST_EXCESS
    return min(max(error - 1, _SMALLEST_EXCESS), _LARGEST_EXCESS)


def _error_axis(axes: Axes, runs: Sequence[Run]) -> None:
    """Logarithmic in the distance from 1, so that 1.000001 and 1.4 can both be read."""
    shown = [_excess(value) for run in runs for value in run.series(ERROR).values()]
    low = math.floor(math.log10(min([*shown, 1e-7])))
    high = math.ceil(math.log10(max([*shown, 1])))
    powers = range(low, high + 1)
    labels = [f"{1 + 10.0**power:.{max(0, -power)}f}" for power in powers]
    if 10.0**low <= _SMALLEST_EXCESS:
        labels[0] = "1 (or nearly)"
    if 10.0**high >= _LARGEST_EXCESS:
        labels[-1] = "more, or NaN"
    axes.set(yscale="log", ylim=(10.0**low / 2, 10.0**high * 2))
    axes.set_yticks([10.0**power for power in powers], labels)
    axes.yaxis.set_minor_locator(NullLocator())
    for threshold in {run.status.get("error_threshold") for run in runs} - {None}:
        assert threshold is not None
        axes.axhline(threshold - 1, color="#b3261e", linewidth=1)
        where = {"transform": axes.get_yaxis_transform(), "ha": "right", "va": "bottom"}
        axes.text(0.995, threshold - 1, f"threshold {threshold}", color="#b3261e", fontdict=where)
