"""Reads a table cell that holds several accepted answers."""

from rlexp.datasets.tools import parsed


def listed(answer: str) -> list[str]:
    """Splits a JSON list of strings into answers. A list such as [1, 2] is one, an interval."""
    found = parsed(answer) if answer.lstrip().startswith("[") else None
    if found and isinstance(found, list) and all(isinstance(each, str) for each in found):
        return found
    return [answer]
