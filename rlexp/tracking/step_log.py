"""What an algorithm reports of one step: its metrics, timings and samples."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from rlexp.types import Metrics, Sample


@dataclass
class StepLog:
    """What an algorithm has to say about one step."""

    metrics: Metrics = field(default_factory=dict)
    samples: Sequence[Sample] = field(default_factory=list)
    held_out: Sequence[Sample] = field(default_factory=list)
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
