"""Takes each step's log to the run folder, the tracker and the console."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from rlexp.datasets.fingerprints import row_hash, tokens_hash
from rlexp.plan.planner import Plan
from rlexp.tracking.commentary import Commentary
from rlexp.tracking.folder import BATCHES, HELD_OUT, SCORES, WORST, RunFolder
from rlexp.tracking.mismatch_watch import MismatchWatch
from rlexp.tracking.scores import check_metric, held_out_names
from rlexp.tracking.step_log import StepLog
from rlexp.tracking.tensorboard_run import TensorBoardRun
from rlexp.tracking.wandb_run import WandbRun
from rlexp.types import Metrics, Sample

_HELD_OUT_FIELDS = (
    "prompt",
    "completion",
    "reward",
    "extras",
    "row",
    "source",
    "answer",
    "rewards",
)


class Recorder:
    def __init__(self, plan: Plan, folder: RunFolder, tracker: WandbRun | TensorBoardRun) -> None:
        self.folder, self._plan, self._tracker = folder, plan, tracker
        config, dtype, threshold = plan.config, plan.policy.spec.dtype, plan.error_threshold
        folder.update_status(
            device=plan.placement.device, dtype=dtype, error_threshold=threshold, rows=plan.rows
        )
        evaluated_every = config.eval.every if plan.dataset.scored else 0
        self._commentary = Commentary(config.train.steps, evaluated_every, config.eval.metric)
        self._watch = MismatchWatch(config, dtype, threshold, folder, self._spelled)
        self._samples_per_step = config.logger.samples_per_step
        self._unchecked_metric = config.eval.metric

    def record(self, step: int, log: StepLog, draws: range = range(0)) -> None:
        """Records a step.

        `draws` numbers the rows that the step drew, counting from the run's first.
        """
        samples = self._spelled(_first_episodes(log.samples, self._samples_per_step))
        self._record_rows(step, draws)
        self._record_held_out(step, log)
        if log.worst is not None and self._samples_per_step != 0:
            self.folder.append(WORST, step, [self._spelled([log.compared[log.worst]])[0].record])
        self.folder.log(step, log.metrics, samples)
        self._tracker.log(step, log.metrics, samples)
        self._commentary.log(step, log.metrics, draws.stop / self._epoch_rows if draws else None)
        if step and log.samples:
            self._commentary.show_sample(step, log.samples[0])
        self._watch.check(step, log.metrics, log.compared)
        self._check_metric(log.metrics)

    def amend(self, step: int, log: StepLog) -> None:
        """Adds an evaluation to the step that was recorded last."""
        self._record_held_out(step, log)
        self.folder.amend(step, log.metrics)
        self._tracker.log(step, log.metrics, ())
        self._commentary.log(step, log.metrics)
        self._check_metric(log.metrics)

    def _check_metric(self, metrics: Metrics) -> None:
        """Refuses an `eval.metric` that the first evaluation lacks. Rewards log their own."""
        if self._unchecked_metric and (names := held_out_names(metrics)):
            check_metric("eval.metric=", self._unchecked_metric, names)
            self._unchecked_metric = None

    @property
    def _epoch_rows(self) -> int:
        """A run that ends within its first epoch may not have tokenised every row."""
        dataset, stored = self._plan.dataset, self._plan.rows["train"]
        return max(stored - dataset.skipped.counts.total(), len(dataset.train))

    def _record_rows(self, step: int, draws: range) -> None:
        dataset = self._plan.dataset
        if drawn := list(map(dataset.drawn, draws)):
            items = [dataset.train_items[index] for index in drawn]
            batch = {
                "rows": [item.row.place for item in items],
                "hashes": list(map(row_hash, items)),
                "token_hashes": [tokens_hash(dataset.train[index].examples) for index in drawn],
            }
            self.folder.append(BATCHES, step, [batch])

    def _record_held_out(self, step: int, log: StepLog) -> None:
        if log.held_out and self._samples_per_step != 0:
            self.folder.append(HELD_OUT, step, map(self._held_out_record, log.held_out))
        for section, scores in log.row_scores.items():
            record = {
                "section": section,
                "rows": [item.row.place for item in scores.items],
                "hashes": list(map(row_hash, scores.items)),
                "scores": {name: tuple(values) for name, values in scores.columns.items()},
            }
            self.folder.append(SCORES, step, [record])

    def _held_out_record(self, sample: Sample) -> dict[str, object]:
        """Returns a sample without its tokens. An episode's texts and observations are `turns`."""
        record = {name: getattr(sample, name) for name in _HELD_OUT_FIELDS} | sample.images
        self.folder.keep_thumbnails([sample])
        if sample.agent:
            record |= vars(replace(sample.agent, opening=self._opening(sample)))
        if not all(sample.loss_mask):
            tokens = zip(sample.loss_mask, self._spelled([sample])[0].tokens, strict=True)
            runs = itertools.groupby(tokens, lambda token: token[0])
            record["turns"] = ["".join(text for _, text in run) for _, run in runs]
        return record

    def _spelled(self, samples: Sequence[Sample]) -> list[Sample]:
        """Adds each token's text and saves the pictures, so that a report needs only the folder."""
        chat = self._plan.policy.reader.chat
        self.folder.keep_thumbnails(samples)
        return [
            replace(
                each,
                prompt_ids=chat.model_ids(each.prompt_ids),
                completion_ids=chat.model_ids(each.completion_ids),
                tokens=chat.spell(each.completion_ids),
                agent=each.agent and replace(each.agent, opening=self._opening(each)),
            )
            for each in samples
        ]

    def _opening(self, sample: Sample) -> str:
        chat = self._plan.policy.reader.chat
        return chat.tokenizer.decode(
            chat.shortened(sample.prompt_ids), clean_up_tokenization_spaces=False
        )


def _first_episodes(samples: Sequence[Sample], count: int | None) -> Sequence[Sample]:
    """Returns so many samples, or all contexts of so many episodes of an agent's."""
    if count is None or not (samples and samples[0].agent):
        return samples[:count]
    starts = itertools.accumulate(bool(each.agent and not each.agent.context) for each in samples)
    return samples[: sum(1 for _ in itertools.takewhile(lambda n: n <= count, starts))]
