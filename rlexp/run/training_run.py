"""A training run: steps, checkpoints, and stopping when asked."""

import json
from pathlib import Path

from rlexp import console
from rlexp.algorithms.loop import train
from rlexp.checkpoints.folder import Checkpoint
from rlexp.config.schema import Config
from rlexp.data.corpus import Corpus
from rlexp.run.interrupts import deferred_interrupts
from rlexp.run.job import PlannedRun, Recorder, open_algorithm
from rlexp.run.overview import show_layout
from rlexp.run.plan import plan_training
from rlexp.run.resume import Resumption
from rlexp.run.saving import Saver
from rlexp.runtime.clients import Clients
from rlexp.runtime.worker import TrainerWorker
from rlexp.user_code import Supplied


class TrainingRun(PlannedRun):
    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        supplied: Supplied,
        resumption: Resumption | None,
        folder: Path,
    ) -> None:
        start = resumption.checkpoint if resumption else None
        plan = plan_training(config, corpus, supplied, start)
        super().__init__(plan.config, plan, resumption, folder)
        self._saver = Saver(plan, folder)
        if self.start:
            self._saver.check_identity(self.start)

    @property
    def has_work(self) -> bool:
        return self.plan.first_step <= self.config.train.steps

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
        show_layout(config, plan.policy.source.config, plan.policy.spec, plan.placement)
        if self.start:
            console.say(f"Resuming from {self.start.path}")
        for key, values in self.resumption.changes.items() if self.resumption else ():
            console.say(f"  {key}: {' -> '.join(map(json.dumps, values))}")
        if not self.has_work:
            key = "train.epochs" if config.train.epochs else "train.steps"
            console.say(f"All {config.train.steps} steps are done. Raise {key} to go on.")

    def work(
        self, clients: Clients[TrainerWorker], recorder: Recorder, start: Checkpoint | None
    ) -> None:
        plan, config, folder, saver = self.plan, self.config, recorder.folder, self._saver
        saver.run = folder.path
        if start:
            clients.trainer.restore(start).result()
        done, drawn = (start.manifest.step, start.manifest.rows_drawn) if start else (0, 0)
        plan.dataset.seek(done, drawn)
        with (
            open_algorithm(plan, clients, folder.path) as algorithm,
            deferred_interrupts(enabled=self.saves) as stop,
        ):
            evaluates = bool(plan.dataset.held_out)
            for step, log in train(algorithm, config, evaluates=evaluates, done=done):
                recorder.record(step, log)
                if config.numerics == "exact" and step == config.train.steps:
                    digest = clients.trainer.digest().result()
                    folder.update_status(weights={"step": step, "sha256": digest})
                # It is read once, or a signal between the two uses would stop the run unsaved.
                stopping = stop.is_set()
                if saving := saver.is_due(step) or (stopping and step > 0):
                    folder.flush()  # A checkpoint must never be ahead of the logs.
                    saver.save(step, clients)
                if stopping or (saving and stop.is_set()):
                    raise KeyboardInterrupt
