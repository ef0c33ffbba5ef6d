"""What to draw, whatever draws it: seeds become a band, and a second swept key becomes panels."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlexp.config.keys import keys_with
from rlexp.config.schema import Trait
from rlexp.report.findings import grouped
from rlexp.report.metrics import ERROR
from rlexp.report.runs import Run
from rlexp.tracking.commentary import REWARD_PART, SET_SCORE
from rlexp.tracking.names import label
from rlexp.tracking.scores import held_out_names

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555", "#8c6d31")
_BUCKETS = 200
_MOST_PANELS = 12
_FIRST = ("reward", "token_mult_prob_error")
DETAILS = (
    *("grad_norm", "truncation_rate", "mean_gen_tokens_per_sample", "approx_entropy"),
    *(
        "stale_prob_error",
        "turns",
        "contexts",
        "tool_errors",
        "agent_faults",
        "route_flips",
        "expert_load_max",
    ),
)


@dataclass(frozen=True)
class Curve:
    name: str
    look: int  # the same for one value of the swept key in every panel
    steps: np.ndarray
    values: np.ndarray
    band: tuple[np.ndarray, np.ndarray] | None  # the lowest and highest seed
    runs: Sequence[Run] = ()
    seeds: Sequence["Curve"] = ()  # each run's own curve, where there are several
    thinned: bool = False


@dataclass(frozen=True)
class Panel:
    title: str
    training: list[Curve]
    held_out: list[Curve]


@dataclass(frozen=True)
class Chart:
    metric: str
    panels: list[Panel]
    thresholds: list[float]
    headline: bool  # whether it also becomes a picture

    @property
    def is_error(self) -> bool:
        return f"train/{self.metric}" == ERROR

    def points(self) -> list[tuple[str, int, float]]:
        return [
            (f"{panel.title} {curve.name}".strip(), int(step), float(value))
            for panel in self.panels
            for curve in [c for c in panel.training if len(c.steps)] or panel.held_out
            for step, value in zip(curve.steps, curve.values, strict=True)
        ]


def make_charts(runs: Sequence[Run]) -> list[Chart]:
    if max(run.set_number for run in runs) > _MOST_PANELS:
        runs = [replace(run, set_number=0, varied={"run": run.name}) for run in runs]
    leading = [name for run in runs for name in run.charts]
    order = dict.fromkeys([*_FIRST, *leading])
    wanted = {name: [run for run in runs if name in run.charts] for name in order}
    sets = dict.fromkeys(m[0] for run in runs for m in map(SET_SCORE.fullmatch, run.metrics) if m)
    chosen = (run.metric for run in runs if run.metric not in order)
    scored = [*filter(None, chosen), *held_out_names(sets)]  # They may have no training curve.
    details = [*scored, *_reward_parts(runs), *DETAILS]
    for name in details:
        split = "validation" if name in scored else "train"
        wanted[name] = [run for run in runs if run.series(f"{split}/{name}")]
    line_key = _line_key(runs)
    looks = {
        name: look for look, name in enumerate(dict.fromkeys(_names(r, line_key)[1] for r in runs))
    }
    charts = []
    for metric, shown in ((metric, shown) for metric, shown in wanted.items() if shown):
        panels = []
        for members in grouped(shown, lambda run: _names(run, line_key)[0]):
            lines = [
                (_names(line[0], line_key)[1], line)
                for line in grouped(members, lambda run: _names(run, line_key)[1])
            ]
            training, held_out = (
                [_curve(name, looks[name], line, f"{part}/{metric}") for name, line in lines]
                for part in ("train", "validation")
            )
            held_out = [curve for curve in held_out if len(curve.steps)]
            panels.append(Panel(_names(members[0], line_key)[0], training, held_out))
        parts = (part for run in shown for part in run.by_threshold())
        thresholds = {part.status.get("error_threshold", 0) for part in parts} - {0}
        charts.append(Chart(metric, panels, sorted(thresholds), metric not in details))
    return charts


def legend_of(charts: Sequence[Chart]) -> dict[int, str]:
    """Returns each line's label by its look. It says what the line is, over all panels."""
    curves = [curve for chart in charts for panel in chart.panels for curve in panel.training]
    labels = {}
    for look in sorted({curve.look for curve in curves}):
        own = [curve for curve in curves if curve.look == look]
        runs = {run.folder: run for curve in own for run in curve.runs}
        states = Counter(run.state for run in runs.values() if run.state != "finished")
        remarks = [f"{n} {state}" if len(runs) > 1 else state for state, n in states.items()]
        if (seeds := max(len(curve.runs) for curve in own)) > 1:
            kind = "worst" if all(chart.is_error for chart in charts) else "mean"
            remarks.insert(0, f"{kind} of {seeds} runs")
        labels[look] = f"{own[0].name} ({', '.join(remarks)})" if remarks else own[0].name
    return labels


