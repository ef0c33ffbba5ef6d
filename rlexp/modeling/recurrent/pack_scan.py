"""Recurrence within a pack. Each branch of the prefix tree starts from its parent's last state.

So a group's prompt is run once, and nothing passes from one sequence into another. The runs of one
depth go through the kernel together, as a padded batch.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from rlexp.batching.packing import Segment, rows_of
from rlexp.kernels.transfer import to_device
from rlexp.modeling.inputs import Recurrence

# A shared part with fewer rows is run again by each branch, which costs less than one more depth.
_FEWEST_SHARED = 32
_FEWEST_FILLED = 0.7  # the share of a batch's longest run that each other one must have


@dataclass(frozen=True, eq=False)
class _Run:
    rows: ndarray
    start: "_Run | int | None"  # the run before it, or the number of a state that is given

    @property
    def depth(self) -> int:
        return self.start.depth + 1 if isinstance(self.start, _Run) else 0


@dataclass(frozen=True)
class _Batch:
    runs: list[_Run]
    rows: Tensor  # [runs, tokens]
    valid: Tensor


class PackScan:
    """`ends` are the rows whose states `with_states` returns.

    Segments with a `shift` go on from earlier passes: each from the given state of its own number.
    """

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, ends: Sequence[int] = ()
    ) -> None:
        self._segments, self._device, self._ends = segments, device, ends

    def __call__(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        return self.with_states(recurrence, inputs, None)[0]

    def with_states(
        self, recurrence: Recurrence, inputs: Sequence[Tensor], given: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the outputs, and the state after each of the `ends`."""
        states: dict[object, Tensor] = {} if given is None else dict(enumerate(given))
        outputs = []
        for batch in self._batches:
            starts = [states[run.start] for run in batch.runs if run.start is not None]
            taken = (t.index_select(0, batch.rows.flatten()) for t in inputs)
            output, final = recurrence.run(
                *(each.unflatten(0, batch.rows.shape) for each in taken),
                *recurrence.weights,
                batch.valid,
                torch.stack(starts) if starts else None,
            )
            outputs.append(output.flatten(0, 1))
            states |= zip(batch.runs, final.unbind(), strict=True)
        ended = [states[self._runs[end]] for end in self._ends]
        return torch.cat(outputs).index_select(0, self._sources), ended

    @cached_property
    def _runs(self) -> dict[int, _Run]:
        """The runs by their last rows, each after the one that it starts from."""
        forks = {s.context[-1][-1] for s in self._segments if s.context and not s.shift}
        ends, runs = set(self._ends), dict[int, _Run]()
        cuts = forks | ends
        pending: dict[int, _Run] = {}  # for each row at a fork, what a branch must begin with
        for number, segment in enumerate(self._segments):
            rows, lead = segment.local_rows, _Run(rows_of(()), number if segment.shift else None)
            if segment.context and not segment.shift:
                lead = pending[segment.context[-1][-1]]
            stops = sorted({row + 1 for row in cuts if row in rows} | {rows.stop})
            for start, stop in itertools.pairwise([rows.start, *stops]):
                lead, last = _Run(rows_of([lead.rows, range(start, stop)]), lead.start), stop - 1
                if last in ends or last not in forks or len(lead.rows) >= _FEWEST_SHARED:
                    runs[last], lead = lead, _Run(rows_of(()), lead)
                pending[last] = lead
        return runs

    @cached_property
    def _batches(self) -> list[_Batch]:
        batches = []
        for runs in _similar(list(self._runs.values())):
            columns = np.arange(len(runs[0].rows))
            rows = np.stack([run.rows.take(columns, mode="clip") for run in runs])
            valid = np.stack([columns < len(run.rows) for run in runs])
            tensors = to_device(rows, self._device), to_device(valid, self._device, torch.bool)
            batches.append(_Batch(runs, *tensors))
        return batches

    @cached_property
    def _sources(self) -> Tensor:
        """Where each row lies among the padded outputs."""
        sources, offset = np.empty(max(self._runs) + 1, np.int64), 0
        for batch in self._batches:
            for run in batch.runs:
                sources[run.rows] = offset + np.arange(len(run.rows))
                offset += batch.rows.shape[1]
        return to_device(sources, self._device)


def _similar(runs: list[_Run]) -> Iterator[list[_Run]]:
    """Groups runs of one depth and of similar length, each group with its longest run first."""
    batch: list[_Run] = []
    for run in sorted(runs, key=lambda run: (run.depth, -len(run.rows))):
        if batch:
            fills = len(run.rows) + _FEWEST_SHARED >= _FEWEST_FILLED * len(batch[0].rows)
            if run.depth != batch[0].depth or not fills:
                yield batch
                batch = []
        batch.append(run)
    yield batch
