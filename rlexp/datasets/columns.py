"""Finds the columns that a task needs, by their usual names or by those in the config."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from rlexp.datasets.rows import Row
from rlexp.errors import UsageError, did_you_mean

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
    "input": ("input",),  # Alpaca's, which goes with an instruction
}
_VERL_ANSWER = "reward_model.ground_truth"
# What OpenAI calls them. These count only where a row has none of the usual names.
_FOREIGN_NAMES = {
    "answer": ("reference_answer",),
    "chosen": ("preferred_output",),
    "rejected": ("non_preferred_output",),
}
_SETTINGS = {"completion": "answer_key", "messages": "prompt_key", "text": "prompt_key"}


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Normalises case, spaces and separators, so that ` Ground truth ` matches `ground_truth`."""
    return re.sub(r"[\s_-]+", "", name).casefold()


class Columns:
    def __init__(self, config: "DatasetConfig") -> None:
        self._config = config
        self._by_names: dict[tuple[str, ...], dict[Any, Any]] = {}
        self._latest: tuple[Row | None, dict[Any, Any]] = None, {}

    def known_names(self) -> set[str]:
        """Returns the normalised column names by which a table's header is recognised."""
        chosen = [self._configured(role) or "" for role in USUAL_NAMES]
        placeholders = re.findall(r"\{([^{}]+)\}", self._config.template or "")
        usual = [name for names in USUAL_NAMES.values() for name in names]
        heads = [name.partition(".")[0] for name in (*chosen, *placeholders)]
        return {plain_name(name) for name in (*usual, *chosen, *placeholders, *heads) if name}

    def find(self, row: Row, role: str) -> str | None:
        found = self._known(row)
        if role not in found:
            found[role] = self._search(row, role)
        if (name := found[role]) and name not in row.columns and not row.has(name):
            return self._search(row, role)  # Rows with the same columns may nest other ones.
        return name

    def unused(self, row: Row, roles: tuple[str, ...], *also_read: str) -> tuple[str, ...]:
        """Returns the columns that fill none of the roles."""
        if (key := (roles, also_read)) not in (found := self._known(row)):
            read = list(also_read)
            for role in roles:
                with suppress(UsageError):  # It is ambiguous, and so was not needed.
                    read.append(self.find(row, role) or "")
            used = {plain_name(part) for name in read for part in (name, name.partition(".")[0])}
            found[key] = tuple(name for name in row.columns if plain_name(name) not in used)
        return found[key]

    def stating_prompt(self, row: Row) -> tuple[str, ...]:
        """Returns the prompt's column and the conversation's, as far as the row has them."""
        if (key := "stating prompt") not in (found := self._known(row)):
            names = []
            for role in ("prompt", "messages"):
                with suppress(UsageError):  # It is ambiguous, and so was not needed.
                    names.append(self.find(row, role))
            found[key] = tuple(name for name in dict.fromkeys(names) if name in row.columns)
        return found[key]

    def require(self, row: Row, role: str) -> str:
        if name := self.find(row, role):
            return name
        raise row.error(
            f"there is no {role} column among {_names(row)}. Call it {role}, or name it "
            f"with dataset.{_setting(role)}."
        )

    def _known(self, row: Row) -> dict[Any, Any]:
        """Returns what has been worked out for rows with the same columns."""
        if self._latest[0] is not row:
            self._latest = row, self._by_names.setdefault(tuple(row.columns), {})
        return self._latest[1]

    def _configured(self, role: str) -> str | None:
        if role in ("messages", "system", "text", "input"):
            return None
        return getattr(self._config, _setting(role))

    def _search(self, row: Row, role: str) -> str | None:
        if wanted := self._configured(role):
            return column_named(row, wanted, f"dataset.{_setting(role)}")
        usual = USUAL_NAMES[role]
        present = [name for name in row.columns if plain_name(name) in usual]
        first = [name for name in present if plain_name(name) == usual[0]]
        if role == "answer" and not first and row.has(_VERL_ANSWER):
            return _VERL_ANSWER  # verl grades by it, whatever columns came along from the source.
        present = first or present
        if role == "prompt" and sorted(map(plain_name, present)) == ["input", "instruction"]:
            return max(present, key=plain_name)  # Alpaca's input is added to its instruction.
        if len(present) > 1:
            raise row.error(
                f"each of the columns {present} could be the {role}. "
                f"Choose with dataset.{_setting(role)}."
            )
        return next(filter(row.has, (*present, *_FOREIGN_NAMES.get(role, ()))), None)


def column_named(row: Row, wanted: str, asker: str) -> str:
    if row.has(wanted):
        return wanted
    if wanted == "input.messages" and "messages" in row.columns:  # `standardised` moved it.
        return "messages"
    matches = [name for name in row.columns if plain_name(name) == plain_name(wanted)]
    if len(matches) != 1:
        raise row.error(
            f"{asker} asks for the column {wanted!r}, and the row has {_names(row)}."
            + did_you_mean(wanted, _names(row))
        )
    return matches[0]


def _names(row: Row) -> list[str]:
    """Lists a row's column names, with dotted names for the fields of a nested column."""
    return [
        name if part is None else f"{name}.{part}"
        for name, value in row.columns.items()
        for part in (value if isinstance(value, dict) and value else [None])
    ]


def _setting(role: str) -> str:
    return _SETTINGS.get(role, f"{role}_key")