def _reward_parts(runs: Sequence[Run]) -> list[str]:
    """Returns the metrics of the parts of a reward. A single part is the reward itself."""
    parts = ([name for name in run.metrics if REWARD_PART.fullmatch(name)] for run in runs)
    names = (name.removeprefix("train/") for own in parts if len(own) > 1 for name in own)
    return list(dict.fromkeys(names))


def _line_key(runs: Sequence[Run]) -> str | None:
    """Returns the swept key whose values share a panel, or None if all runs share one."""
    keys = list(dict.fromkeys(key for run in runs for key in run.condition))
    if len(keys) < 2:
        return None
    key = next((key for key in reversed(keys) if key.startswith(keys_with(Trait.LAYOUT))), keys[-1])
    panels = len({_names(run, key)[0] for run in runs})
    conditions = len({_names(run, key) for run in runs})
    return key if panels <= min(_MOST_PANELS, conditions / 1.5) else None


def _names(run: Run, line_key: str | None) -> tuple[str, str]:
    """Returns the names of a run's panel and of its line."""
    condition, own_set = run.condition, f"set {run.set_number}" if run.set_number else ""
    if line_key is None:
        return own_set, label(condition) or ("all seeds" if run.varied else run.name)
    line = {line_key: condition.pop(line_key, "default")}
    return ": ".join(filter(None, (own_set, label(condition)))), label(line)


def _curve(name: str, look: int, runs: Sequence[Run], metric: str) -> Curve:
    series = [run.series(metric) for run in runs]
    steps, places = np.unique(np.concatenate([s.steps for s in series]), return_inverse=True)
    values = np.concatenate([each.values for each in series])
    if metric == ERROR:
        values = np.nan_to_num(values, nan=np.inf, posinf=np.inf)
    low, high = np.full(len(steps), np.inf), np.full(len(steps), -np.inf)
    with np.errstate(invalid="ignore"):
        np.minimum.at(low, places, values)
        np.maximum.at(high, places, values)
    # For the error the line is the worst seed, since a mean would hide one that went wrong.
    line = high if metric == ERROR else np.bincount(places, values) / np.bincount(places)
    kept = _extremes([line, low, high] if len(runs) > 1 else [line])
    band = (low[kept], high[kept]) if len(runs) > 1 else None
    seeds = [_curve(run.name, look, [run], metric) for run in runs] if len(runs) > 1 else []
    return Curve(name, look, steps[kept], line[kept], band, runs, seeds, len(kept) < len(steps))


def _extremes(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Thins to the ends and each stretch's lowest and highest point, so that no spike is lost."""
    count = len(rows[0])
    if count <= 2 * _BUCKETS:
        return np.arange(count)
    width = -(-count // _BUCKETS)
    kept = [np.array([0, count - 1])]
    for row in rows:
        stretches = np.pad(row, (0, -count % width), "edge").reshape(-1, width)
        starts = np.arange(0, count, width)
        gaps = np.isnan(stretches)  # a skipped update, which must neither go nor hide a spike
        lowest, highest = np.where(gaps, np.inf, stretches), np.where(gaps, -np.inf, stretches)
        kept += [starts + lowest.argmin(1), starts + highest.argmax(1)]
        kept.append((starts + gaps.argmax(1))[gaps.any(1)])
    return np.unique(np.concatenate(kept))


_SMALLEST, _LARGEST = 1e-8, 1e3  # what is beyond them is drawn at the edge


def excess(errors: np.ndarray) -> np.ndarray:
    """Returns the distance from 1, on whose logarithm both 1.000001 and 1.4 can be read."""
    return np.clip(errors - 1, _SMALLEST, _LARGEST)


def error_ticks(chart: Chart) -> dict[float, str]:
    """Returns the labels of the axis by their places, from the lowest to the highest."""
    curves = [curve for panel in chart.panels for curve in panel.training]
    shown = excess(np.concatenate([[1 + 2e-7, 2], *(curve.values for curve in curves)]))
    powers = range(math.floor(math.log10(shown.min())), math.ceil(math.log10(shown.max())) + 1)
    ticks = {10.0**power: f"{1 + 10.0**power:.{max(0, -power)}f}" for power in powers}
    edges = {_SMALLEST: "1 (or nearly)", _LARGEST: "more, or NaN"}
    return {place: edges.get(place, text) for place, text in ticks.items()}
