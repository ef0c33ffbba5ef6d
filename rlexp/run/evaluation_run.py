"""An evaluation: it scores a model or a checkpoint once, and trains nothing."""

from rlexp import console
from rlexp.checkpoints.folder import Checkpoint
from rlexp.config.mix import sources_of
from rlexp.plan.evaluation import show_score
from rlexp.run.job import PlannedRun, open_algorithm
from rlexp.run.recorder import Recorder
from rlexp.runtime.clients import Clients
from rlexp.runtime.worker import TrainerWorker
from rlexp.tracking.step_log import HELD_OUT_SECTION, StepLog


class EvaluationRun(PlannedRun):
    def announce(self) -> None:
        plan = self.plan
        model = plan.weights.path if plan.weights else self.config.model.name
        console.say(f"Scoring {model}, in {plan.policy.spec.dtype}, {self._subject}")

    @property
    def _subject(self) -> str:
        plan, corpus = self.plan, self.plan.corpus
        rows = f"{plan.rows['held_out']:,} of {corpus.source_rows:,} rows of {corpus.source}"
        if teacher := getattr(self.config.algorithm, "teacher", None):
            rows += f", against the teacher {teacher}"
        if not plan.reward:
            loss = "" if teacher else f", by the {self.config.algorithm.name.upper()} loss"
            return f"on {rows}{loss}"
        rewards = dict.fromkeys(source.dataset.reward for source in sources_of(self.config.dataset))
        rewards[self.config.environment.owner] = None
        return f"on {rows}, with the reward {' and '.join(filter(None, rewards))}"

    def work(
        self, clients: Clients[TrainerWorker], recorder: Recorder, start: Checkpoint | None
    ) -> None:
        plan, folder, log = self.plan, recorder.folder, StepLog()
        if plan.weights:
            clients.trainer.restore(plan.weights, optimizer=False)
            folder.update_status(scored=str(plan.weights.path))
        with open_algorithm(plan, clients, folder.path) as algorithm, log.timed("evaluate"):
            log.samples = algorithm.evaluate_all(0, log)
        recorder.record(0, log)
        scores = log.row_scores.get(HELD_OUT_SECTION)
        unscored = list(scores.columns.get("reward", ())).count(None) if scores else 0
        show_score(log.metrics, len(plan.dataset.held_out) - unscored)
        console.say(f"Scored {self._subject}")
        if plan.config.numerics == "exact":
            folder.update_status(weights={"step": 0, "sha256": clients.trainer.digest()})
        if plan.weights:
            plan.weights.release()
