"""Carries out one run, through restarts and interruptions."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from rlexp import console
from rlexp.algorithms.dpo import Dpo
from rlexp.algorithms.grpo import Grpo
from rlexp.algorithms.loop import Algorithm, StepLog, train
from rlexp.algorithms.losses import DpoLoss
from rlexp.algorithms.mismatch import error_threshold
from rlexp.algorithms.reference_cache import ReferenceCache
from rlexp.algorithms.sft import Sft
from rlexp.checkpoints.folder import Checkpoint, newest_whole, prune, saved_steps, step_of
from rlexp.config.schema import Config, DpoConfig, GrpoConfig
from rlexp.errors import WorkerLostError
from rlexp.modeling.source import fetch_weights
from rlexp.rewards.grader import start_grader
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
from rlexp.tracking.wandb_run import WandbRun, open_wandb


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
            if resumption and resumption.run:
                folder.take_over(resumption.run)
            _rewind(folder, start)
            if plan.first_step <= config.train.steps:
                with open_wandb(config.logger, settings, path, folder.wandb_names) as wandb:
                    _Job(plan, folder, wandb, Saver(plan, path)).run(start)


@dataclass
class _Job:
    plan: Plan
    folder: RunFolder
    wandb: WandbRun
    saver: Saver

    def run(self, start: Checkpoint | None) -> None:
        plan, config, dtype = self.plan, self.plan.config, self.plan.policy.spec.dtype
        threshold = error_threshold(dtype, generator_dtype(config, dtype))
        self.folder.update_status(
            device=plan.placement.device, dtype=dtype, error_threshold=threshold, rows=plan.rows
        )
        self._commentary = Commentary(config.train.steps)
        self._watch = MismatchWatch(config, dtype, threshold, self.folder)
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
        shared = self.folder.path if config.checkpoint.every else None
        with start_policy(plan.worker_spec, plan.placement, plan.generator_spec, shared) as policy:
            if policy.team and config.cluster.address:
                show_nodes(policy.team)
            for note in policy.notes:
                console.warn(note)
            if start:
                policy.restore(start)
            with (
                _start_algorithm(plan, policy, self.folder.path) as algorithm,
                deferred_interrupts(enabled=config.checkpoint.every > 0) as stop,
            ):
                done, evaluates = start.manifest.step if start else 0, bool(plan.dataset.held_out)
                for step, log in train(algorithm, config, evaluates=evaluates, done=done):
                    self._record(step, log)
                    # Read once: a signal between the two uses would stop the run unsaved.
                    stopping = stop.is_set()
                    if saving := self.saver.is_due(step) or (stopping and step > 0):
                        self.folder.flush()  # a checkpoint must never be ahead of the logs
                        self.saver.save(step, policy)
                    if stopping or (saving and stop.is_set()):
                        raise KeyboardInterrupt

    def _record(self, step: int, log: StepLog) -> None:
        samples = log.samples[: self.plan.config.logger.samples_per_step]
        self.folder.log(step, log.metrics, samples)
        self.wandb.log(step, log.metrics, samples)
        self._commentary.log(step, log.metrics)
        self._watch.check(step, log.metrics, log.samples)


def _rewind(folder: RunFolder, start: Checkpoint | None) -> None:
    step = start.manifest.step if start else None
    later = [path for path in saved_steps(folder.path) if (step_of(path) or 0) > (step or 0)]
    if aside := folder.rewind(step, later):
        console.warn(f"Later checkpoints, and the logs that led to them, are moved to {aside}.")
    prune(folder.path, None)


@contextmanager
def _start_algorithm(plan: Plan, policy: Policy, path: Path) -> Iterator[Algorithm]:
    config, settings = plan.config, plan.config.algorithm
    if isinstance(settings, GrpoConfig):
        with start_grader(reward_recipe(config), config.train.steps) as grader:
            yield Grpo(config, settings, plan.dataset, plan.policy.reader.chat, policy, grader)
    elif isinstance(settings, DpoConfig):
        dpo = Dpo(DpoLoss(settings), plan.dataset, policy, ReferenceCache(path / REFERENCE))
        dpo.score_reference(range(plan.first_step, config.train.steps + 1))
        yield dpo
    else:
        yield Sft(plan.dataset, policy)


def _announce(plan: Plan, resumption: Resumption | None) -> None:
    config = plan.config
    console.say(
        f"{config.algorithm.name.upper()} on {config.model.name}, in {plan.policy.spec.dtype}: "
        f"{plan.rows['train']:,} training rows, {plan.rows['held_out']:,} held out"
    )
    show_layout(config, plan.policy.source.config, plan.policy.spec, plan.placement)
    if resumption and resumption.checkpoint:
        console.say(f"Resuming from {resumption.checkpoint.path}")
    for key, values in resumption.changes.items() if resumption else ():
        console.say(f"  {key}: {' -> '.join(map(json.dumps, values))}")
    if plan.first_step > config.train.steps:
        console.say(f"All {config.train.steps} steps are done. Raise train.steps to go on.")
    for note in plan.notes + (resumption.notes if resumption else []):
        console.warn(note)
