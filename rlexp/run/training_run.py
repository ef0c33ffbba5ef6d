"""A training run: steps, checkpoints, and stopping when asked."""

import json
from dataclasses import asdict
from pathlib import Path

from rlexp import console
from rlexp.checkpoints.folder import BEST, Checkpoint
from rlexp.config.checks import keys_using_scores
from rlexp.errors import UsageError
from rlexp.plan.markers import check_markers_are_learnable
from rlexp.plan.memory.checks import check_room, estimate_run
from rlexp.plan.memory.summary import show_layout
from rlexp.plan.planner import Plan
from rlexp.plan.resume import Resumption
from rlexp.plan.starting_weights import with_exported_origin
from rlexp.rollouts.stored import stored_rows
from rlexp.run.interrupts import deferred_stops
from rlexp.run.job import PlannedRun, open_algorithm
from rlexp.run.recorder import Recorder
from rlexp.run.saving import Saver
from rlexp.run.training_loop import TrainingLoop
from rlexp.runtime.clients import Clients
from rlexp.runtime.worker import TrainerWorker
from rlexp.tracking.folder import read_status
from rlexp.tracking.scores import HeldOutScores, is_measured_alike
from rlexp.tracking.stretches import in_effect, read_stretches
from rlexp.types import every_time


class TrainingRun(PlannedRun):
    def __init__(self, plan: Plan, resumption: Resumption | None, folder: Path) -> None:
        config, self._estimate = plan.config, estimate_run(plan)
        self.own_notes = check_room(plan, self._estimate)
        by_benchmark = plan.dataset.benchmarks and (config.eval.metric or "").count("benchmark/")
        keys = [key for key in keys_using_scores(config) if key != "eval.benchmarks"]
        if keys and not (plan.dataset.held_out or by_benchmark):
            raise UsageError(
                f"{keys[0]} goes by held-out scores, and this run holds no rows out. Give "
                "dataset.eval_path or dataset.eval_size."
            )
        super().__init__(plan.config, plan, resumption, folder)
        self._saver = Saver(plan, folder, self.start)
        if self.start:
            self._saver.check_identity(self.start)
            self._stored = [each.step for each, _ in stored_rows(self.start.manifest, plan.dataset)]
        logs = resumption and resumption.run
        self._owes_evaluation = bool(logs and read_status(logs).get("unevaluated"))
        scores = logs and HeldOutScores.read(logs, plan.first_step - 1)
        last = in_effect(read_stretches(logs), plan.first_step - 1)[-1:] if logs else []
        same = all(is_measured_alike(each, asdict(config), plan.fingerprints) for each in last)
        self._out_of_patience = bool(
            scores and same and scores.should_stop_early(config.eval.patience)
        )

    @property
    def has_work(self) -> bool:
        steps_left = self.plan.first_step <= self.config.train.steps
        return (steps_left and not self._out_of_patience) or self._owes_evaluation

    @property
    def saves(self) -> bool:
        return self.config.checkpoint.every > 0

    def announce(self) -> None:
        plan, config = self.plan, self.config
        model = f"{config.model.name}, in {plan.policy.spec.dtype}"
        rows = f"{plan.rows['train']:,} training rows, {plan.rows['held_out']:,} held out"
        if config.train.epochs:
            rows += f"; train.epochs={config.train.epochs:g} is {config.train.steps:,} steps"
        console.say(f"{config.algorithm.name.upper()} on {model}: {rows}")
        if teacher := getattr(config.algorithm, "teacher", None):
            reward = "a reward" if plan.reward else "no reward; dataset.reward=NAME adds one"
            console.say(f"Teacher: {teacher}, with {reward}.")
        show_layout(config, plan.policy.spec, plan.placement, self._estimate)
        if self.start:
            console.say(f"Resuming from {self.start.path}")
        if self.start and self._stored:
            console.say(
                f"  It holds graded rollouts up to step {self._stored[-1]}. Any change to the "
                "reward, the environment or the sampling takes effect after them."
            )
        for key, values in self.resumption.changes.items() if self.resumption else ():
            console.say(f"  {key}: {' -> '.join(map(json.dumps, values))}")
        if not self.has_work and plan.first_step <= config.train.steps:
            console.say(
                "The run has stopped early. Raise eval.patience, or make it null, to go on."
            )
        elif not self.has_work:
            key = "train.epochs" if config.train.epochs else "train.steps"
            console.say(f"All {config.train.steps} steps are done. Raise {key} to go on.")

    def prepare(self, folder: Path) -> None:
        if self.plan.origin:
            self.plan = with_exported_origin(self.plan, folder)
            self._saver = Saver(self.plan, folder, self.start)
        if not self.start:
            check_markers_are_learnable(self.plan)
        self._snapshot = self._saver.snapshot if self.saves else None  # before any rank loads

    def work(
        self, clients: Clients[TrainerWorker], recorder: Recorder, start: Checkpoint | None
    ) -> None:
        plan, folder, saver = self.plan, recorder.folder, self._saver
        saver.run = folder.path
        if self._snapshot:
            self._snapshot.check_loaded(plan)
        if start:
            clients.trainer.restore(start)
        done, drawn = (start.manifest.step, start.manifest.rows_drawn) if start else (0, 0)
        plan.dataset.seek(done, drawn)
        once = self.leftovers.before_training(plan) if self.leftovers and not start else every_time
        with (
            open_algorithm(plan, clients, folder.path, start, once) as algorithm,
            deferred_stops(enabled=self.saves) as stops,
        ):
            TrainingLoop(plan, algorithm, recorder, saver, stops, start).run(
                self.callbacks, self.pauses
            )
        if best := saver.best_steps():
            scores = next(p for p in HeldOutScores.by_period(folder.path) if best[0] in p.by_step)
            console.say(f"Best checkpoint, with {scores.describe(best[0])}: {folder.path / BEST}")
            if scores.ranking[0] == 0:
                console.warn(f"No checkpoint beats the starting model's {scores.describe(0)}.")
