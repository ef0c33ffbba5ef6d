"""The tokenised rows of a run, and the batch for each step."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Generic, TypeVar

import numpy as np

from rlexp.data.corpus import Corpus, Tally
from rlexp.data.forms import Item, UnusableRowError
from rlexp.errors import UsageError

T = TypeVar("T")

# A short run on a large dataset tokenises only what it will use, but at least enough rows for the
# count of overlong ones to be telling.
_MIN_TOKENISED = 1000


@dataclass
class Dataset(Generic[T]):
    train: list[T]  # in the first epoch's order
    held_out: list[T]
    skipped: Tally
    batch_size: int
    seed: int | None  # None keeps the stored order
    offset: int = 0  # rows drawn beyond one batch of this size for each step

    def rows_drawn(self, step: int) -> int:
        return self.offset + step * self.batch_size

    def seek(self, step: int, rows_drawn: int) -> None:
        self.offset = rows_drawn - step * self.batch_size

    def another_batch(self, step: int) -> list[T]:
        self.offset += self.batch_size
        return self.batch(step)

    def batch(self, step: int) -> list[T]:
        """Batches run on across the end of an epoch."""
        draws = range(self.rows_drawn(step - 1), self.rows_drawn(step))
        return [self._draw(*divmod(draw, len(self.train))) for draw in draws]

    def _draw(self, epoch: int, index: int) -> T:
        return self.train[_order(len(self.train), self.seed, epoch)[index] if epoch else index]


def tokenise(
    corpus: Corpus,
    encode: Callable[[Item], T],
    *,
    rows: int,
    batch_size: int,
    seed: int | None,
) -> Dataset[T]:
    """`rows` is the most that the run can draw."""
    skipped = Tally()

    def usable(items: Iterable[Item]) -> Iterator[T]:
        for item in items:
            try:
                yield encode(item)
            except UnusableRowError as reason:
                skipped.add(str(reason), item.row)
            except UsageError as error:
                raise item.row.error(str(error)) from None

    shuffled = (corpus.train[index] for index in _order(len(corpus.train), seed, 0))
    train = list(itertools.islice(usable(shuffled), max(rows, _MIN_TOKENISED)))
    if not train:
        raise UsageError(
            f"No training row is usable: {skipped}. A row must fit in train.max_length, and for "
            "GRPO leave room for sampling.max_new_tokens."
        )
    return Dataset(train, list(usable(corpus.held_out)), skipped, batch_size, seed)


@lru_cache(maxsize=2)
def _order(count: int, seed: int | None, epoch: int) -> np.ndarray:
    if seed is None:
        return np.arange(count)
    return np.random.default_rng([seed, epoch]).permutation(count)
