"""Tokenises the rows that a run can reach, and says what became of them."""

import math
import re
from collections.abc import Mapping
from typing import Any

from rlexp import console
from rlexp.algorithms.base import algorithm_of
from rlexp.chat.message_keys import MEDIA_KEYS
from rlexp.config.mix import sources_of
from rlexp.config.schema import Config
from rlexp.datasets.columns import USUAL_NAMES, plain_name
from rlexp.datasets.corpus import Corpus, Tally
from rlexp.datasets.dataset import Dataset, tokenise
from rlexp.datasets.items import Item
from rlexp.datasets.picture_rows import USUAL_COLUMNS, names_picture
from rlexp.errors import UsageError
from rlexp.files.pictures import is_image
from rlexp.plan.folded_rows import folded, unfolding
from rlexp.plan.tokenizers import OpenedModel
from rlexp.rewards.recipe import Recipe

_MEDIA_FILE = re.compile(r"(?:img|image|audio|video)(?:url|path|file)?s?")
_PLACEHOLDER = re.compile(r"<(?:image|audio|video)>")
# Columns that usually change what a row means. `rlexp data` lists all that are unused.
_OF_THE_PROMPT = {
    *("input", "instruction", "context", "passage", "passages", "document", "documents", "table"),
    *("prompt", *USUAL_NAMES["messages"]),
    *("choices", "options", "history", "system", "systemprompt", "tools", "functions"),
    *("weight", "sampleweight", "img", "imageurl", "imagepath", *MEDIA_KEYS),
}
_OF_THE_REPLY = {  # A reward function gets every column, so these matter only without one.
    *("reasoning", "reasoningcontent", "thinking", "thought", "rationale", "cot", "toolcalls"),
    *("label", "labels", "ktotag", "lossmask"),
    *("preference", "winner", "betterresponseid", "margin"),
}


def tokenise_rows(
    config: Config,
    corpus: Corpus,
    policy: OpenedModel,
    reference: OpenedModel | None,
    rewards: Mapping[str, Recipe],
    rows: int,
    known: dict[int, Any] | None = None,
) -> Dataset[Any]:
    """Tokenises the held-out rows, and the first `rows` that training draws.

    `rewards` are by the items' source. `known` keeps each item's tokens for a sweep's later jobs.
    """
    known = {} if known is None else known
    readers = policy.reader, reference.reader if reference else None
    algorithm, remarks = algorithm_of(type(config.algorithm)), Tally()
    if not config.resume:  # A run that began without them goes on so.
        _refuse_media(corpus, config)

    def encode(item: Item) -> Any:
        bar.update()
        if id(item) not in known:
            reward = rewards.get(item.source)
            if item.prompt.pictures and reward and any(part.model for part in reward.parts):
                raise UsageError(
                    "it has a picture, which a reward model would not see. A judge or a function "
                    "of your own gets it."
                )
            encoded = algorithm.encode(item, config, *readers)
            encoded = folded(encoded) if item.prompt.pictures else encoded
            known[id(item)] = item, encoded, reward.answer_notes(item) if reward else []
        _, encoded, about_answer = known[id(item)]  # It holds the item, so that the id stays its.
        for note in (*sorted(getattr(encoded, "notes", ())), *about_answer):
            remarks.add(note, item.row)
        return encoded

    shuffles = any(source.dataset.shuffle for source in sources_of(config.dataset))
    seed, size = config.seed if shuffles else None, config.train.batch_size
    with console.progress("tokenising", "row", delay=1) as bar:
        dataset = tokenise(corpus, encode, rows=rows, batch_size=size, seed=seed)
    dataset = unfolding(dataset) if policy.reader.chat.pictures else dataset
    if name := next((n for n, each in dataset.benchmarks.items() if not each.held_out), None):
        reasons = filter(None, map(str, (corpus.benchmarks[name].skipped, dataset.skipped)))
        raise UsageError(f"No row of the benchmark {name} can be scored: {'; '.join(reasons)}.")
    notes = [
        *corpus.notes,
        *_count_notes(corpus, dataset),
        *_sentences(_unused_columns(corpus, graded=bool(rewards))),
        *_sentences(remarks),
        *_setting_notes(config, dataset),
        *algorithm.data_notes(corpus),
    ]
    for note in notes:
        console.warn(note)
    return dataset


def row_counts(corpus: Corpus, dataset: Dataset[Any]) -> dict[str, Any]:
    """Returns how many rows were used, cut and left out."""
    return {
        "train": len(corpus.train),
        "tokenised": len(dataset.train),
        "held_out": len(dataset.held_out),
        "truncated": _truncated(dataset),
        "skipped": dict(corpus.skipped.counts + dataset.skipped.counts),
    }


