"""Lays a micro-batch out as one flat sequence of tokens, in which nothing is computed twice."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy import ndarray

from rlexp.batching.batch import Batch

Path = tuple[range, ...]  # the rows of one sequence, from its first token on
_ROOT = -1  # the row before every first token


@dataclass(frozen=True)
class Segment:
    """A run of consecutive rows in a pack, and the earlier rows that they attend to."""

    rows: range
    context: tuple[Sequence[int], ...]
    shift: int = 0  # how many of the pack's earlier rows are on other context-parallel ranks

    @property
    def local_rows(self) -> range:
        return range(self.rows.start - self.shift, self.rows.stop - self.shift)

    @property
    def key_rows(self) -> ndarray:
        """The rows of the whole sequence so far. A row's index here is its position."""
        return rows_of((*self.context, self.rows))

    @property
    def first_position(self) -> int:
        return sum(map(len, self.context))

    @property
    def end_position(self) -> int:
        return self.first_position + len(self.rows)


@dataclass(frozen=True, eq=False)
class PackedBatch:
    """A pack is a prefix tree of sequences, flattened into one sequence of tokens.

    Each token is a row of the hidden states, and so its index is called its row.

    The sequences `1 2 7 8` and `1 2 9 9` give the ids `1 2 7 9` at the positions `0 1 2 2`. A
    sequence's last token predicts nothing, so it gets no row.
    """

    ids: ndarray  # [rows]
    positions: ndarray  # [rows]
    segments: list[Segment]
    prompt_rows: list[ndarray]  # for each example
    predicting_rows: ndarray  # for each of the batch's `ids`, the row whose logits predict it
    sequence_rows: list[ndarray]  # for each sequence, from its prompt's first token on
    routes: ndarray | None  # the generator's, [rows, layers, top_k]


def pack_batch(batch: Batch, *, whole: bool = False) -> PackedBatch:
    """`whole` gives last tokens a row too. Tokens with different routes never share one."""
    tree, prompt_rows, predicting_rows = _PrefixTree(batch.token_count), [], [rows_of(())]
    prompts, tokens = _keys(batch.prompt_ids, batch.prompt_routes), _keys(batch.ids, batch.routes)
    sequence_rows = []
    for example, sequences in enumerate(batch.groups):
        prompt = tree.insert((), prompts[batch.prompt_slices[example]])
        prompt_rows.append(rows_of(prompt))
        for sequence in sequences:
            own, first = tokens[batch.token_slices[sequence]], len(prompt_rows[-1])
            sequence_rows.append(rows_of(tree.insert(prompt, own if whole else own[:-1])))
            # This is the one place where tokens are shifted against their logits.
            # With no prompt, the first token is not scored, and any row will do for it.
            before = np.maximum(np.arange(first - 1, first - 1 + len(own)), 0)
            predicting_rows.append(sequence_rows[-1][before])
    positions = rows_of([range(s.first_position, s.end_position) for s in tree.segments])
    ids, routes = tree.ids[: len(positions)], None
    if batch.routes is not None and batch.prompt_routes is not None:
        by_row = partial(_by_row, batch, len(ids), prompt_rows, sequence_rows)
        ids, routes = by_row(batch.prompt_ids, batch.ids), by_row(batch.prompt_routes, batch.routes)
    predicting = np.concatenate(predicting_rows)
    return PackedBatch(
        ids, positions, tree.segments, prompt_rows, predicting, sequence_rows, routes
    )


def shared_lengths(batch: Batch) -> ndarray:
    """Returns how many rows each sequence would share with the one before it in its example."""
    own = [tokens[:-1] for tokens in batch.by_sequence(_keys(batch.ids, batch.routes))]
    shared = np.zeros(len(own), np.int64)
    for index in (index for group in batch.groups for index in group[1:]):
        shared[index] = shared_length(own[index - 1], own[index])
    return shared


def shared_length(first: ndarray, second: ndarray) -> int:
    """Counts the values with which both begin."""
    differs = first[: len(second)] != second[: len(first)]
    return int(differs.argmax()) if differs.any() else len(differs)


def _keys(ids: ndarray, routes: ndarray | None) -> ndarray:
    """Returns what the tree compares: each token's id, plus a hash of its routes."""
    if routes is None:
        return ids
    chosen = np.sort(routes).reshape(len(routes), np.prod(routes.shape[1:]))
    weights = np.random.default_rng(0).integers(2**62, size=chosen.shape[1])
    hashes = np.einsum("tk,k->t", chosen, weights, dtype=np.int64)  # The sums wrap around.
    return ids + hashes


def _by_row(
    batch: Batch,
    count: int,
    prompt_rows: list[ndarray],
    sequence_rows: list[ndarray],
    of_prompts: ndarray,
    of_tokens: ndarray,
) -> ndarray:
    """Gives each row its value of a column of the prompts, or of the sequences after them."""
    found = np.empty((count, *of_tokens.shape[1:]), of_tokens.dtype)
    found[rows_of(prompt_rows)] = of_prompts
    own = zip(sequence_rows, batch.example_of, batch.by_sequence(of_tokens), strict=True)
    for rows, example, values in own:
        rows = rows[len(prompt_rows[example]) :]
        found[rows] = values[: len(rows)]
    return found


def rows_of(runs: Sequence[Sequence[int] | ndarray]) -> ndarray:
    """Joins runs of row numbers into one array."""
    arrays = (np.arange(r.start, r.stop, r.step) if isinstance(r, range) else r for r in runs)
    return np.concatenate([np.empty(0, np.int64), *(np.asarray(a, np.int64) for a in arrays)])


class _PrefixTree:
    """A radix tree whose edges are segments, so that whole runs of tokens are compared at once."""

    def __init__(self, capacity: int) -> None:
        self.ids = np.empty(capacity, np.int64)
        self.segments: list[Segment] = []
        self._segment_ends = np.empty(capacity, np.int64)  # for each row
        self._branches: dict[tuple[int, int], int] = {}  # a row and a token, to the row after it

    def insert(self, path: Path, tokens: ndarray) -> Path:
        """Extends a path by tokens, through the rows that hold them already and then new ones."""
        while len(tokens):
            last = path[-1][-1] if path else _ROOT
            start = self._next_row(last, int(tokens[0]))
            if start is None:
                return (*path, self._branch(path, last, tokens))
            stored = self.ids[start : self._segment_ends[start]][: len(tokens)]
            shared = shared_length(stored, tokens)
            path, tokens = (*path, range(start, start + shared)), tokens[shared:]
        return path

    def _next_row(self, row: int, token: int) -> int | None:
        if row != _ROOT and row + 1 < self._segment_ends[row] and self.ids[row + 1] == token:
            return row + 1
        return self._branches.get((row, token))

    def _branch(self, path: Path, last: int, tokens: ndarray) -> range:
        start = self.segments[-1].rows.stop if self.segments else 0
        stop = start + len(tokens)
        self.ids[start:stop], self._segment_ends[start:stop] = tokens, stop
        self._branches[last, int(tokens[0])] = start
        self.segments.append(Segment(range(start, stop), path))
        return range(start, stop)
