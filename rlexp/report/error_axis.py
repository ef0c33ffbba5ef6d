"""An axis that is logarithmic in the distance from 1, so that 1.000001 and 1.4 can both be read."""

import math

import numpy as np

from rlexp.report.charts import Chart

_SMALLEST, _LARGEST = 1e-8, 1e3  # what is beyond them is drawn at the edge


def excess(errors: np.ndarray) -> np.ndarray:
    return np.clip(errors - 1, _SMALLEST, _LARGEST)


def error_ticks(chart: Chart) -> dict[float, str]:
    """Returns the labels of the axis by their places, from the lowest to the highest."""
    curves = [curve for panel in chart.panels for curve in panel.training]
    shown = excess(np.concatenate([[1 + 2e-7, 2], *(curve.values for curve in curves)]))
    powers = range(math.floor(math.log10(shown.min())), math.ceil(math.log10(shown.max())) + 1)
    ticks = {10.0**power: f"{1 + 10.0**power:.{max(0, -power)}f}" for power in powers}
    edges = {_SMALLEST: "1 (or nearly)", _LARGEST: "more, or NaN"}
    return {place: edges.get(place, text) for place, text in ticks.items()}
