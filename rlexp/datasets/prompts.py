"""Puts a row's prompt together: its messages, its system message, and its tools."""

from typing import Any

from rlexp.config.schema import DatasetConfig
from rlexp.datasets.columns import Columns, plain_name
from rlexp.datasets.foreign_rows import history_of
from rlexp.datasets.items import Prompt
from rlexp.datasets.messages import (
    Conversation,
    as_messages,
    filled,
    text_cell,
    text_or_conversation,
)
from rlexp.datasets.prompt_template import Template
from rlexp.datasets.rows import Row, UnusableRowError
from rlexp.datasets.tools import Tool, parsed, tools_of
from rlexp.errors import UsageError

KWARGS_COLUMNS = ("chat_template_kwargs", "enable_thinking")  # TRL's, and verl's


class Prompts:
    def __init__(
        self, config: DatasetConfig, columns: Columns, *, is_optional: bool = False
    ) -> None:
        """A prompt `is_optional` where an environment's reset can supply it."""
        self._config, self._columns, self._is_optional = config, columns, is_optional
        self._template = Template(config.template) if config.template else None
        self.placeholders = self._template.names if self._template else []

    def is_stated(self, row: Row) -> bool:
        find = self._columns.find
        return bool(self._template or find(row, "prompt") or find(row, "messages"))

    def stated(self, row: Row) -> str | Conversation:
        if self._template and "prompt" not in self._template.names:
            return ""  # made from other columns alone
        if self._is_optional and not (self._config.prompt_key or self.is_stated(row)):
            return [{"role": "user", "content": ""}]
        if not self._columns.find(row, "prompt") and self._columns.find(row, "messages"):
            return self.conversation(row)
        start = text_or_conversation(row, self._columns.require(row, "prompt"))
        column = self._alpaca_input(row)
        if column and isinstance(start, str) and (more := text_cell(row, column)).strip():
            return f"{start}\n\n{more}" if start.strip() else more
        return start

    def conversation(self, row: Row) -> Conversation:
        column = self._columns.require(row, "messages")
        messages = text_or_conversation(row, column) or []
        if isinstance(messages, str):
            raise row.error(f"the column {column!r} must hold a list of messages.")
        return messages

    def build(self, row: Row, start: str | Conversation) -> tuple[Prompt, list[str]]:
        """Returns the prompt, and the columns that it was built from besides the prompt column."""
        config, messages = self._config, as_messages(start)
        read = [column] if (column := self._alpaca_input(row)) else []
        if not messages:
            raise UnusableRowError("empty")
        asked = [messages[-1]["content"]]
        if self._template:
            if "prompt" in self._template.names:
                filled(messages[-1]["content"])
            values = self._template.values(row, messages[-1]["content"])
            messages[-1] = messages[-1] | {"content": self._template.fill(values)}
            asked = list(values.values())
        if messages[-1]["role"] != "tool" and not self._is_optional:
            filled(messages[-1]["content"])
        if isinstance(start, str) and self._has(row, "history") and (earlier := history_of(row)):
            messages[:0], read = earlier, [*read, "history"]
        column = self._columns.find(row, "system")
        system = (column and text_cell(row, column)) or config.system_prompt
        stated = [*(each["content"] for each in messages[:-1]), *asked]
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
            stated[:0] = [] if system == config.system_prompt else [system]
        if column and messages[0]["content"] == system:
            read.append(column)
        tools: list[Tool] = []
        for column in ("tools", "functions"):
            if self._has(row, column) and (found := tools_of(row, row.columns[column])):
                tools, read = tools + found, [*read, column]
        prompt = Prompt(
            messages,
            conversational=not isinstance(start, str),
            tools=tools or (),
            template_kwargs=self._template_kwargs(row),
            plain=not config.chat_template,
            stated=(*stated, *(tool["function"]["name"] for tool in tools)),
        )
        return prompt, read

    def lost(self, row: Row, used: Conversation, *, suspect: bool = False) -> tuple[str, ...]:
        """Returns the prompt and conversation columns that hold text which is missing from `used`.

        `suspect` says that `used` may come from a reply's column, so a lone column is checked too.
        """
        columns = self._columns.stating_prompt(row)
        if len(columns) < (1 if suspect else 2):
            return ()
        return tuple(column for column in columns if not _is_within(row, column, used))

    def _template_kwargs(self, row: Row) -> dict[str, Any] | None:
        if row.columns.keys().isdisjoint(KWARGS_COLUMNS):
            return self._config.chat_template_kwargs
        own = parsed(row.columns.get("chat_template_kwargs")) or {}
        if not isinstance(own, dict):
            raise row.error('chat_template_kwargs must be such as {"enable_thinking": false}.')
        switch = (
            parsed(text_cell(row, "enable_thinking").lower())
            if row.has("enable_thinking")
            else None
        )
        own = {"enable_thinking": switch} | own
        return (self._config.chat_template_kwargs or {}) | {
            name: value for name, value in own.items() if value is not None
        }

    def _has(self, row: Row, column: str) -> bool:
        """Says whether the row has a column that dataset.template has not already used."""
        return column in row.columns and column not in self.placeholders

    def _alpaca_input(self, row: Row) -> str | None:
        if self._config.prompt_key or not (column := self._columns.find(row, "input")):
            return None
        placed = {plain_name(name) for name in self.placeholders}
        if "input" in placed or (placed and "prompt" not in placed):
            return None
        return (
            column if plain_name(self._columns.find(row, "prompt") or "") == "instruction" else None
        )


def _is_within(row: Row, column: str, used: Conversation) -> bool:
    if row.cell(column) == used:
        return True
    try:
        stated = as_messages(text_or_conversation(row, column))
    except UsageError:  # It holds something else, and was not needed.
        return False
    if stated and stated[-1]["role"] == "assistant":
        stated.pop()  # That is a reply, and no part of the prompt.
    text = "\n".join([message["content"] for message in used])
    return all(message["content"].strip() in text for message in stated)
