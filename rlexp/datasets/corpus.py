"""Reads and checks a whole dataset as text, and holds part of it out."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rlexp.config.mix import Source, sources_of
from rlexp.config.schema import DatasetConfig
from rlexp.datasets.columns import Columns
from rlexp.datasets.fingerprints import rows_hash
from rlexp.datasets.items import Item
from rlexp.datasets.picture_rows import RowPictures
from rlexp.datasets.readers.folders import is_saved_dataset, unread_files
from rlexp.datasets.readers.sources import (
    ColumnarRecords,
    has_splits,
    has_subset,
    local_files,
    numbered_rows,
    read_rows,
)
from rlexp.datasets.rows import Row, UnusableRowError
from rlexp.datasets.tasks.arithmetic import arithmetic_rows
from rlexp.datasets.tasks.blank import blank_rows
from rlexp.datasets.tasks.gym import gym_rows
from rlexp.datasets.tasks.lookup import lookup_rows
from rlexp.datasets.tasks.shapes import shapes_rows
from rlexp.errors import UsageError
from rlexp.process.imports import paused_gc
from rlexp.usercode.functions import NOTHING, PYTHON, Supplied, not_supplied

_DEFAULT_HELD_OUT, _DEFAULT_HELD_OUT_SHARE = 64, 0.1
_FILES_NAMED = 10
HASH_BYTES = 12
_TRAINED_ON = "held-out, but with a prompt that is trained on; dataset.eval_pick=first scores them"
_TASKS: dict[str, Callable[[], Iterable[Row]]] = {
    "arithmetic": arithmetic_rows,
    "lookup": lookup_rows,
    "shapes": shapes_rows,
    "blank": blank_rows,
}
Place = tuple[str, str, str | None]  # a path, a split and a subset


@dataclass
class Tally:
    """Counts rows by reason, and remembers where the first row with each reason is."""

    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)

    def add(self, reason: str, row: Row) -> None:
        self.counts[reason] += 1
        self.first.setdefault(reason, row.place)

    def __str__(self) -> str:
        return "; ".join(f"{n:,} {why} (as at {self.first[why]})" for why, n in self.counts.items())


@dataclass(frozen=True)
class Corpus:
    train: list[Item]
    held_out: list[Item]
    skipped: Tally
    leaked: int  # held-out rows that are scored, though their prompt is also trained on
    source: str = ""  # of the held-out rows, as messages name it
    source_rows: int = 0  # all rows of that source, even if skipped or past dataset.eval_size
    notes: tuple[str, ...] = ()  # warnings about what was not read
    mix: tuple[Source, ...] = ()  # if there are several
    benchmarks: Mapping[str, "Corpus"] = field(default_factory=dict)  # with only held-out rows

    @property
    def items(self) -> list[Item]:
        scored = (item for each in self.benchmarks.values() for item in each.held_out)
        return [*self.train, *self.held_out, *scored]


@paused_gc()  # The garbage collector would scan all earlier rows again and again.
def load_corpus(
    config: DatasetConfig,
    understand: Callable[[Row], Item],
    *,
    hold_out: bool,
    supplied: Supplied = NOTHING,
    by_columns: bool = False,
) -> Corpus:
    """`by_columns` splits off held-out rows that have no prompt by all else that they have."""
    skipped, read, pictures = Tally(), list[Place](), RowPictures(config.image_key)

    def items(path: str | None, split: str, subset: str | None) -> list[Item]:
        usable = []
        for row in _rows(config, path, split, subset, supplied):
            try:
                usable.append(pictures.placed(understand(pictures.lifted(row))))
            except UnusableRowError as reason:
                skipped.add(str(reason), row)
        if path:
            read.append((path, split, subset))
        if not usable:
            source = path and supplied.argument_of(path)
            raise UsageError(f"{source} has no usable row: {str(skipped) or 'it is empty'}.")
        return usable

    train = items(config.path, config.split, config.subset)
    unusable = skipped.counts.total()
    if not (hold_out and has_own_held_out(config)):
        parts = _split(train, config.eval_size, by_columns) if hold_out else (train, [])
        name = _name(config, config.path, config.split, supplied)
        return Corpus(*parts, skipped, 0, name, len(train) + unusable, _unread(read))
    path = config.eval_path or config.path
    split = config.eval_split or held_out_split(str(path))
    own = items(path, split, _held_out_subset(config))
    rows, name = len(own) + skipped.counts.total() - unusable, _name(config, path, split, supplied)
    corpus = Corpus(train, own, skipped, 0, name, rows, _unread(read))
    return _sampled(without_trained(corpus, config, set(map(_row_key, train))), config)


def without_trained(corpus: Corpus, config: DatasetConfig, trained: Collection[bytes]) -> Corpus:
    """Leaves out the held-out rows whose prompt is among `trained`, or only counts them."""
    if not trained or not (seen := [i for i in corpus.held_out if _row_key(i) in trained]):
        return corpus
    if config.eval_pick == "first":
        kept = {id(item) for item in corpus.held_out[: config.eval_size]}
        return replace(corpus, leaked=max(corpus.leaked, sum(id(item) in kept for item in seen)))
    for item in seen:
        corpus.skipped.add(_TRAINED_ON, item.row)
    return replace(corpus, held_out=[i for i in corpus.held_out if _row_key(i) not in trained])


def as_benchmark(
    name: str, corpus: Corpus, config: DatasetConfig, trained: Collection[bytes]
) -> Corpus:
    """Holds out all rows that are not among `trained`, up to the benchmark's `eval_size`."""
    rows = corpus.held_out or corpus.train
    rows = [replace(item, source=f"benchmark/{name}") for item in rows]
    return _sampled(
        without_trained(replace(corpus, train=[], held_out=rows), config, trained), config
    )


