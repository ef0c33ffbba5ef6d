"""Asynchronous training: rollouts are sampled ahead of the trainer, on a fixed schedule.

With a staleness of k, step s trains on rollouts from the weights after step s - 1 - k. So when step
s starts, the generator takes the trainer's weights and samples for step s + k. With k = 1:

    generator  | 1    2    | 3         | 4         |
    grader     |      1    | 2         | 3         |
    trainer    |         1 |         2 |         3 |      Each bar is a refit.

Timing decides only who waits. A colocated generator does the same work in the trainer's turn.
"""

from __future__ import annotations

from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from rlexp.batching.batch import Batch
from rlexp.batching.picture_ids import start_of
from rlexp.checkpoints.folder import WEIGHTS, Checkpoint, InFlight
from rlexp.datasets.fingerprints import tokens_hash
from rlexp.process.background import Lane, close_lanes, finished
from rlexp.rollouts.collector import RolloutCollector, Sampled
from rlexp.rollouts.mismatch import batch_mismatch, worst_sequence
from rlexp.rollouts.records import PROBING, Draw, Rollouts, Samples
from rlexp.rollouts.stored import read_rollouts, stored_rows, write_rollouts
from rlexp.rollouts.supply import RolloutSupply
from rlexp.tracking.step_log import StepLog
from rlexp.types import Progress

_SHARE = 16  # A probe has a sixteenth of the groups, and a sixteenth of sampling.max_new_tokens.
_PLACES, _TOKENS = (1, 8), (4, 32)  # These bound both.
_SAMPLES = 8  # from each place


