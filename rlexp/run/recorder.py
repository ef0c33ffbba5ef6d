"""Takes each step's log to the run folder, the tracker and the console."""

from collections.abc import Sequence
from dataclasses import replace

from rlexp.algorithms.loop import StepLog
from rlexp.run.plan import Plan
from rlexp.tracking.commentary import Commentary
from rlexp.tracking.folder import RunFolder
from rlexp.tracking.mismatch_watch import MismatchWatch
from rlexp.tracking.tensorboard_run import TensorBoardRun
from rlexp.tracking.wandb_run import WandbRun
from rlexp.types import Metrics, Sample


class Recorder:
    def __init__(self, plan: Plan, folder: RunFolder, tracker: WandbRun | TensorBoardRun) -> None:
        self.folder, self._plan, self._tracker = folder, plan, tracker
        config, dtype, threshold = plan.config, plan.policy.spec.dtype, plan.error_threshold
        folder.update_status(
            device=plan.placement.device, dtype=dtype, error_threshold=threshold, rows=plan.rows
        )
        self._commentary = Commentary(config.train.steps)
        self._watch = MismatchWatch(config, dtype, threshold, folder, self._spelled)

    def record(self, step: int, log: StepLog) -> None:
        samples = self._spelled(log.samples[: self._plan.config.logger.samples_per_step])
        self.folder.log(step, log.metrics, samples)
        self._tracker.log(step, log.metrics, samples)
        self._commentary.log(step, log.metrics)
        self._watch.check(step, log.metrics, log.samples)

    def amend(self, step: int, metrics: Metrics) -> None:
        """Adds metrics to the step that was recorded last."""
        self.folder.amend(step, metrics)
        self._tracker.log(step, metrics, ())
        self._commentary.log(step, metrics)

    def _spelled(self, samples: Sequence[Sample]) -> list[Sample]:
        """Adds each token's text, so that a report needs no tokenizer."""
        chat = self._plan.policy.reader.chat
        return [replace(sample, tokens=chat.spell(sample.completion_ids)) for sample in samples]
