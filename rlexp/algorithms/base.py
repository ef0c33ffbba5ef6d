"""What an algorithm's module must define, and what the run gives it.

Every module of this package is imported to find the settings, before torch is. So one that needs
torch imports it inside the function that does.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, cast

from rlexp.config.schema import AlgorithmConfig, Config
from rlexp.tracking.step_log import StepLog
from rlexp.types import Once, every_time

if TYPE_CHECKING:
    from rlexp.chat.encoding import Reader
    from rlexp.chat.format import ChatFormat
    from rlexp.datasets.corpus import Corpus
    from rlexp.datasets.dataset import Dataset
    from rlexp.datasets.items import Item
    from rlexp.datasets.rows import Row
    from rlexp.rollouts.collector import RolloutCollector
    from rlexp.rollouts.supply import RolloutSupply
    from rlexp.runtime.clients import Clients
    from rlexp.runtime.worker import TrainerWorker
    from rlexp.types import Sample
    from rlexp.usercode.functions import UserFunction

Settings = TypeVar("Settings", bound=AlgorithmConfig)
# A tokenised row has a field `truncated`, and may have `notes` and, for `rlexp data`, `examples`.
Encoded = TypeVar("Encoded")


@dataclass(frozen=True)
class Context(Generic[Encoded]):
    config: Config
    dataset: Dataset[Encoded]
    clients: Clients[TrainerWorker]
    folder: Path  # the run's
    steps: range  # those that are left to do
    collector: RolloutCollector | None = None  # if the settings ask for a generator
    functions: Mapping[str, UserFunction] = field(default_factory=dict)  # by `custom_` setting
    supply: RolloutSupply | None = None  # if there is a collector
    in_16_bits: bool = False  # whether the trainer or the generator computes so
    reference_chat: ChatFormat | None = None
    benchmark_collectors: Mapping[str, RolloutCollector] = field(default_factory=dict)  # by name
    once: Once = field(default=every_time)  # for the evaluation before training


class Algorithm(ABC, Generic[Settings, Encoded]):
    """Owns the form of its rows, its step and its evaluation. It knows nothing of ranks."""

    settings_type: ClassVar[type[AlgorithmConfig]]
    charts: ClassVar[tuple[str, ...]] = ("loss",)  # the metrics that lead its report

    def __init__(self, context: Context[Encoded]) -> None:
        self.context, self.config, self.dataset = context, context.config, context.dataset
        self.clients, self.settings = context.clients, cast(Settings, context.config.algorithm)

    @property
    def collector(self) -> RolloutCollector:
        assert self.context.collector is not None, "The algorithm's needs have no group_size."
        return self.context.collector

    @property
    def supply(self) -> RolloutSupply:
        assert self.context.supply is not None, "The algorithm's needs have no group_size."
        return self.context.supply

    @staticmethod
    @abstractmethod
    def row_reader(config: Config) -> Callable[[Row], Item]:
        """Returns the function that understands a stored row as text."""

    @staticmethod
    @abstractmethod
    def encode(item: Item, config: Config, policy: Reader, reference: Reader | None) -> Encoded:
        """Tokenises one row, or raises UnusableRowError to have it left out and counted.

        A sweep's jobs share the result, and that of `row_reader`. So neither may depend on the
        seed, the layout, or any `train` setting but `max_length`.
        """

    @staticmethod
    def data_notes(corpus: Corpus) -> list[str]:
        """Returns warnings about how the rows were understood."""
        return []

    def held_out_sets(self) -> Iterator[tuple[str, Sequence[int], list[Item]]]:
        """Yields all held-out rows and, in a mix, each source's: its section, indices and items."""
        items, by_source = self.dataset.held_out_items, self.dataset.held_out_by_source()
        yield "validation", range(len(self.dataset.held_out)), list(items)
        for name, indices in by_source.items():
            yield f"validation/source/{name}", indices, [items[index] for index in indices]

    def evaluate_all(self, step: int, log: StepLog) -> Sequence[Sample]:
        """Evaluates on the held-out rows, and then on each benchmark as if it were those."""
        if step or self.context.collector:  # A collector shares what it samples.
            return self._evaluate_all(step, log)

        def evaluated() -> StepLog:
            own = StepLog()
            own.held_out = self._evaluate_all(step, own)
            return own

        first = self.context.once("evaluation", evaluated)
        log.metrics |= first.metrics
        log.row_scores |= first.row_scores
        return first.held_out

    def _evaluate_all(self, step: int, log: StepLog) -> Sequence[Sample]:
        samples = self.evaluate(step, log) if self.dataset.held_out else ()
        for name, dataset in self.dataset.benchmarks.items():
            collector = self.context.benchmark_collectors.get(name)
            scorer, own = copy.copy(self), StepLog()
            scorer.context = replace(self.context, dataset=dataset, collector=collector)
            scorer.dataset = dataset
            samples = [*samples, *scorer.evaluate(step, own)]
            log.add_benchmark(name, own)
        return samples

    def start(self) -> None:
        """Runs once the models are loaded, before any step or evaluation."""

    @abstractmethod
    def step(self, step: int, lr: float, log: StepLog) -> None:
        """Trains on the step's rows. Steps count from 1."""

    @abstractmethod
    def evaluate(self, step: int, log: StepLog) -> Sequence[Sample]:
        """Scores the held-out rows, and returns the completions that it sampled, if any."""


def algorithm_of(settings: type[AlgorithmConfig]) -> type[Algorithm[Any, Any]]:
    """Returns the algorithm that a class of settings belongs to."""
    pending, by_settings = Algorithm.__subclasses__(), dict[Any, Any]()
    for found in pending:
        pending += found.__subclasses__()
        by_settings.setdefault(getattr(found, "settings_type", None), found)
    return next(by_settings[kind] for kind in settings.__mro__ if kind in by_settings)