def sample_probe(
    collector: RolloutCollector, step: int, earlier: Rollouts, *, in_16_bits: bool
) -> Rollouts:
    """Samples a few tokens after a weight update, for the trainer to score.

    With 16-bit rounding it is as large as can be, or one unlucky token could raise an alarm.
    """
    config, batch = collector.config, earlier.batch
    limit, rng = config.sampling.max_new_tokens, np.random.default_rng([config.seed, PROBING, step])
    # A probe ends no later than the completion that it continues, so it fits wherever that did.
    lengths = np.minimum(batch.lengths, limit)
    tokens = int(min(np.clip(limit // _SHARE, *_TOKENS), lengths.max()))
    starts = np.maximum(lengths - tokens + 1, 0)
    count = _PLACES[1] if in_16_bits else np.clip(config.train.batch_size // _SHARE, *_PLACES)
    problems = []
    for sequence in rng.choice(len(starts), count, p=starts / starts.sum()):
        group, start = batch.example_of[sequence], rng.integers(starts[sequence])
        whole = np.append(prompt := batch.prompt(group), batch.ids[batch.token_slices[sequence]])
        ids = start_of(whole, max(len(prompt) + start, 1), batch.pictures)
        problems.append(replace(earlier.problems[group], ids=ids))
    short = replace(config, sampling=replace(config.sampling, max_new_tokens=tokens))
    draw = Draw((PROBING, step), _SAMPLES, config.sampling.temperature)
    return replace(collector, config=short, player=None).sample(problems, draw).rollouts


WEIGHT_COPIES = 2  # The trainer waits for the grader before it would need more.
_QUICK = 0.05  # Seconds to wait for a grading that has just begun, to be spared a copy.


@dataclass(frozen=True)
class _Flight:
    """One step's rollouts, from when they are asked for until it has trained on them."""

    step: int
    done: int  # the steps that its weights were trained for
    sampled: Future[Sampled]
    graded: Future[Rollouts]  # It fails if an earlier one has.
    log: StepLog = field(default_factory=StepLog)

    @property
    def has_landed(self) -> bool:
        return self.graded.done() and not self.graded.exception()


class StaleSupply(RolloutSupply):
    def start(self, checkpoint: Checkpoint | None, *, in_16_bits: bool) -> None:
        """Takes up what a checkpoint had in flight. The trainer must hold its weights."""
        self._sample_probe = partial(sample_probe, in_16_bits=in_16_bits)
        self._sampling, self._grading = Lane(0 if self.config.backend.colocated else 1), Lane()
        self._flights: list[_Flight] = []
        self._ahead = replace(self.dataset)  # It is the generator's place in the rows.
        if checkpoint:
            self._restore(checkpoint)

    def close(self) -> None:
        close_lanes(self._sampling, self._grading)

    def compare(self, rollouts: Rollouts, batch: Batch, logprobs: np.ndarray, log: StepLog) -> None:
        if log.probe:
            log.samples = Samples(rollouts, newer_logprobs=logprobs)
        else:
            super().compare(rollouts, batch, logprobs, log)
        if found := batch_mismatch(batch, logprobs):
            entropy, error = found["approx_entropy"], found["token_mult_prob_error"]
            log.add("train", {"stale_prob_error": error, "approx_entropy": entropy})

    def settle(self) -> None:
        for flight in self._flights:
            flight.graded.result()

    def save(self, step: int, folder: Path) -> list[InFlight]:
        """Stores the pending rollouts with a checkpoint.

        Never waits. What has not landed is stored as the weights to sample it from again.
        """
        records, landed, versions = [], True, dict[int, int]()
        for flight in (each for each in self._flights if each.done < step < each.step):
            record = InFlight(flight.step, flight.done)
            if landed := landed and flight.has_landed:
                write_rollouts(folder / record.folder, rollouts := flight.graded.result())
                hashes = [tokens_hash(problem.examples) for problem in rollouts.problems]
                records.append(replace(record, token_hashes=hashes))
                continue
            if flight.done not in versions:
                weights = folder / record.weights
                versions[flight.done] = self.clients.trainer.save_copy(flight.done, weights)
            records.append(replace(record, version=versions[flight.done]))
        return records

    def _take(self, step: int, log: StepLog) -> Rollouts:
        self._flights = flights = [each for each in self._flights if each.step >= step]
        with log.timed("wait"):
            sampled = [each.sampled.result().rollouts for each in flights]
        with log.timed("refit"):
            collector = self._refit()
        with log.timed("probe"):
            probing = partial(self._sample_probe, collector, step)
            probe = self._sampling.submit(partial(probing, sampled[0])) if sampled else None
        for later in range(step + len(flights), self._furthest(step) + 1):
            self._launch(later, step - 1, collector)
        if self.config.checkpoint.every and (self.config.train.staleness or len(flights) > 1):
            self._copy_weights(step, log)
        if probe:  # The trainer need not wait for it until it has found its gradients.
            self.clients.trainer.before_next_update(partial(self._score, probe, log))
        with log.timed("wait"):
            rollouts = flights[0].graded.result()
        log.metrics |= flights[0].log.metrics | {"train/lag": step - 1 - flights[0].done}
        self.dataset.seek(step, self.dataset.rows_drawn(step - 1) + len(rollouts))
        return rollouts

    def _refit(self) -> RolloutCollector:
        self.clients.weight_sync.push()
        return replace(self.collector, generator=self.collector.generator.pinned())

    def _furthest(self, step: int) -> int:
        """Returns the last step to sample for at `step`.

        A run that saves also samples past its end, so that a resume can extend it.
        """
        furthest = step + self.config.train.staleness
        return furthest if self.config.checkpoint.every else min(furthest, self.config.train.steps)

    def _launch(self, step: int, done: int, collector: RolloutCollector) -> None:
        log, before = StepLog(), [each.graded for each in self._flights[-2:]]

        def sample() -> Sampled:
            if self.config.environment.has_class:  # Ungraded episodes keep their processes.
                for graded in before[:-1]:
                    graded.result()
            if self.config.algorithm.needs.batches_per_step > 1:  # Its rewards say when to stop.
                return Sampled.of_graded(self._collect(collector, self._ahead, step, done, log))
            with log.timed("generate"):
                draw = Draw.for_training(self.config, step)
                return collector.sample(self._ahead.batch(step), draw)

        def grade() -> Rollouts:
            for graded in before:
                graded.result()
            ungraded = sampled.result()
            with log.timed("reward"):
                return ungraded.grade(done)

        sampled = self._sampling.submit(sample)
        self._flights.append(_Flight(step, done, sampled, self._grading.submit(grade), log))

    def _copy_weights(self, step: int, log: StepLog) -> None:
        """Has the trainer keep the weights of each flight that could still fail or be cut off."""
        with log.timed("wait"):
            wait([each.graded for each in self._flights], _QUICK)
            for flight in self._flights:
                if flight.done < step - WEIGHT_COPIES:
                    flight.graded.result()
        with log.timed("copy"):
            needed = {each.done for each in self._flights if not each.has_landed}
            self.clients.trainer.keep_copies(needed, step - 1)

    def _score(self, probe: Future[Rollouts], log: StepLog) -> None:
        with log.paused("train"), log.timed("wait"):
            rollouts = probe.result()
        with log.paused("train"), log.timed("probe"):
            logprobs = self.clients.trainer.logprobs(rollouts.batch, rollouts.distribution)
        log.add("train", batch_mismatch(rollouts.batch, logprobs))
        log.probe, log.worst = Samples(rollouts, logprobs), worst_sequence(rollouts.batch, logprobs)

    def _restore(self, checkpoint: Checkpoint) -> None:
        trainer, manifest = self.clients.trainer, checkpoint.manifest
        for record, problems in stored_rows(manifest, self.dataset):
            rollouts = read_rollouts(checkpoint.path / record.folder, problems)
            sampled, graded = finished(Sampled.of_graded(rollouts)), finished(rollouts)
            self._flights.append(_Flight(record.step, record.done, sampled, graded))
            self._ahead.seek(record.step, self._ahead.rows_drawn(record.step - 1) + len(rollouts))
        for record in (unfinished := manifest.in_flight[len(self._flights) :]):
            assert record.version is not None
            trainer.load(checkpoint.path / record.weights, Progress(record.version))
            self._launch(record.step, record.done, self._refit())
            self.settle()
        if unfinished:
            trainer.load(checkpoint.path / WEIGHTS, manifest.progress)

    def _trainer_idle(self, log: StepLog) -> float:
        return log.seconds("wait")
