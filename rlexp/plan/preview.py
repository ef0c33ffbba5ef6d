"""`rlexp data`: shows a run's rows as its model will see them. It loads no weights."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlexp import console
from rlexp.batching.picture_ids import feature_counts
from rlexp.chat.format import ChatFormat
from rlexp.config.mix import benchmarks_of, is_graded, sources_of
from rlexp.config.schema import Config
from rlexp.datasets.corpus import Corpus
from rlexp.datasets.dataset import ALL_ROWS, Dataset
from rlexp.datasets.items import Item
from rlexp.plan.planner import plan_rows, reachable_rows
from rlexp.types import Example

_SAMPLED = 10_000  # So many rows take seconds to tokenise.


def show_data(config: Config, corpus: Corpus, shown: int, *, every_row: bool = False) -> None:
    needs, rows = config.algorithm.needs, max(reachable_rows(config), shown, _SAMPLED)
    with console.held_warnings() as notes:
        reader, dataset = plan_rows(config, corpus, ALL_ROWS if every_row else rows)
    console.say(f"{config.algorithm.name.upper()} on {config.model.name}. The loss covers «this».")
    if config.environment.agent:
        console.say("The agent gets these rows, and what the model sees is up to the agent.")
    for index in _first_rows(dataset, shown):
        _show_row(reader.chat, dataset.train_items[index], dataset.train[index])
    console.say()
    _show_counts(config, corpus, dataset)
    console.say()
    _show_lengths(dataset.train)
    if shown_in := [item.prompt.pictures for item in corpus.train if item.prompt.pictures]:
        different = len(set(itertools.chain(*shown_in)))
        console.say(f"{len(shown_in):,} training rows have pictures, {different:,} different ones.")
    limit = f"A sequence may have {reader.max_length:,} tokens"
    new = f", of which {config.sampling.max_new_tokens:,} are sampled" if needs.generator else ""
    console.say(f"{limit}{new}.")
    if len(dataset.train) + dataset.skipped.counts.total() < len(corpus.train):
        console.say(f"{len(dataset.train):,} training rows were tokenised. --all checks the rest.")
    if unused := dict.fromkeys(name for item in corpus.train for name in item.unused):
        others = ", but a reward function gets" if is_graded(config) else ""
        console.say(f"Columns that the model does not see{others}: {', '.join(unused)}")
    for note in notes:
        console.warn(note)


def marked_text(chat: ChatFormat, example: Example) -> list[str]:
    """Returns the prompt with each continuation, or alone, and with the trained tokens in «»."""
    texts = []
    for ids, mask in [(c.ids, c.mask) for c in example.continuations] or [((), ())]:
        trained = (False,) * len(example.prompt) + mask
        pieces = zip(trained, chat.spell(example.prompt + ids), strict=True)
        runs = (
            (on, "".join(p for _, p in run))
            for on, run in itertools.groupby(pieces, lambda p: p[0])
        )
        texts.append("".join(f"«{text}»" if on else text for on, text in runs))
    return texts


def _first_rows(dataset: Dataset[Any], count: int) -> list[int]:
    """Returns those that the run starts with, and one of each source that they lack."""
    first = [dataset.drawn(number) for number in range(min(count, len(dataset.train)))]
    return list(dict.fromkeys(first + [s.rows[0] for s in dataset.streams if count]))


def _show_row(chat: ChatFormat, item: Item, row: Any) -> None:
    texts = [
        text for example in getattr(row, "examples", ()) for text in marked_text(chat, example)
    ]
    for title, text in zip(_titles(item, len(texts)), texts, strict=False):
        console.say(f"\n--- {item.row.place}{title}{' (cut to fit)' if row.truncated else ''}")
        console.say(text)
    if sizes := [f"{w:,} x {h:,}" for w, h in (each.size for each in item.prompt.pictures)]:
        console.say(f"--- pictures: {', '.join(sizes)} pixels")
    if item.answer is not None:
        console.say(
            f"--- answer: {' or '.join(answer.rpartition('#### ')[2] for answer in item.answers)}"
        )


def _titles(item: Item, count: int) -> Iterator[str]:
    if item.replies:
        return (f", {label}" for label in item.labels or ("chosen", "rejected"))
    return (f", sequence {n} of {count}" if count > 1 else "" for n in itertools.count(1))


def _show_counts(config: Config, corpus: Corpus, dataset: Dataset[Any]) -> None:
    sources, graded = sources_of(config.dataset), is_graded(config)
    train = Counter(item.source for item in corpus.train)
    held_out = Counter(item.source for item in dataset.held_out_items)
    total = sum(source.weight for source in sources)
    rows = [["source", "training rows", "held out", "of each batch", "reward" if graded else ""]]
    for each in sources:
        name = each.name or each.dataset.path or each.dataset.generate or ""
        counts = f"{train[each.name]:,}", f"{held_out[each.name]:,}", f"{each.weight / total:.0%}"
        rows.append([name, *counts, (each.dataset.reward or "") if graded else ""])
    for name, own in benchmarks_of(config).items():
        count, reward = len(dataset.benchmarks[name].held_out), own.dataset.reward
        rows.append([f"benchmark {name}", "", f"{count:,}", "", (reward or "") if graded else ""])
    console.table(rows)


def _show_lengths(rows: Sequence[Any]) -> None:
    lengths = {name: list[int]() for name in ("prompt", "picture", "trained", "sequence")}
    for example in (example for row in rows for example in getattr(row, "examples", ())):
        lengths["prompt"].append(start := len(example.prompt))
        lengths["picture"] += feature_counts(example)
        lengths["trained"] += (sum(each.mask) for each in example.continuations)
        lengths["sequence"] += (start + len(each.ids) for each in example.continuations)
    table = [["tokens", "least", "median", "95%", "most", "sum"]]
    for name, values in lengths.items():
        if values:
            figures = np.percentile(values, [0, 50, 95, 100], method="higher")
            table.append([name, *(f"{figure:,}" for figure in (*figures, sum(values)))])
    console.table(table)
