"""The loop that every algorithm runs in, and what it asks of its surroundings."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from rlexp import console
from rlexp.config.schema import Config, TrainConfig
from rlexp.types import (
    Completion,
    Distribution,
    Example,
    Logprobs,
    Metrics,
    Objective,
    Outcome,
    Request,
    Sample,
    Sampling,
)


class Policy(Protocol):
    def refit(self) -> None: ...

    def generate(
        self, requests: Sequence[Request], sampling: Sampling
    ) -> list[list[Completion]]: ...

    def train(self, examples: Sequence[Example], objective: Objective, lr: float) -> Outcome: ...

    def measure(self, examples: Sequence[Example], objective: Objective) -> Outcome: ...

    def score_reference(
        self, examples: Sequence[Example], distribution: Distribution
    ) -> list[Logprobs]: ...

    def release_reference(self) -> None: ...


@dataclass(frozen=True)
class StepLog:
    metrics: Metrics = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)

    def add(self, section: str, metrics: Metrics) -> None:
        self.metrics.update({f"{section}/{name}": value for name, value in metrics.items()})

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add("timing", {phase: time.perf_counter() - start})


class Algorithm(Protocol):
    def step(self, step: int, lr: float, log: StepLog) -> None: ...

    def evaluate(self, step: int) -> Metrics: ...


def train(
    algorithm: Algorithm, config: Config, *, evaluates: bool, done: int = 0
) -> Iterator[tuple[int, StepLog]]:
    """Yields each step as it ends. Step 0 is the evaluation before training."""
    steps, first = config.train.steps, 0 if evaluates and not done else done + 1
    for step in console.progress("training", "step", range(first, steps + 1)):
        log = StepLog()
        if step:
            with log.timed("step"):
                algorithm.step(step, learning_rate(config.train, step), log)
        if evaluates and (step % config.eval.every == 0 or step == steps):
            with log.timed("evaluate"):
                log.add("validation", algorithm.evaluate(step))
        yield step, log


def learning_rate(config: TrainConfig, step: int) -> float:
    """Warm-up starts above 0, so that the first step is not wasted."""
    return config.lr * min(1, step / (config.warmup_steps + 1))
