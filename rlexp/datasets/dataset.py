"""The tokenised rows of a run, and the batch for each step."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Generic, TypeVar

import numpy as np

from rlexp.datasets.corpus import Corpus, Tally
from rlexp.datasets.items import Item
from rlexp.datasets.rows import UnusableRowError
from rlexp.errors import UsageError

T = TypeVar("T")

# A short run on a large dataset tokenises only what it will use, but at least enough rows for the
# count of overlong ones to be representative.
_MIN_TOKENISED = 1000
ALL_ROWS = 2**60


@dataclass(frozen=True)
class Stream:
    """One source's rows, which are drawn epoch after epoch."""

    rows: range  # of Dataset.train
    weight: float
    seed: int | None


@dataclass
class Dataset(Generic[T]):
    train: Sequence[T]  # in the first epoch's order
    held_out: list[T]
    skipped: Tally
    batch_size: int
    seed: int | None  # None keeps the stored order
    offset: int = 0  # rows drawn beyond one batch of this size for each step
    streams: tuple[Stream, ...] = ()  # of a mix
    train_items: Sequence[Item] = ()  # what each row was made from
    held_out_items: Sequence[Item] = ()
    benchmarks: Mapping[str, "Dataset[T]"] = field(default_factory=dict)  # with only held-out rows

    @property
    def scored(self) -> list[T]:
        """The held-out rows, and those of all benchmarks."""
        return self.held_out + [row for each in self.benchmarks.values() for row in each.held_out]

    def rows(self) -> Iterator[T]:
        """Yields all that is trained on or scored."""
        return itertools.chain(self.train, self.scored)

    @property
    def period(self) -> int:
        """The number of draws that is enough to cover one epoch of every source."""
        total = sum(stream.weight for stream in self.streams)
        periods = (math.ceil((len(s.rows) + 2) * total / s.weight) for s in self.streams)
        return max(periods, default=len(self.train))

    def held_out_by_source(self) -> dict[str, list[int]]:
        """Returns indices into `held_out`. It is empty unless this is a mix."""
        places = defaultdict[str, list[int]](list)
        for index, item in enumerate(self.held_out_items if self.streams else ()):
            places[item.source].append(index)
        return places

    def rows_drawn(self, step: int) -> int:
        return self.offset + step * self.batch_size

    def seek(self, step: int, rows_drawn: int) -> None:
        self.offset = rows_drawn - step * self.batch_size

    def another_batch(self, step: int) -> list[T]:
        self.offset += self.batch_size
        return self.batch(step)

    def batch(self, step: int) -> list[T]:
        """Returns a step's rows. A batch may span two epochs."""
        draws = range(self.rows_drawn(step - 1), self.rows_drawn(step))
        return [self.train[self.drawn(number)] for number in draws]

    def drawn(self, number: int) -> int:
        """Returns the index in `train` of the row that the run draws `number`-th, from 0."""
        stream = Stream(range(len(self.train)), 1, self.seed)
        if self.streams:
            weights = tuple(each.weight for each in self.streams)
            which, earlier = _interleaving(weights, 2 ** number.bit_length())
            stream, number = self.streams[which[number]], int(earlier[number])
        epoch, index = divmod(number, count := len(stream.rows))
        return stream.rows[_order(count, stream.seed, epoch)[index] if epoch else index]


def tokenise(
    corpus: Corpus,
    encode: Callable[[Item], T],
    *,
    rows: int,
    batch_size: int,
    seed: int | None,
) -> Dataset[T]:
    """Shuffles and tokenises a corpus. `rows` is the most rows that the run can draw."""
    skipped = Tally()

    def usable(items: Iterable[Item]) -> Iterator[tuple[Item, T]]:
        for item in items:
            try:
                yield item, encode(item)
            except UnusableRowError as reason:
                skipped.add(str(reason), item.row)
            except UsageError as error:
                raise item.row.error(str(error)) from None

    def first_epoch(name: str, share: float, seed: int | None) -> list[tuple[Item, T]]:
        items = [item for item in corpus.train if item.source == name]
        shuffled = (items[index] for index in _order(len(items), seed, 0))
        wanted = max(math.ceil(min(rows, ALL_ROWS) * share) + len(corpus.mix), _MIN_TOKENISED)
        if not (found := list(itertools.islice(usable(shuffled), wanted))):
            raise UsageError(
                f"No training row{name and f' of {name}'} is usable: {skipped}. A row must fit in "
                "train.max_length, and for GRPO leave room for sampling.max_new_tokens."
            )
        return found

    def only_held_out(part: Corpus) -> Dataset[T]:
        kept = list(usable(part.held_out))
        items, encoded = [item for item, _ in kept], [row for _, row in kept]
        return Dataset([], encoded, skipped, batch_size, seed, held_out_items=items)

    train, streams = [] if corpus.mix else first_epoch("", 1, seed), []
    total = sum(source.weight for source in corpus.mix)
    for source in corpus.mix:
        start, own_seed = len(train), seed if source.dataset.shuffle else None
        train += first_epoch(source.name, source.weight / total, own_seed)
        streams.append(Stream(range(start, len(train)), source.weight, own_seed))
    return replace(
        only_held_out(corpus),
        train=[row for _, row in train],
        streams=tuple(streams),
        train_items=[item for item, _ in train],
        benchmarks={name: only_held_out(each) for name, each in corpus.benchmarks.items()},
    )


@lru_cache(maxsize=2)
def _interleaving(weights: tuple[float, ...], draws: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each draw's source, and how many rows that source has given before.

    This is stride scheduling: a source's k-th row is due at the time (k + 1/2) / weight. So any
    stretch of draws has the sources in proportion, and none depends on the run's length.
    """
    counts = [math.ceil(draws * weight / sum(weights)) + len(weights) for weight in weights]
    earlier = np.concatenate([np.arange(count) for count in counts])
    which = np.repeat(np.arange(len(weights)), counts)
    order = np.argsort((earlier + 0.5) / np.array(weights)[which], kind="stable")[:draws]
    return which[order], earlier[order]


@lru_cache(maxsize=32)
def _order(count: int, seed: int | None, epoch: int) -> np.ndarray:
    if seed is None:
        return np.arange(count)
    return np.random.default_rng([seed, epoch]).permutation(count)
