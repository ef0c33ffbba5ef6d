"""The algorithms as released, which drive a Policy. Each runs today's algorithm on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlexp.algorithms.dpo import DPO
from rlexp.algorithms.grpo import GRPO, GrpoConfig
from rlexp.algorithms.loop import StepLog
from rlexp.algorithms.policy_loss import PolicyLoss
from rlexp.algorithms.reference_cache import ReferenceCache
from rlexp.algorithms.sft import SFT, CrossEntropyLoss
from rlexp.algorithms.supply import RolloutSupply
from rlexp.compat.losses import DpoLoss, GrpoLoss, Likelihood, SftLoss
from rlexp.compat.protocols import Policy
from rlexp.compat.records import Outcome, as_examples
from rlexp.compat.rollouts import Sampler, SamplerAsCollector
from rlexp.config.schema import Config
from rlexp.data.batch import Batch
from rlexp.data.dataset import Dataset
from rlexp.data.encoding import Demonstration, Pair, Problem
from rlexp.errors import UsageError
from rlexp.runtime.futures import Future
from rlexp.training.shares import BatchResult
from rlexp.types import Distribution, Example

_RELEASED_LOSSES: dict[type, Any] = {PolicyLoss: GrpoLoss, CrossEntropyLoss: SftLoss}


def _as_clients(policy: Policy) -> Any:
    """Offers any object that follows the released protocol as the clients that algorithms use."""

    def passing(method: str) -> Callable[..., Future[BatchResult]]:
        def call(batch: Batch, loss: Any, *more: Any) -> Future[BatchResult]:
            if released := _RELEASED_LOSSES.get(type(loss)):
                loss = released(**vars(loss))
            outcome: Outcome = getattr(policy, method)(as_examples(batch), loss, *more)
            return Future.of(BatchResult(np.concatenate(outcome.logprobs), outcome.metrics))

        return call

    def logprobs(batch: Batch, distribution: Distribution) -> Future[np.ndarray]:
        return passing("measure")(batch, Likelihood(distribution)).then(lambda r: r.logprobs)

    def reference(batch: Batch, distribution: Distribution) -> Future[np.ndarray]:
        return Future.of(np.concatenate(policy.score_reference(as_examples(batch), distribution)))

    def blocking(method: str) -> Callable[[], Future[None]]:
        return lambda: Future.of(getattr(policy, method)())

    return SimpleNamespace(
        trainer=SimpleNamespace(
            train=passing("train"), measure=passing("measure"), logprobs=logprobs
        ),
        reference=SimpleNamespace(logprobs=reference, release=blocking("release_reference")),
        weight_sync=SimpleNamespace(push=blocking("refit")),
    )


def _assembled(algorithm: type, released: Any, **attributes: Any) -> Any:
    """A released algorithm has less than a Context, so only the parts that are used are set."""
    current: Any = object.__new__(algorithm)
    vars(current).update(dataset=released.dataset, clients=_as_clients(released.policy))
    vars(current).update(attributes)
    return current


@dataclass
class Grpo:
    config: Config
    settings: GrpoConfig
    dataset: Dataset[Problem]
    policy: Policy
    sampler: Sampler

    def step(self, step: int, lr: float, log: StepLog) -> None:
        if self.settings.custom_loss or self.settings.custom_advantages:
            raise UsageError("algorithm.custom_loss and custom_advantages need rlexp.train.")
        if self.config.train.staleness:
            raise UsageError("train.staleness needs rlexp.train.")
        earlier = log.samples
        self._current().step(step, lr, log)
        log.samples = [*earlier, *log.samples]

    def evaluate(self, step: int, log: StepLog) -> None:
        samples = self._current().evaluate(step, log)
        if not self.config.train.steps:
            log.samples = [*log.samples, *samples]

    def _current(self) -> GRPO:
        collector: Any = SamplerAsCollector(self.sampler)
        config = replace(self.config, algorithm=self.settings)
        supply = RolloutSupply(config, self.dataset, _as_clients(self.policy), collector)
        context = SimpleNamespace(collector=collector, functions={}, supply=supply)
        return _assembled(GRPO, self, config=config, settings=self.settings, context=context)


@dataclass
class Dpo:
    loss: DpoLoss
    dataset: Dataset[Pair]
    policy: Policy
    reference: ReferenceCache

    def score_reference(self, steps: range) -> None:
        self._current(context=SimpleNamespace(steps=steps)).start()

    def step(self, step: int, lr: float, log: StepLog) -> None:
        self._current().step(step, lr, log)

    def evaluate(self, step: int, log: StepLog) -> None:
        self._current().evaluate(step, log)

    def _current(self, **more: Any) -> DPO:
        return _assembled(DPO, self, loss=self.loss, cache=self.reference, **more)


@dataclass
class Sft:
    dataset: Dataset[Demonstration]
    policy: Policy

    def step(self, step: int, lr: float, log: StepLog) -> None:
        _assembled(SFT, self).step(step, lr, log)

    def evaluate(self, step: int, log: StepLog) -> None:
        _assembled(SFT, self).evaluate(step, log)


class Cache:
    def fill(self: Any, batches: Sequence[Sequence[Example]], policy: Policy) -> None:
        self.score(batches, _as_clients(policy).reference)
