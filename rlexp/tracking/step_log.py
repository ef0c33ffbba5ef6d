"""What an algorithm reports of one step: its metrics, timings and samples."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from rlexp.datasets.items import Item
from rlexp.types import Metrics, Sample

HELD_OUT_SECTION = "validation"
Columns = dict[str, Sequence[float | None]]  # by metric: a value for each row, or None


@dataclass(frozen=True)
class RowScores:
    """What each held-out row added to the metrics, so that two runs can be compared row by row."""

    items: Sequence[Item]
    columns: Columns


def ratio_terms(sums: Sequence[float], counts: Sequence[float]) -> list[float]:
    """Returns a value for each row, whose mean is sum(sums) / sum(counts) and has its error."""
    if not sum(counts):
        return []
    ratio, usual = sum(sums) / sum(counts), fmean(counts)
    return [ratio + (own - ratio * count) / usual for own, count in zip(sums, counts, strict=True)]


def mean_with_error(name: str, terms: Sequence[float]) -> Metrics:
    """Returns a metric and its standard error. A row counts once, as its tokens go together."""
    metrics = {name: float(np.mean(terms))} if terms else {}
    if len(terms) > 1:
        metrics[f"{name}_stderr"] = float(np.std(terms, ddof=1) / len(terms) ** 0.5)
    return metrics


@dataclass
class StepLog:
    """What an algorithm has to say about one step."""

    metrics: Metrics = field(default_factory=dict)
    samples: Sequence[Sample] = field(default_factory=list)
    held_out: Sequence[Sample] = field(default_factory=list)
    row_scores: dict[str, RowScores] = field(default_factory=dict)  # by section
    worst: int | None = None  # the sample with the token on which the two sides differ most
    probe: Sequence[Sample] = field(default_factory=list)  # only if the samples are stale
    fault: Exception | None = None  # that cut the step short, and ends the run once that is saved

    @property
    def compared(self) -> Sequence[Sample]:
        """What both sides scored at the same weights. `worst` is an index into it."""
        return self.probe or self.samples

    def seconds(self, phase: str) -> float:
        return self.metrics.get(f"timing/{phase}", 0)

    def add(self, section: str, metrics: Metrics) -> None:
        self.metrics.update({f"{section}/{name}": value for name, value in metrics.items()})

    def add_row_scores(self, section: str, items: Sequence[Item], columns: Columns) -> None:
        self.row_scores.setdefault(section, RowScores(items, {})).columns.update(columns)

    def add_benchmark(self, name: str, own: StepLog) -> None:
        """Takes over an evaluation's figures, as those of a benchmark."""

        def moved(key: str) -> str:
            return key.replace(HELD_OUT_SECTION, f"{HELD_OUT_SECTION}/benchmark/{name}", 1)

        self.metrics |= {moved(key): v for key, v in own.metrics.items() if moved(key) != key}
        self.row_scores |= {moved(key): scores for key, scores in own.row_scores.items()}

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add("timing", {phase: self.seconds(phase) + time.perf_counter() - start})

    @contextmanager
    def paused(self, phase: str) -> Iterator[None]:
        """Leaves a stretch out of the phase that is being timed around it."""
        start = time.perf_counter()
        yield
        self.add("timing", {phase: self.seconds(phase) - (time.perf_counter() - start)})
