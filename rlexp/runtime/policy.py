"""The workers of a run, behind the calls that an algorithm makes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlexp.parallel.groups import Alone
from rlexp.runtime.actors import Placement, start_actors
from rlexp.runtime.worker import Worker, WorkerSpec, release_memory
from rlexp.types import (
    Completion,
    Distribution,
    Example,
    Logprobs,
    Objective,
    Outcome,
    Request,
    Sampling,
)


@dataclass(frozen=True)
class Policy:
    """A model being trained, wherever its ranks are."""

    _call: Callable[..., Any]

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        return self._call("generate", requests, sampling)

    def train(self, examples: Sequence[Example], objective: Objective, lr: float) -> Outcome:
        return self._call("train", examples, objective, lr)

    def measure(self, examples: Sequence[Example], objective: Objective) -> Outcome:
        return self._call("measure", examples, objective)

    def score_reference(
        self, examples: Sequence[Example], distribution: Distribution
    ) -> list[Logprobs]:
        return self._call("score_reference", examples, distribution)

    def release_reference(self) -> None:
        self._call("release_reference")


@contextmanager
def start_policy(spec: WorkerSpec, placement: Placement) -> Iterator[Policy]:
    """One rank runs in this process, which spares Ray's start-up. More run on Ray."""
    if placement.ranks > 1:
        with start_actors(placement) as actors:
            actors.host(partial(Worker, spec))
            yield Policy(actors.call)
        return
    workers = [Worker(spec, Alone())]
    try:
        yield Policy(lambda method, *args: getattr(workers[0], method)(*args))
    finally:
        workers.clear()  # the next job of a sweep needs the memory, whoever still holds the policy
        release_memory()