def _truncated(dataset: Dataset[Any]) -> int:
    return sum(row.truncated for row in dataset.rows())


def _sentences(tally: Tally) -> list[str]:
    return [
        f"{note} ({count:,} row{'s' * (count > 1)}, as at {tally.first[note]})"
        for note, count in tally.counts.items()
    ]


def _unused_columns(corpus: Corpus, *, graded: bool) -> Tally:
    tally, telling = Tally(), _OF_THE_PROMPT if graded else _OF_THE_PROMPT | _OF_THE_REPLY
    items = corpus.items
    names = {name for unused in {item.unused for item in items} for name in unused}
    for name in sorted(name for name in names if plain_name(name) in telling):
        note = f"The column {name!r} is unused: the model does not see it, and it weights no row."
        if plain_name(name) in ("input", "instruction", "context", "passage", "document", "table"):
            note += f" dataset.template can put it in the prompt, as {{{name}}} beside {{prompt}}."
        for item in items:
            if name in item.unused and _is_filled(item.row.columns.get(name)):
                tally.add(note, item.row)
    return tally


def _refuse_media(corpus: Corpus, config: Config) -> None:
    """Refuses media that the model would not get, but under dataset.image_key=false."""
    keys = {each.name: each.dataset.image_key for each in sources_of(config.dataset)}
    named = next((key for key in keys.values() if key), None)
    if named and not any(item.prompt.pictures for item in corpus.items):
        raise UsageError(f"dataset.image_key={named}, and no row has a picture in that column.")
    for item in corpus.items:
        for name in item.unused:
            cell = item.row.columns.get(name)
            # A product's image_url need not be part of the task, unless the prompt has its place.
            is_named = plain_name(name) in MEDIA_KEYS or (
                _MEDIA_FILE.fullmatch(plain_name(name))
                and any(_PLACEHOLDER.search(each["content"]) for each in item.prompt.messages)
            )
            is_blind = keys.get(item.source) is False
            if is_blind and plain_name(name) in USUAL_COLUMNS:
                continue
            is_missed = not (is_blind or item.prompt.pictures) and names_picture(item.row, cell)
            if (is_named and _is_filled(cell)) or _is_media(cell) or is_missed:
                raise item.row.error(
                    f"the column {name!r} holds images, sound or video, which the model would not "
                    f"get. If they are its pictures, set dataset.image_key={name}. If the task can "
                    "do without them, remove the column"
                    + (", or set dataset.image_key=false." if is_missed else ".")
                )


def _is_media(cell: Any) -> bool:
    """Knows a picture of PIL's, and the forms in which `datasets` stores a picture or a sound."""
    cell = cell[0] if isinstance(cell, list) and cell else cell
    if isinstance(cell, dict):
        return cell.keys() == {"bytes", "path"} or "sampling_rate" in cell
    return is_image(cell)


def _is_filled(cell: Any) -> bool:
    if isinstance(cell, list):
        return any(map(_is_filled, cell))
    if isinstance(cell, str | dict):
        return cell not in ("", "[]", {})
    return not (cell is None or (isinstance(cell, float) and math.isnan(cell)))


def _count_notes(corpus: Corpus, dataset: Dataset[Any]) -> list[str]:
    notes, truncated = [], _truncated(dataset)
    tried = len(dataset.train) + len(dataset.scored) + dataset.skipped.counts.total()
    if corpus.skipped.counts:
        notes.append(f"Rows left out: {corpus.skipped}.")
    if dataset.skipped.counts:
        notes.append(f"Rows left out, of the {tried:,} tokenised: {dataset.skipped}.")
    if truncated:
        notes.append(
            f"{truncated:,} of the {tried:,} rows tokenised are cut to fit the length limit."
        )
    if corpus.leaked:
        notes.append(f"{corpus.leaked:,} held-out rows have a prompt that is also trained on.")
    return notes


def _setting_notes(config: Config, dataset: Dataset[Any]) -> list[str]:
    notes, settings = [], config.dataset
    if config.eval.every and not dataset.scored:
        notes.append(
            "No row is held out, so nothing is evaluated. Give dataset.eval_path or eval_size."
        )
    elif config.eval.every and settings.mix:
        scored = dataset.held_out_by_source()
        lacking = (source.name for source in sources_of(settings) if source.name not in scored)
        notes += (f"No row of {name} is held out, so it gets no score." for name in lacking)
    for text in config.sampling.stop_strings:
        if re.search(r"\\n(?![a-z])", text):
            notes.append(
                f"The stop string {text} has a backslash and an n. For a line break, use a YAML "
                "file or the shell's $'...' quotes."
            )
    return notes
