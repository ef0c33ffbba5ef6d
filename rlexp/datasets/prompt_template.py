"""Fills `dataset.template`, or another setting of its form, from a row."""

import re

from rlexp.datasets.columns import column_named
from rlexp.datasets.messages import text_cell
from rlexp.datasets.rows import Row
from rlexp.errors import UsageError

# Unlike str.format, this leaves LaTeX alone: \boxed{answer} must not give the answer away.
_FIELD = re.compile(
    r"\\[a-z]+\{[^{}]*\}|\{(?P<escaped>\{[^{}]*\})\}|\{(?P<name>[^\W\d][\w -]*(?:\.\w+)*)\}"
)


class Template:
    def __init__(self, text: str, key: str = "dataset.template") -> None:
        self._text, self._key = text, key
        self.names = list(dict.fromkeys(m["name"] for m in _FIELD.finditer(text) if m["name"]))
        if not self.names:
            raise UsageError(
                f"{key} has no {{prompt}} or {{column}} in it, so every prompt would be "
                "the same. Write single braces with no spaces inside."
            )

    def fill(self, values: dict[str, str]) -> str:
        return _FIELD.sub(lambda m: values.get(m["name"], m["escaped"] or m[0]), self._text)

    def values(self, row: Row, prompt: str) -> dict[str, str]:
        """Returns the text for each of the template's fields, in their order."""
        values = {}
        for name in self.names:
            head, dot, _ = name.partition(".")
            is_text = dot and "prompt" in self.names and not (row.has(head) or row.has(name))
            if name == "prompt":
                values[name] = prompt
            elif not is_text:  # such as {self.value}
                values[name] = text_cell(row, column_named(row, name, self._key))
        return values
