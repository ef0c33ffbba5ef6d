"""Finds the columns that a task needs, by their usual names or by those in the config."""

import re
from functools import lru_cache
from typing import TYPE_CHECKING

from rlexp.data.rows import Row
from rlexp.errors import did_you_mean

if TYPE_CHECKING:  # The grading process imports this module, and starts sooner without pydantic.
    from rlexp.config.schema import DatasetConfig

# The first name wins where a row has several; among the others, the user must choose.
USUAL_NAMES = {
    "prompt": ("prompt", "question", "problem", "instruction", "query", "input"),
    "answer": ("answer", "solution", "groundtruth", "finalanswer", "target", "label", "output"),
    "completion": ("completion", "response", "output", "answer", "solution", "target", "chosen"),
    "chosen": ("chosen", "chosenresponse", "responsechosen", "preferred", "accepted"),
    "rejected": ("rejected", "rejectedresponse", "responserejected", "dispreferred"),
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "systemprompt"),
    "text": ("text",),
}
_SETTINGS = {"completion": "answer_key", "messages": "prompt_key", "text": "prompt_key"}


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Ignores case, padding and separators: ` Ground truth ` is `ground_truth`."""
    return re.sub(r"[\s_-]+", "", name).casefold()


class Columns:
    def __init__(self, config: "DatasetConfig") -> None:
        self._config = config
        self._found: dict[tuple[str, ...], str | None] = {}

    def known_names(self) -> set[str]:
        """Plain names, by which to recognise a table's header."""
        chosen = [self._configured(role) or "" for role in USUAL_NAMES]
        placeholders = re.findall(r"\{([^{}]+)\}", self._config.template or "")
        usual = [name for names in USUAL_NAMES.values() for name in names]
        return {plain_name(name) for name in (*usual, *chosen, *placeholders) if name}

    def find(self, row: Row, role: str) -> str | None:
        key = (role, *row.columns)
        if key not in self._found:
            self._found[key] = self._search(row, role)
        return self._found[key]

    def require(self, row: Row, role: str) -> str:
        if name := self.find(row, role):
            return name
        raise row.error(
            f"there is no {role} column among {list(row.columns)}. Call it {role}, or name it "
            f"with dataset.{_setting(role)}."
        )

    def _configured(self, role: str) -> str | None:
        if role in ("messages", "system", "text"):
            return None
        return getattr(self._config, _setting(role))

    def _search(self, row: Row, role: str) -> str | None:
        if wanted := self._configured(role):
            return column_named(row, wanted, f"dataset.{_setting(role)}")
        usual = USUAL_NAMES[role]
        present = [name for name in row.columns if plain_name(name) in usual]
        present = [name for name in present if plain_name(name) == usual[0]] or present
        if len(present) > 1:
            raise row.error(
                f"each of the columns {present} could be the {role}. "
                f"Choose with dataset.{_setting(role)}."
            )
        return present[0] if present else None


def column_named(row: Row, wanted: str, asker: str) -> str:
    if wanted in row.columns:
        return wanted
    matches = [name for name in row.columns if plain_name(name) == plain_name(wanted)]
    if len(matches) != 1:
        raise row.error(
            f"{asker} asks for the column {wanted!r}, and the row has {list(row.columns)}."
            + did_you_mean(wanted, row.columns)
        )
    return matches[0]


def _setting(role: str) -> str:
    return _SETTINGS.get(role, f"{role}_key")
