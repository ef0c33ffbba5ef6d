"""Carries out one run, through restarts and interruptions."""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rlexp import console
from rlexp.algorithms.dpo import Dpo
from rlexp.algorithms.grpo import Grpo
from rlexp.algorithms.loop import Algorithm, StepLog, train
from rlexp.algorithms.losses import DpoLoss
from rlexp.algorithms.mismatch import error_threshold
from rlexp.algorithms.reference_cache import ReferenceCache
from rlexp.algorithms.rollouts import Sampler
from rlexp.algorithms.sft import Sft
from rlexp.checkpoints.folder import Checkpoint, newest_whole, prune, run_of, saved_steps, step_of
from rlexp.config.schema import Config, DpoConfig, GrpoConfig
from rlexp.errors import WorkerLostError
from rlexp.modeling.source import fetch_weights
from rlexp.rewards.grader import start_grader
from rlexp.run.evaluation import show_score
from rlexp.run.generator import generator_dtype
from rlexp.run.interrupts import deferred_interrupts
from rlexp.run.overview import show_layout, show_nodes
from rlexp.run.plan import Plan, make_plan
from rlexp.run.resume import Resumption, find_resumption
from rlexp.run.saving import Saver
from rlexp.run.texts import read_texts, reward_recipe
from rlexp.runtime.policy import Policy, start_policy
from rlexp.tracking.commentary import Commentary
from rlexp.tracking.folder import REFERENCE, RunFolder, open_run_folder
from rlexp.tracking.lock import locked
from rlexp.tracking.mismatch_watch import MismatchWatch
from rlexp.tracking.tensorboard_run import TensorBoardRun, open_tensorboard
from rlexp.tracking.wandb_run import WandbRun, open_wandb
from rlexp.types import Sample


def run_job(config: Config, path: Path, name: str, group: str | None = None) -> None:
    """Trains as `config` says, into the folder `path`. `group` names the sweep, if there is one."""
    path, settings, plan = path.resolve(), asdict(config), None
    with locked(path):
        resumption = find_resumption(config, verify=True)
        start = resumption.checkpoint if resumption else None
        if start:  # what is refused must leave the folder as it was
            plan = make_plan(config, read_texts(config), start)
            Saver(plan, path).check_identity(start)
        with open_run_folder(path, settings, name, group) as folder:
            plan = plan or make_plan(config, read_texts(config))
            _announce(plan, resumption)
            if start and run_of(start.path) != path:  # until it has a checkpoint of its own
                folder.update_status(origin=str(start.path))
            if resumption and resumption.run:
                folder.take_over(resumption.run)
            _rewind(folder, start)
            if not start or plan.first_step <= config.train.steps:
                with _open_tracker(plan, folder) as tracker:
                    _Job(plan, folder, tracker, Saver(plan, path)).run(start)


