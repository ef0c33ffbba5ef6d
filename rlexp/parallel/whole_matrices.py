"""Applies a function to whole matrices, of which each rank holds only a part.

The ranks share the work. In each round, every rank receives one matrix from the owners of its
parts, and sends each rank that holds some of it that part of the result.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlexp.parallel.cuts import share
from rlexp.parallel.sharding import Box, Shard, Sharding, index_of, part_of


@dataclass(frozen=True)
class _Job:
    """A matrix, or some of the matrices in a stack of experts."""

    name: str
    rows: range  # of the tensor's first dimension
    shards: Sequence[Shard | None]  # each rank's part of those

    def placed(self, box: Box) -> Box:
        """Counts a box's rows from the job's first, which only a stack does not have at 0."""
        first, rows = self.rows.start, box[0]
        return (range(rows[0] - first, rows[-1] + 1 - first), *box[1:]) if first else box


class WholeMatrices:
    """All ranks build it together, each with the names that it holds, and call it together."""

    def __init__(self, sharding: Sharding, names: Collection[str]) -> None:
        self._sharding, self._world = sharding, sharding.mesh.world
        by_rank = self._world.all_gather_object({name: sharding.shards[name] for name in names})
        size, catalogue = self._world.size, sharding.catalogue
        jobs = []
        # Stacks come first, so each fills a round, and mostly stays where its experts are.
        for name in sorted(
            set[str]().union(*by_rank), key=lambda n: (-catalogue[n].ndim, -catalogue[n].numel(), n)
        ):
            count, parts = len(catalogue[name]), size if catalogue[name].ndim == 3 else 1
            for rows in (share(count, part, parts) for part in range(parts)):
                jobs.append(_Job(name, rows, [_within(own.get(name), rows) for own in by_rank]))
        jobs += [_Job("", range(0), [None] * size)] * (-len(jobs) % size)
        self._rounds = [jobs[start : start + size] for start in range(0, len(jobs), size)]

    def map(
        self, function: Callable[[Tensor], Tensor], parts: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, slice, Tensor]]:
        """Yields a name, some rows of this rank's part, and the function's values for those."""
        rank = self._world.rank
        for jobs in self._rounds:
            result = self._gather(jobs, parts)
            result = function(result) if result.numel() else result
            for job, values in zip(jobs, self._scatter(jobs, result), strict=True):
                if job.shards[rank]:
                    yield job.name, self._local_rows(job), values

    def _gather(self, jobs: Sequence[_Job], parts: Mapping[str, Tensor]) -> Tensor:
        """Returns the whole of this rank's job."""
        own = jobs[self._world.rank]
        boxes = [shard.owned if shard else None for shard in own.shards]
        arrived = self._exchange([self._owned(job, parts) for job in jobs], boxes)
        if not own.rows:
            return arrived[0]
        whole = arrived[0].new_empty(len(own.rows), *self._sharding.catalogue[own.name].shape[1:])
        for box, values in zip(boxes, arrived, strict=True):
            if box:
                whole[index_of(own.placed(box))] = values
        return whole

    def _scatter(self, jobs: Sequence[_Job], whole: Tensor) -> list[Tensor]:
        """Returns this rank's part of each job's result."""
        own = jobs[rank := self._world.rank]
        sent = [part_of(whole, own.placed(shard.held)) if shard else None for shard in own.shards]
        shards = (job.shards[rank] for job in jobs)
        return self._exchange(sent, [shard.held if shard else None for shard in shards])

    def _exchange(self, sent: Sequence[Tensor | None], boxes: Sequence[Box | None]) -> list[Tensor]:
        """Sends each rank a tensor or nothing, and returns the box that comes from each."""
        device, shapes = self._sharding.mesh.device, [tuple(map(len, box or [()])) for box in boxes]
        flat = [(torch.empty(0) if each is None else each).flatten().to(device) for each in sent]
        sizes = list(map(math.prod, shapes))
        arrived = self._world.all_to_all(torch.cat(flat), list(map(len, flat)), sizes).split(sizes)
        return [values.view(shape) for values, shape in zip(arrived, shapes, strict=True)]

    def _owned(self, job: _Job, parts: Mapping[str, Tensor]) -> Tensor | None:
        if not ((shard := job.shards[self._world.rank]) and shard.owned):
            return None
        return shard.owned_part(parts[job.name][self._local_rows(job)])

    def _local_rows(self, job: _Job) -> slice:
        places = _places(self._sharding.shards[job.name], job.rows)
        return slice(places.start, places.stop)


def _places(shard: Shard, rows: range) -> range:
    """Returns where some rows of a tensor are among those that a rank holds."""
    return range(bisect_left(shard.held[0], rows.start), bisect_left(shard.held[0], rows.stop))


def _within(shard: Shard | None, rows: range) -> Shard | None:
    return shard.rows(places) if shard and (places := _places(shard, rows)) else None
