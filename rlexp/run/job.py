"""What a training run and an evaluation share: the run folder, the ranks, and restarts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from rlexp import console
from rlexp.algorithms.base import Algorithm, Context, algorithm_of
from rlexp.checkpoints.folder import (
    BEST,
    Checkpoint,
    link_best,
    newest_whole,
    prune,
    run_of,
    saved_steps,
    step_of,
)
from rlexp.config.schema import Config
from rlexp.errors import UsageError, WorkerLostError
from rlexp.files.redaction import without_secrets
from rlexp.modeling.source import fetch_weights
from rlexp.plan.environments import open_environment
from rlexp.plan.memory.summary import show_nodes
from rlexp.plan.planner import Plan
from rlexp.plan.resume import Resumption
from rlexp.process.streams import surviving_console
from rlexp.rewards.grader import Grader
from rlexp.rewards.mixed import MixedGrader, start_graders
from rlexp.rewards.model_scorer import ModelScorer
from rlexp.rewards.recipe import ModelName, Recipe
from rlexp.rewards.scorer import Scorer
from rlexp.rollouts.collector import RolloutCollector
from rlexp.rollouts.staleness import StaleSupply
from rlexp.rollouts.supply import RolloutSupply
from rlexp.run.callbacks import Callbacks
from rlexp.run.leftovers import Leftovers
from rlexp.run.provenance import Provenance
from rlexp.run.recorder import Recorder
from rlexp.runtime.clients import Clients, start_clients
from rlexp.runtime.digests import hasher_for
from rlexp.runtime.kept_ranks import KeptRanks
from rlexp.runtime.worker import TrainerWorker
from rlexp.tracking.folder import RANK_LOGS, RunFolder, open_run_folder, read_status
from rlexp.tracking.lock import locked
from rlexp.tracking.tensorboard_run import TensorBoardRun, open_tensorboard
from rlexp.tracking.wandb_run import WandbRun, open_wandb_of_run
from rlexp.types import Once, every_time


class PlannedRun(ABC):
    """A run that has passed every check, and has written nothing yet."""

    pauses: Callable[[], bool] | None = None  # `eval.prune` is asked this after each evaluation.
    callbacks = Callbacks()
    own_notes: Sequence[str] = ()  # warnings, beside the plan's
    leftovers: Leftovers | None = None  # of a sweep's earlier jobs

    def __init__(
        self, config: Config, plan: Plan, resumption: Resumption | None, folder: Path
    ) -> None:
        """`config` is what the folder records, and `folder` is where the run is meant to go."""
        self.config, self.plan, self.resumption = config, plan, resumption
        self.start = resumption.checkpoint if resumption else None
        self._found = _state_of(folder)

    def execute(
        self, path: Path, name: str, group: str | None = None, config_files: Sequence[Path] = ()
    ) -> None:
        """Carries the run out in the folder `path`.

        `group` names its sweep, if it has one, and `config_files` are the user's own YAML files.
        """
        path = path.resolve()
        with surviving_console(), locked(path):
            if _state_of(path) != self._found:
                raise UsageError(f"Another rlexp has written to {path} since it was checked.")
            provenance = Provenance(self.config, self.plan, self.resumption)
            with open_run_folder(path, without_secrets(asdict(self.config)), name, group) as folder:
                folder.update_status(cwd=str(self.plan.cwd))  # Hydra may have left it since.
                self.announce()
                resuming = self.resumption.notes if self.resumption else []
                for note in (*self.plan.notes, *self.own_notes, *resuming, *provenance.changes()):
                    console.warn(note)
                if self.start and run_of(self.start.path) != path:
                    folder.update_status(origin=str(self.start.path))  # until it has its own
                if self.resumption and self.resumption.run:
                    folder.take_over(self.resumption.run)
                _rewind(folder, self.start)
                provenance.record(path, config_files)
                if self.has_work:
                    self.prepare(path)
                    with _open_tracker(self.plan, folder) as tracker:
                        self._work_through_restarts(Recorder(self.plan, folder, tracker))

    @property
    def has_work(self) -> bool:
        return True

    @property
    def saves(self) -> bool:
        """Whether it writes checkpoints, for which every rank must see the run folder."""
        return False

    @abstractmethod
    def announce(self) -> None:
        """Says what is about to happen."""

    def prepare(self, folder: Path) -> None:  # noqa: B027 - Most runs need nothing.
        """Writes what the ranks will need to find in the run folder."""

    @abstractmethod
    def work(
        self, clients: Clients[TrainerWorker], recorder: Recorder, start: Checkpoint | None
    ) -> None:
        """Runs on ranks that have just started, and again on new ones if those are lost."""

    def _work_through_restarts(self, recorder: Recorder) -> None:
        plan, folder, start = self.plan, recorder.folder, self.start
        most = plan.config.cluster.max_restarts
        for restart in range(1, most + 2):
            try:
                with self._start_ranks(folder) as clients:
                    self.work(clients, recorder, start)
                return
            except WorkerLostError as error:
                if restart > most:
                    raise
                start = newest_whole(folder.path, hasher=hasher_for(plan.config.cluster)) or start
                origin, notes = (start.path.name, start.notes) if start else ("the start", ())
                for note in (f"{error}\nRestarting from {origin} ({restart} of {most}).", *notes):
                    console.warn(note)
                _rewind(folder, start)
                folder.update_status(restarts=restart)

    @contextmanager
    def _start_ranks(self, folder: RunFolder) -> Iterator[Clients[TrainerWorker]]:
        shared = folder.path if self.saves else None
        kept = self.leftovers.ranks if self.leftovers else None
        with start_ranks(self.plan, folder.path / RANK_LOGS, shared, kept) as clients:
            folder.update_status(head_discarded=clients.tying.head_discarded)
            yield clients


@contextmanager
def start_ranks(
    plan: Plan, logs: Path | None = None, shared: Path | None = None, kept: KeptRanks | None = None
) -> Iterator[Clients[TrainerWorker]]:
    """Starts a plan's ranks. `shared` is a folder that all of them must see."""
    for model in filter(None, (plan.policy, plan.reference)):
        # The ranks would each do so, with no progress bar.
        fetch_weights(model.source.name, model.source.revision)
    placement, generator = replace(plan.placement, logs=logs), plan.generator_spec
    with start_clients(
        plan.worker_spec, placement, generator, TrainerWorker, shared, plan.reward_spec, kept
    ) as clients:
        if clients.team and plan.config.cluster.address:
            show_nodes(clients.team)
        for note in clients.tying.notes:
            console.warn(note)
        yield clients


