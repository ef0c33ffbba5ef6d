"""`rlexp generate`: samples for every row, written piece by piece."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlexp import console
from rlexp.config.keys import flatten, has_trait, hashed_keys
from rlexp.config.schema import Config, Trait
from rlexp.datasets.fingerprints import rows_hash
from rlexp.errors import RunError
from rlexp.files.redaction import without_secrets
from rlexp.plan.rows import read_every_row
from rlexp.process.imports import paused_gc
from rlexp.rollouts.collector import RolloutCollector
from rlexp.rollouts.records import Draw
from rlexp.run.sample_file import SampleFile, as_demonstration
from rlexp.run.start import check_vllm
from rlexp.usercode.functions import Supplied

if TYPE_CHECKING:
    from rlexp.plan.planner import Plan

_BATCHES = 2  # in a piece. With more, less time goes to its longest samples, and a stop loses more.
_DECIDE_THE_SAMPLES = (
    *("model.", "adapter.", "dataset.", "environment.", "sampling.", "seed", "numerics"),
    *("eval.samples", "eval.temperature", "train.max_length"),
)


def write_samples(config: Config, supplied: Supplied, out: Path) -> None:
    file = SampleFile(out)
    check_vllm(config)
    corpus = read_every_row(config, supplied)
    with paused_gc():  # This imports torch, so a bad file has been reported before.
        from rlexp.plan.planner import plan_evaluation

    plan = plan_evaluation(config, corpus, supplied, generates=True)
    for note in plan.notes:
        console.warn(note)
    rows, samples = [item.row.number for item in plan.dataset.train_items], config.eval.samples
    try:
        with file.opened(_settings(plan)):
            if (done := file.rows_done(rows, samples)) < len(rows):
                _sample_from(done, plan, file)
    except (KeyboardInterrupt, RunError):
        console.say_last(f"{out} has the rows that were done. The same command goes on.")
        raise
    finally:
        if plan.weights:
            plan.weights.release()
    console.say(f"{out} has {len(rows) * samples:,} samples of {len(rows):,} rows.")


def _settings(plan: Plan) -> dict[str, Any]:
    """Returns all that the samples depend on. The layout and the backend may change at a stop."""
    settings = {
        key: value
        for key, value in flatten(without_secrets(asdict(plan.config))).items()
        if key.startswith(_DECIDE_THE_SAMPLES)
        if not (has_trait(key, Trait.LAYOUT) or key in hashed_keys())
    }
    code = {name: plan.fingerprints.get(name) for name in ("reward", "environment")}
    checkpoint = plan.weights and str(plan.weights.path)
    return settings | code | {"set of rows": rows_hash(plan.corpus.train), "checkpoint": checkpoint}


def _sample_from(done: int, plan: Plan, file: SampleFile) -> None:
    from rlexp.run.job import open_algorithm, start_ranks

    config, total = plan.config, len(plan.dataset.train)
    model = plan.weights.path if plan.weights else config.model.name
    console.say(
        f"Sampling {model} at temperature {config.eval.temperature:g}: {config.eval.samples} for "
        f"each of {total - done:,} rows{f', after the {done:,} that are done' * bool(done)}"
    )
    with start_ranks(plan) as clients:
        if plan.weights:
            clients.trainer.restore(plan.weights, optimizer=False)
        with open_algorithm(plan, clients, file.path.parent) as algorithm:
            algorithm.supply.catch_up()
            size = max(1, _BATCHES * config.backend.max_sequences // config.eval.samples)
            with console.progress("sampling", "row", total=total, initial=done) as bar:
                for start in range(done - done % size, total, size):
                    piece = range(max(start, done), min(start + size, total))
                    file.append(list(_records(plan, algorithm.collector, piece)))
                    bar.update(len(piece))


def _records(plan: Plan, collector: RolloutCollector, piece: range) -> Iterator[dict[str, Any]]:
    """Samples some rows. A row's randomness is keyed by its index, so a stop changes none."""
    draw = replace(Draw.for_evaluation(plan.config), first=piece.start)
    sampled = collector.sample(plan.dataset.train[piece.start : piece.stop], draw)
    rollouts = sampled.grade(0)
    for index, submission in enumerate(sampled.submissions):
        item = submission.item
        agent = sampled.episodes[index].agent if sampled.episodes else None
        if agent and agent.last:  # An agent's conversation is its own, and not the row's.
            own = replace(item, prompt=agent.last.prompt)
            submission = replace(submission, item=own, messages=agent.last.messages)
        graded = {"reward": rollouts.rewards[index], "rewards": rollouts.parts[index]}
        yield {
            **as_demonstration(submission),
            **(graded if plan.reward else {}),
            "truncated": rollouts.truncated[index],
            "row": item.row.place,
            "sample": index % draw.group_size,
            "answer": item.answer,
            "columns": item.row.columns,
        }
