"""Fills `dataset.template`, or another setting of its form, from a row."""

import re

from rlexp.data.columns import column_named
from rlexp.data.messages import text_cell
from rlexp.data.rows import Row
from rlexp.errors import UsageError

# Unlike str.format, this leaves LaTeX alone: \boxed{answer} must not give the answer away.
_FIELD = re.compile(
    r"\\[a-z]+\{[^{}]*\}|\{(?P<escaped>\{[^{}]*\})\}|\{(?P<name>[^\W\d][\w -]*(?:\.\w+)*)\}"
)


class Template:
    def __init__(self, text: str, key: str = "dataset.template") -> None:
        self._text, self._key = text, key
        self.names = {match["name"] for match in _FIELD.finditer(text)} - {None}
        if not self.names:
            raise UsageError(
                f"{key} has no {{prompt}} or {{column}} in it, so every prompt would be "
                "the same. Write single braces with no spaces inside."
            )

    def fill(self, row: Row, prompt: str) -> str:
        def value(match: re.Match[str]) -> str:
            if match["name"] is None:
                return match["escaped"] or match[0]
            if match["name"] == "prompt":
                return prompt
            head, dot, _ = match["name"].partition(".")
            if dot and "prompt" in self.names and not (row.has(head) or row.has(match["name"])):
                return match[0]  # It is text, such as {self.value}.
            return text_cell(row, column_named(row, match["name"], self._key))

        return _FIELD.sub(value, self._text)
