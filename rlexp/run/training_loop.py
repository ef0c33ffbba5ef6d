"""Takes a run through its steps, and saves the last finished one however the run ends."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from rlexp import console
from rlexp.algorithms.base import Algorithm
from rlexp.checkpoints.folder import Checkpoint
from rlexp.config.schema import TrainConfig
from rlexp.errors import RunError, WorkerLostError, first_line
from rlexp.plan.planner import Plan
from rlexp.process.background import Lane, close_lanes
from rlexp.process.streams import reader_left
from rlexp.run.callbacks import Callbacks
from rlexp.run.interrupts import Stops
from rlexp.run.recorder import Recorder
from rlexp.run.saving import Saver
from rlexp.runtime.trainer_client import SETTLING_SECONDS
from rlexp.tracking.scores import HeldOutScores
from rlexp.tracking.step_log import StepLog
from rlexp.types import Progress


@dataclass
class _Step:
    """A step whose updates are done, with what its checkpoint needs if the next one fails."""

    number: int
    rows_drawn: int
    progress: Progress
    updates_submitted: int
    draws: range = range(0)  # the rows that it drew
    unrecorded: StepLog | None = None
    unsaved: bool = False


class TrainingLoop:
    """The one loop of every algorithm. `run` is the whole of it, and the rest serves stops."""

    def __init__(
        self,
        plan: Plan,
        algorithm: Algorithm[Any, Any],
        recorder: Recorder,
        saver: Saver,
        stops: Stops,
        start: Checkpoint | None,
    ) -> None:
        self._plan, self._algorithm, self._recorder = plan, algorithm, recorder
        self._clients, self._supply = algorithm.clients, algorithm.context.supply
        self._saver, self._stops = saver, stops
        self._last = self._as_finished(start.manifest.step if start else 0)
        self._disk = Lane()
        self._saving: Future[Checkpoint] | None = None  # while it is on its way to the disk

    def run(self, callbacks: Callbacks, should_pause: Callable[[], bool] | None = None) -> None:
        """Trains, evaluates, records and saves, step by step. Step 0 only evaluates."""
        algorithm, train, done = self._algorithm, self._plan.config.train, self._last.number
        first = 0 if not done and self._is_evaluated(0) else done + 1
        with self._saving_at_exit():
            self._make_up_evaluation()
            self._saver.mark_best()
            if self._stop_early():
                return
            for step in console.progress("training", "step", range(first, train.steps + 1)):
                self._leave_if_asked()
                log = StepLog()
                with self._stops.abandonable(self._weights_are_finished):
                    if step:
                        with log.timed("step"):
                            algorithm.step(step, learning_rate(train, step), log)
                        self._note_trained(step, log)
                    if evaluates := self._is_evaluated(step) and not log.fault:
                        with log.timed("evaluate"):
                            log.held_out = algorithm.evaluate_all(step, log)
                self._record(step, log)
                if log.fault:
                    raise log.fault
                if callbacks.ask_to_stop(step, log.metrics) and step < train.steps:
                    self._end_here("a callback asked for that", evaluates=not evaluates)
                    return
                pauses = bool(
                    should_pause and evaluates and 0 < step < train.steps and should_pause()
                )
                self._save_if_due(step, evaluated=evaluates, pauses=pauses)
                if evaluates and self._stop_early():
                    return
                if pauses:
                    self._finish_saving()
                    self._recorder.folder.update_status(state="paused")
                    break
            self._leave_if_asked()

    def _is_evaluated(self, step: int) -> bool:
        config = self._plan.config
        if not self._plan.dataset.scored:
            return False
        return step == config.train.steps or step % config.eval.every == 0

    def _leave_if_asked(self) -> None:
        if self._stops.asked.is_set() or reader_left():
            raise KeyboardInterrupt

    @contextmanager
    def _saving_at_exit(self) -> Iterator[None]:
        """Waits for the last save. After a stop or a fault, it saves the last finished step."""
        try:
            yield
            self._finish_saving()
        except BaseException as error:
            if not self._stops.quitting:
                with _reported("The last save has failed"):
                    self._finish_saving()
            if self._last.unsaved and not self._stops.quitting:
                self._rescue(error)
            raise
        finally:
            close_lanes(self._disk)  # No save may be published once the run folder's lock is gone.

    def _save_if_due(self, step: int, *, evaluated: bool, pauses: bool) -> None:
        if self._saving and self._saving.done():
            self._finish_saving()
        if pauses or self._saver.is_due(step) or (evaluated and self._is_among_best(step)):
            self._settle()
            self._save(keep_older=False)

    def _is_among_best(self, step: int) -> bool:
        if self._plan.config.checkpoint.keep_best:  # The last save may be one of them.
            self._finish_saving()
        return step in self._saver.best_steps(step)

    def _stop_early(self) -> bool:
        """Ends the run if `eval.patience` has run out."""
        config, folder, step = self._plan.config, self._recorder.folder, self._last.number
        if not config.eval.patience or step == config.train.steps:
            return False
        if not HeldOutScores.read(folder.path).should_stop_early(config.eval.patience):
            return False
        self._end_here("eval.patience ran out")
        return True

    def _end_here(self, reason: str, *, evaluates: bool = False) -> None:
        """Leaves the last step scored and saved, as that of a finished run is."""
        folder, step = self._recorder.folder, self._last.number
        if evaluates:
            folder.update_status(unevaluated=step)
            self._make_up_evaluation()
        if self._last.unsaved:
            self._save(keep_older=False)
        self._note_weights(step)
        folder.update_status(stopped_early=step, stopped_because=reason)
        console.say(f"Stopping early, as {reason}.")

    def _as_finished(self, step: int) -> _Step:
        trainer, drawn = self._clients.trainer, self._plan.dataset.rows_drawn(step)
        return _Step(step, drawn, trainer.progress(), trainer.updates_submitted)

    def _note_trained(self, step: int, log: StepLog) -> None:
        finished = self._as_finished(step)
        finished.unrecorded, finished.unsaved = log, self._plan.config.checkpoint.every > 0
        finished.draws = range(self._last.rows_drawn, finished.rows_drawn)
        self._last = finished
        if self._stops.urgent:
            raise KeyboardInterrupt

    def _weights_are_finished(self) -> bool:
        return self._clients.trainer.updates_submitted == self._last.updates_submitted

    def _record(self, step: int, log: StepLog) -> None:
        self._last.unrecorded = None
        if self._is_evaluated(step) and "timing/evaluate" not in log.metrics:
            self._recorder.folder.update_status(unevaluated=step)
        self._recorder.record(step, log, self._last.draws)
        self._note_final_weights(step)

    def _note_final_weights(self, step: int) -> None:
        if step == self._plan.config.train.steps:
            self._note_weights(step)

    def _note_weights(self, step: int) -> None:
        if self._plan.config.numerics == "exact":
            digest = self._clients.trainer.digest()
            self._recorder.folder.update_status(weights={"step": step, "sha256": digest})

    def _make_up_evaluation(self) -> None:
        """Runs an evaluation that the last step still lacks.

        The run may have stopped between a step's update and the end of its evaluation.
        """
        step, folder, log = self._last.number, self._recorder.folder, StepLog()
        if self._plan.dataset.scored and folder.unevaluated == step:
            with self._stops.abandonable(lambda: True), log.timed("evaluate"):
                log.held_out = self._algorithm.evaluate_all(step, log)
            self._recorder.amend(step, log)
            self._note_final_weights(step)
        folder.update_status(unevaluated=None, stopped_early=None, stopped_because=None)

    def _settle(self) -> None:
        """Waits for pending rollouts, so that the checkpoint need not store old weights."""
        if self._supply and not self._stops.asked.is_set():
            with self._stops.abandonable(lambda: True):
                self._supply.settle()

    def _save(self, *, keep_older: bool) -> None:
        self._finish_saving()
        last, self._last.unsaved = self._last, False  # A save that has failed is not tried again.
        self._recorder.folder.flush()  # A checkpoint must never be ahead of the logs.
        self._plan.dataset.seek(last.number, last.rows_drawn)
        self._saving = self._saver.begin(
            last.number,
            self._clients,
            self._disk,
            last.progress,
            keep_older=keep_older,
            supply=self._supply,
        )

    def _finish_saving(self) -> None:
        """Waits until the last checkpoint is on the disk, and raises what kept it from there."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _rescue(self, error: BaseException) -> None:
        """Saves the last finished step. The error that ends the run matters more than its own."""
        last, asked = self._last, isinstance(error, KeyboardInterrupt)
        placement = self._plan.placement
        if isinstance(error, WorkerLostError) and placement.processes == placement.ranks:
            return  # It was one of the trainer's ranks, and its part of the weights is gone.
        patience = self._plan.config.cluster.timeout if asked else SETTLING_SECONDS
        with _reported(f"Step {last.number} could not be saved"):
            if self._clients.trainer.updates_at_rest(patience) != last.progress.updates:
                raise RunError("the ranks are in the middle of the next step's updates")
            if last.unrecorded:
                with suppress(RunError):  # A mismatch raises after the writing.
                    self._record(last.number, last.unrecorded)
            if self._recorder.folder.step != last.number:
                raise RunError("its metrics were not written")
            # Whatever went wrong may have begun earlier, so the checkpoint before it stays.
            self._save(keep_older=not asked)
            self._finish_saving()
            console.say_last(f"Saved step {last.number}.")


def learning_rate(config: TrainConfig, step: int) -> float:
    """Returns a step's learning rate.

    Warm-up starts above 0 and decay ends above it, so that no step is wasted.
    """
    warmup = config.warmup_steps
    warmup = math.ceil(Fraction(str(warmup)) * config.steps) if warmup < 1 else warmup
    if step <= warmup:
        return config.lr * step / (warmup + 1)
    progress = (step - 1 - warmup) / (config.steps - warmup)
    left = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.lr * (1 - (1 - config.min_lr_ratio) * (1 - left[config.schedule]))


@contextmanager
def _reported(what: str) -> Iterator[None]:
    """Turns a failure into a warning, where an earlier one is already ending the run."""
    try:
        yield
    except Exception as failure:  # noqa: BLE001 - It is reported, and the first one is raised.
        cause = str(failure) if isinstance(failure, RunError) else first_line(failure)
        console.warn(f"{what}: {cause.splitlines()[0]}")
