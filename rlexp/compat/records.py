"""The released records, which hold tuples, and their conversion to and from a Batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlexp.data.batch import Batch
from rlexp.types import Completion, Continuation, Example, Logprobs, Metrics

Groups = list[list[Completion]]


@dataclass(frozen=True)
class Outcome:
    metrics: Metrics
    logprobs: list[Logprobs]  # for each continuation, before any update


class ReportedRun:
    @property
    def samples_completions(self: Any) -> bool:
        return "reward" in self.charts


def annotate(examples: Sequence[Example], **columns: Sequence[Any]) -> list[Example]:
    """Sets fields of the continuations, from one value for each in order."""
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return [
        Example(example.prompt, tuple(replace(c, **next(rows)) for c in example.continuations))
        for example in examples
    ]


def tuples(batch: Batch, column: Any) -> list[Any]:
    """Returns a column by sequence, or None for each if the batch lacks it."""
    if column is None:
        return [None] * len(batch.lengths)
    return [tuple(values.tolist()) for values in batch.by_sequence(column)]


def as_examples(batch: Batch) -> list[Example]:
    references = tuples(batch, batch.ref_logprobs)
    if batch.ref_totals is not None:
        references = [(total,) for total in batch.ref_totals.tolist()]
    columns = (
        tuples(batch, batch.ids),
        [None if all(mask) else mask for mask in tuples(batch, batch.loss_mask)],
        tuples(batch, batch.kept),
        [each[0] if each else 0.0 for each in tuples(batch, batch.advantages)],
        tuples(batch, batch.generator_logprobs),
        tuples(batch, batch.old_logprobs),
        references,
    )
    continuations = list(map(Continuation, *columns))
    return [
        Example(tuple(batch.prompt(index).tolist()), tuple(continuations[i] for i in group))
        for index, group in enumerate(batch.groups)
    ]


def as_completions(batch: Batch) -> Groups:
    assert batch.truncated is not None
    columns = (tuples(batch, each) for each in (batch.ids, batch.generator_logprobs, batch.kept))
    versions = map(min, tuples(batch, batch.weight_versions))
    completions = list(map(Completion, *columns, batch.truncated.tolist(), versions))
    return [completions[group.start : group.stop] for group in batch.groups]
