"""Several accepted answers, as a table's cell holds them."""

from rlexp.data.tools import parsed


def listed(answer: str) -> list[str]:
    """Only a JSON list of texts counts, since one of numbers, such as [1, 2], is an interval."""
    found = parsed(answer) if answer.lstrip().startswith("[") else None
    if found and isinstance(found, list) and all(isinstance(each, str) for each in found):
        return found
    return [answer]