@dataclass
class _Job:
    plan: Plan
    folder: RunFolder
    tracker: WandbRun | TensorBoardRun
    saver: Saver

    def run(self, start: Checkpoint | None) -> None:
        plan, config, dtype = self.plan, self.plan.config, self.plan.policy.spec.dtype
        threshold = error_threshold(dtype, generator_dtype(config, dtype))
        self.folder.update_status(
            device=plan.placement.device, dtype=dtype, error_threshold=threshold, rows=plan.rows
        )
        self._commentary = Commentary(config.train.steps)
        self._watch = MismatchWatch(config, dtype, threshold, self.folder, self._spelled)
        for model in filter(None, (plan.policy, plan.reference)):
            fetch_weights(model.source.name)  # once and with a progress bar, before the ranks ask

        for restart in range(1, config.cluster.max_restarts + 2):
            try:
                self._attempt(start)
                return
            except WorkerLostError as error:
                if restart > config.cluster.max_restarts:
                    raise
                notes: list[str] = []
                start = newest_whole(self.folder.path, notes) or start
                origin = start.path.name if start else "the start"
                count = f"{restart} of {config.cluster.max_restarts}"
                for note in (f"{error}\nRestarting from {origin} ({count}).", *notes):
                    console.warn(note)
                _rewind(self.folder, start)
                self.folder.update_status(restarts=restart)

    def _attempt(self, start: Checkpoint | None) -> None:
        plan, config = self.plan, self.plan.config
        saves = bool(config.checkpoint.every and config.train.steps)
        shared = self.folder.path if saves else None
        with start_policy(plan.worker_spec, plan.placement, plan.generator_spec, shared) as policy:
            if policy.team and config.cluster.address:
                show_nodes(policy.team)
            self.folder.update_status(head_discarded=policy.tying.head_discarded)
            for note in policy.tying.notes:
                console.warn(note)
            if saved := start or plan.weights:
                policy.restore(saved)
            done, drawn = (start.manifest.step, start.manifest.rows_drawn) if start else (0, 0)
            plan.dataset.seek(done, drawn)
            with (
                start_algorithm(plan, policy, self.folder.path) as algorithm,
                deferred_interrupts(enabled=saves) as stop,
            ):
                evaluates = bool(plan.dataset.held_out)
                for step, log in train(algorithm, config, evaluates=evaluates, done=done):
                    self._record(step, log)
                    if config.numerics == "exact" and step == config.train.steps:
                        self.folder.update_status(weights={"step": step, "sha256": policy.digest()})
                    # Read once: a signal between the two uses would stop the run unsaved.
                    stopping = stop.is_set()
                    if saving := self.saver.is_due(step) or (stopping and step > 0):
                        self.folder.flush()  # a checkpoint must never be ahead of the logs
                        self.saver.save(step, policy)
                    if stopping or (saving and stop.is_set()):
                        raise KeyboardInterrupt

    def _record(self, step: int, log: StepLog) -> None:
        samples = self._spelled(log.samples[: self.plan.config.logger.samples_per_step])
        self.folder.log(step, log.metrics, samples)
        self.tracker.log(step, log.metrics, samples)
        self._commentary.log(step, log.metrics)
        self._watch.check(step, log.metrics, log.samples)
        if not self.plan.config.train.steps:
            show_score(log.metrics, len(self.plan.dataset.held_out))

    def _spelled(self, samples: Sequence[Sample]) -> list[Sample]:
        """With each token's text, so that a report needs no tokenizer."""
        chat = self.plan.policy.reader.chat
        return [replace(sample, tokens=chat.spell(sample.completion_ids)) for sample in samples]


def _open_tracker(
    plan: Plan, folder: RunFolder
) -> AbstractContextManager[WandbRun | TensorBoardRun]:
    if plan.config.logger.name == "tensorboard":
        return open_tensorboard(folder.path, plan.first_step)
    return open_wandb(plan.config.logger, asdict(plan.config), folder.path, folder.wandb_names)


def _rewind(folder: RunFolder, start: Checkpoint | None) -> None:
    step = start.manifest.step if start else None
    later = [path for path in saved_steps(folder.path) if (step_of(path) or 0) > (step or 0)]
    if aside := folder.rewind(step, later):
        console.warn(f"What the run had done past this point is kept in {aside}.")
    prune(folder.path, None)


@contextmanager
def start_algorithm(plan: Plan, policy: Policy, path: Path) -> Iterator[Algorithm]:
    config, settings = plan.config, plan.config.algorithm
    if isinstance(settings, GrpoConfig):
        with start_grader(reward_recipe(config), config.train.steps) as grader:
            sampler = Sampler(config, plan.policy.reader.chat, policy, grader)
            yield Grpo(config, settings, plan.dataset, policy, sampler)
    elif isinstance(settings, DpoConfig):
        dpo = Dpo(DpoLoss(settings), plan.dataset, policy, ReferenceCache(path / REFERENCE))
        dpo.score_reference(range(plan.first_step, config.train.steps + 1))
        yield dpo
    else:
        yield Sft(plan.dataset, policy)


def _announce(plan: Plan, resumption: Resumption | None) -> None:
    config = plan.config
    model = (
        f"{plan.weights.path if plan.weights else config.model.name}, in {plan.policy.spec.dtype}"
    )
    if not config.train.steps:
        console.say(f"Scoring {model}, on {plan.rows['held_out']:,} rows")
    else:
        rows = f"{plan.rows['train']:,} training rows, {plan.rows['held_out']:,} held out"
        console.say(f"{config.algorithm.name.upper()} on {model}: {rows}")
        show_layout(config, plan.policy.source.config, plan.policy.spec, plan.placement)
    if resumption and resumption.checkpoint:
        console.say(f"Resuming from {resumption.checkpoint.path}")
    for key, values in resumption.changes.items() if resumption else ():
        console.say(f"  {key}: {' -> '.join(map(json.dumps, values))}")
    if plan.first_step > config.train.steps > 0:
        console.say(f"All {config.train.steps} steps are done. Raise train.steps to go on.")
    for note in plan.notes + (resumption.notes if resumption else []):
        console.warn(note)