@contextmanager
def open_algorithm(
    plan: Plan,
    clients: Clients[TrainerWorker],
    path: Path,
    start: Checkpoint | None = None,
    once: Once = every_time,
) -> Iterator[Algorithm[Any, Any]]:
    """Builds the plan's algorithm, with the grading process if it has a reward.

    `once` does the evaluation before training, or takes it from an earlier job.
    """
    config, collector, supply = plan.config, None, None
    of_benchmarks: dict[str, RolloutCollector] = {}
    with ExitStack() as stack:

        def grader_of(recipe: Recipe | None) -> Grader | MixedGrader | None:
            scorers, steps = _scorers(plan, clients), config.train.steps
            return stack.enter_context(start_graders(recipe, steps, scorers)) if recipe else None

        if config.algorithm.needs.generator:
            grader, reader, player = grader_of(plan.reward), plan.policy.reader, None
            if plan.environment:
                recipes = filter(None, (plan.reward, *plan.benchmark_rewards.values()))
                player = stack.enter_context(
                    open_environment(
                        config, plan.environment, reader, recipes, plan.placement.device
                    )
                )
            collector = RolloutCollector(
                config, reader.chat, clients.generator, grader, player, once
            )
            graders: dict[Recipe | None, Grader | MixedGrader | None]
            graders = {plan.reward: grader} if isinstance(grader, Grader) else {}
            for name in plan.dataset.benchmarks:
                if (recipe := plan.benchmark_rewards.get(name)) not in graders:
                    graders[recipe] = grader_of(recipe)  # Equal rewards share a process.
                of_benchmarks[name] = replace(collector, grader=graders[recipe])
            supply = stack.enter_context(_open_supply(plan, clients, collector, start))
        steps = range(plan.first_step, config.train.steps + 1)
        context = Context(
            config,
            plan.dataset,
            clients,
            path,
            steps,
            collector,
            plan.functions,
            supply,
            in_16_bits=plan.in_16_bits,
            reference_chat=plan.reference.reader.chat if plan.reference else None,
            benchmark_collectors=of_benchmarks,
            once=once,
        )
        algorithm = algorithm_of(type(config.algorithm))(context)
        algorithm.start()
        yield algorithm


@contextmanager
def _open_supply(
    plan: Plan,
    clients: Clients[TrainerWorker],
    collector: RolloutCollector,
    start: Checkpoint | None,
) -> Iterator[RolloutSupply]:
    generating = None if plan.config.backend.colocated else clients.generator.busy
    parts = plan.config, plan.dataset, clients, collector, generating
    if not (plan.placement.overlaps or (start and start.manifest.in_flight)):
        yield RolloutSupply(*parts)
        return
    with closing(StaleSupply(*parts)) as supply:
        supply.start(start, in_16_bits=plan.in_16_bits)
        yield supply


def _scorers(plan: Plan, clients: Clients[TrainerWorker]) -> dict[ModelName, Scorer]:
    if not (client := clients.reward):
        return {}
    return {
        name: ModelScorer(model.reader, partial(client.score, model.spec))
        for name, model in plan.reward_models.items()
    }


def _state_of(path: Path) -> object:
    return read_status(path), [checkpoint.name for checkpoint in saved_steps(path)]


def _open_tracker(
    plan: Plan, folder: RunFolder
) -> AbstractContextManager[WandbRun | TensorBoardRun]:
    if plan.config.logger.name == "tensorboard":
        return open_tensorboard(folder.path, plan.first_step)
    return open_wandb_of_run(plan.config.logger, without_secrets(asdict(plan.config)), folder)


def _rewind(folder: RunFolder, start: Checkpoint | None) -> None:
    step = start.manifest.step if start else None
    later = [path for path in saved_steps(folder.path) if (step_of(path) or 0) > (step or 0)]
    if aside := folder.rewind(step, later):
        console.warn(f"What the run had done past this point is kept in {aside}.")
    prune(folder.path, None)
    if not (folder.path / BEST).exists():  # Its checkpoint may be among those just set aside.
        link_best(folder.path, None)
