"""Keeps tokenised rows with pictures small until a step needs them.

A picture may have a thousand ids, each an object of 40 bytes. They count down one by one, so a
folded sequence holds only where each such run starts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np
from numpy import ndarray

from rlexp.batching.picture_ids import Pictures, pictures_in, start_of
from rlexp.datasets.dataset import Dataset
from rlexp.datasets.items import Item


@dataclass(frozen=True, slots=True)
class _Folded:
    runs: ndarray  # [2, runs]: each one's first id plus its place, and its length
    pictures: Pictures


class _Unfolding(Sequence[Any]):
    def __init__(self, rows: Sequence[Any]) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int | slice) -> Any:
        found = self._rows[index]
        return list(map(_unfolded, found)) if isinstance(index, slice) else _unfolded(found)


def folded(row: Any) -> Any:
    """Folds the ids in any algorithm's row."""
    return _with_ids(row, _fold)


def unfolding(dataset: Dataset[Any]) -> Dataset[Any]:
    """Returns a dataset that gives whole rows, where this one has folded ones."""
    return replace(
        dataset,
        train=_Unfolding(dataset.train),
        held_out=list(map(_unfolded, dataset.held_out)),
        benchmarks={name: unfolding(each) for name, each in dataset.benchmarks.items()},
    )


def _unfolded(row: Any) -> Any:
    return _with_ids(row, _unfold)


def _fold(ids: Any) -> Any:
    if not (pictures := pictures_in([ids])):
        return ids
    sums = np.array(ids) + np.arange(len(ids))
    starts = np.flatnonzero(np.diff(sums, prepend=sums[0] + 1))
    return _Folded(np.stack([sums[starts], np.diff(starts, append=len(ids))]), pictures)


def _unfold(ids: Any) -> Any:
    if not isinstance(ids, _Folded):
        return ids
    sums = np.repeat(*ids.runs)
    return start_of(sums - np.arange(len(sums)), len(sums), ids.pictures)


def _with_ids(value: Any, change: Callable[[Any], Any]) -> Any:
    """Changes each sequence of ids among a row's dataclasses and tuples."""
    is_filled = type(value) is tuple and value
    if isinstance(value, _Folded) or (is_filled and isinstance(value[0], int)):
        return change(value)
    if is_filled and is_dataclass(value[0]):
        return tuple(_with_ids(each, change) for each in value)
    if not is_dataclass(value) or isinstance(value, type | Item):
        return value
    own = {each.name: _with_ids(getattr(value, each.name), change) for each in fields(value)}
    return replace(value, **own)