def trained_hashes(items: Iterable[Item]) -> set[bytes]:
    """Returns the keys by which a later run knows these rows, with an environment or without."""
    return {key(item) for item in items for key in (_prompt_key, _whole_row_key)}


def _sampled(corpus: Corpus, config: DatasetConfig) -> Corpus:
    """Cuts the held-out rows to `dataset.eval_size`, by hash, since a file may be sorted."""
    rows, size = corpus.held_out, config.eval_size
    if config.eval_pick == "first" or not size:
        return replace(corpus, held_out=rows[:size])
    chosen = heapq.nsmallest(size, range(len(rows)), key=lambda index: _row_key(rows[index]))
    return replace(corpus, held_out=[rows[index] for index in sorted(chosen)])


@paused_gc()
def mixed(sources: Sequence[Source], corpora: Sequence[Corpus], *, trains: bool) -> Corpus:
    """Joins the sources of dataset.mix, and marks each row with its source's name."""
    train, held_out, skipped = list[Item](), list[Item](), Tally()
    for source, corpus in zip(sources, corpora, strict=True):
        train += (replace(item, source=source.name) for item in corpus.train)
        held_out += (replace(item, source=source.name) for item in corpus.held_out)
        skipped = Tally(
            skipped.counts + corpus.skipped.counts, corpus.skipped.first | skipped.first
        )
    joined = Corpus(
        train,
        held_out,
        skipped,
        0,
        " and ".join(corpus.source for corpus in corpora),
        sum(corpus.source_rows for corpus in corpora),
        tuple(note for corpus in corpora for note in corpus.notes),
        tuple(sources),
    )
    whole = replace(sources[0].dataset, eval_size=None)
    trained = set(map(_row_key, train)) if held_out and trains else ()
    return without_trained(joined, whole, trained)


def has_own_held_out(config: DatasetConfig) -> bool:
    """Says whether held-out rows have a file or a split of their own."""
    if config.mix:
        return all(has_own_held_out(source.dataset) for source in sources_of(config))
    return bool(config.eval_path or (config.eval_split and config.path and has_splits(config.path)))


def _held_out_subset(config: DatasetConfig) -> str | None:
    if config.eval_subset or config.eval_path in (None, config.path):
        return config.eval_subset or config.subset
    shared = config.subset and has_subset(str(config.eval_path), config.subset)
    return config.subset if shared else None


