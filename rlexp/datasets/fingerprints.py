"""Hashes by which two datasets are told apart, wherever their files are."""

import hashlib
import json
from collections.abc import Iterable

from rlexp.datasets.items import Item
from rlexp.types import Example


def rows_hash(items: Iterable[Item]) -> str:
    """Covers the rows as stored, so that runs with other prompt templates can be compared."""
    return _hash(item.row.columns for item in items)


def row_hash(item: Item) -> str:
    return rows_hash([item])[:8]


def tokens_hash(examples: Iterable[Example]) -> str:
    """Covers a row's token ids, and which of them are trained on."""
    return _hash((e.prompt, [(c.ids, c.loss_mask) for c in e.continuations]) for e in examples)[:8]


def prompts_hash(items: Iterable[Item]) -> str:
    """Hashes the rows as stored, and also as they were parsed and templated."""
    return _hash((i.row.columns, i.prompt.messages, i.replies, i.turns, *i.labels) for i in items)


def _hash(records: Iterable[object]) -> str:
    digest, encoder = hashlib.sha256(), json.JSONEncoder(default=_as_text, sort_keys=True)
    for record in records:
        digest.update(encoder.encode(record).encode())
    return digest.hexdigest()


def _as_text(value: object) -> str:
    """Spells a value that JSON cannot hold, such as a date, without its address in memory."""
    return type(value).__name__ if " at 0x" in (text := str(value)) else text
