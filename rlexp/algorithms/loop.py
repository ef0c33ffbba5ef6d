"""The loop that every algorithm runs in: its steps, its evaluations and its learning rate."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from rlexp import console
from rlexp.config.schema import Config, TrainConfig
from rlexp.tracking.step_log import StepLog

if TYPE_CHECKING:
    from rlexp.algorithms.base import Algorithm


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
