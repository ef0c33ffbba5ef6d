"""The loop that every algorithm runs in: its steps, its evaluations and its learning rate."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rlexp import console
from rlexp.config.schema import Config, TrainConfig
from rlexp.types import Metrics, Sample

if TYPE_CHECKING:
    from rlexp.algorithms.base import Algorithm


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


def train(
    algorithm: Algorithm[Any, Any],
    config: Config,
    *,
    evaluates: bool,
    done: int = 0,
    on_trained: Callable[[int, StepLog], None] = lambda step, log: None,
) -> Iterator[tuple[int, StepLog]]:
    """Yields each step as it ends. Step 0 is the evaluation before training.

    `on_trained` is called between a step's last update and its evaluation.
    """
    steps, first = config.train.steps, 0 if evaluates and not done else done + 1
    for step in console.progress("training", "step", range(first, steps + 1)):
        log = StepLog()
        if step:
            with log.timed("step"):
                algorithm.step(step, learning_rate(config.train, step), log)
            on_trained(step, log)
        if evaluates and is_evaluated(config, step) and not log.fault:
            with log.timed("evaluate"):
                log.held_out = algorithm.evaluate(step, log)
        yield step, log


def is_evaluated(config: Config, step: int) -> bool:
    return step == config.train.steps or step % config.eval.every == 0


def learning_rate(config: TrainConfig, step: int) -> float:
    """Returns a step's learning rate.

    Warm-up starts above 0 and decay ends above it, so that no step is wasted.
    """
    if step <= config.warmup_steps:
        return config.lr * step / (config.warmup_steps + 1)
    progress = (step - 1 - config.warmup_steps) / (config.steps - config.warmup_steps)
    left = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.lr * (1 - (1 - config.min_lr_ratio) * (1 - left[config.schedule]))