def _row_key(item: Item) -> bytes:
    """Returns a hash that is equal for two rows that pose the same task."""
    return _whole_row_key(item) if item.is_read_whole else _prompt_key(item)


def _whole_row_key(item: Item) -> bytes:
    return bytes.fromhex(rows_hash([item]))[:HASH_BYTES]


def _prompt_key(item: Item) -> bytes:
    """Hashes all that a row asks, in later turns too, or a text that has no prompt."""
    turns = (m for m in item.turns or () if m["role"] != "assistant" or not item.prompt.stated)
    return _words_hash([*item.prompt.stated, *(message["content"] for message in turns)])


def _unread(read: Sequence[Place]) -> tuple[str, ...]:
    """Returns a warning for each folder that has files beside those that were read."""
    plain = [place for place in read if not is_saved_dataset(Path(place[0]).expanduser())]
    files, notes = [file for place in plain for file in local_files(*place)], []
    for folder in dict.fromkeys(Path(path).expanduser() for path, _, _ in plain):
        if folder.is_dir() and (left := unread_files(folder, files)):
            more = f" and {len(left) - _FILES_NAMED:,} more" if left[_FILES_NAMED:] else ""
            notes.append(
                f"Not read from {folder}: {', '.join(left[:_FILES_NAMED])}{more}. They are of "
                "another split, subset or format, or are compressed copies."
            )
    return tuple(notes)


def _name(config: DatasetConfig, path: str | None, split: str, supplied: Supplied) -> str:
    if not path:
        return f"the generated task {config.task or config.generate}"
    if path.startswith(PYTHON):
        return f"the rows given as {supplied.argument_of(path)}"
    return f"{path} (split {split})" if has_splits(path) else path


def _rows(
    config: DatasetConfig, path: str | None, split: str, subset: str | None, supplied: Supplied
) -> Iterable[Row]:
    if path and path.startswith(PYTHON):
        if path not in supplied.rows:
            key = "dataset.path" if path == config.path else "dataset.eval_path"
            raise not_supplied(key, "a list of rows")
        argument, rows = supplied.rows[path]
        return numbered_rows(rows, argument, columnar=isinstance(rows, ColumnarRecords))
    if path:
        names = Columns(config).known_names()
        return read_rows(
            path, split=split, subset=subset, known_names=names, encoding=config.encoding
        )
    if config.generate:
        built_in = _TASKS.get(config.generate)
        return built_in() if built_in else gym_rows(config)
    raise UsageError("dataset.path is not set. Give it a file, a folder or a hub id.")


def held_out_split(path: str) -> str:
    return "train" if Path(path).expanduser().is_dir() and not has_splits(path) else "test"


def _split(items: list[Item], size: int | None, by_columns: bool) -> tuple[list[Item], list[Item]]:
    """Holds out the prompts with the lowest hashes, which no seed or row order changes."""
    prints = [
        _whole_row_key(item) if by_columns and not item.prompt.question else _fingerprint(item)
        for item in items
    ]
    wanted = size or min(_DEFAULT_HELD_OUT, int(len(items) * _DEFAULT_HELD_OUT_SHARE))
    held = set(heapq.nsmallest(wanted, prints))
    if held.issuperset(prints):
        if size is None:
            return items, []
        raise UsageError(
            f"dataset.eval_size={size} would hold out all {len(items)} rows. Lower it, give "
            "dataset.eval_path, or set eval.every=0."
        )
    marked = list(zip(items, prints, strict=True))
    return [i for i, p in marked if p not in held], [i for i, p in marked if p in held]


def _fingerprint(item: Item) -> bytes:
    """Hashes a prompt without its system message. A stored run's split depends on it."""
    messages = item.prompt.messages or item.turns or []
    return _words_hash([m["content"] for m in messages if m["role"] != "system"])


def _words_hash(texts: Sequence[str]) -> bytes:
    """Ignores spacing and case."""
    words = " ".join(texts).casefold().split()
    return hashlib.sha256(" ".join(words).encode(errors="replace")).digest()[:HASH_BYTES]
