"""Finds the number that a text gives as its result."""

import re
from decimal import Decimal
from fractions import Fraction

_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)]) - [$€£]? )?   # straight after an operand it is a subtraction
    (?P<digits> \d{1,3} (?:,\d{3})+ (?!\d) (?:\.\d+)? | \d+ (?:\.\d+)? | (?<![\w.]) \.\d+ )
    (?: (?P<exponent> [eE] [-+]? \d{1,3} (?!\d) ) | / (?P<divisor> [1-9]\d{0,8} ) (?![.,]?\d) )?
    """,
    re.VERBOSE,
)
# GSM8K's marker, but not a Markdown heading such as "#### 1. Add".
_MARKER = re.compile(r"#### +\$?(?=[-.\d])(?!\d+[.):] +\S)")
_SPELLINGS = {"\u2212": "-", "\u2013": "-", "{,}": ",", ",\\!": ",", "\\,": ",", "\\$": "$"}
_POWER = re.compile(r"\^(\{[^{}]*\}|\d+)")  # the 2 of "72 m^2" is no result


def final_number(text: str) -> Fraction | None:
    """The number that the last `#### ` points at, or else the last one."""
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    text = _POWER.sub(" ", text)
    marked = (_NUMBER.match(text, marker.end()) for marker in _MARKER.finditer(text))
    matches = list(filter(None, marked)) or list(_NUMBER.finditer(text))
    if not matches:
        return None
    match = matches[-1]
    value = Fraction(Decimal(match["digits"].replace(",", "") + (match["exponent"] or "")))
    return (-value if match["minus"] else value) / int(match["divisor"] or 1)


def answer_fault(answer: str) -> str | None:
    """Why `final_number` cannot be trusted with this expected answer, or None if it can."""
    if final_number(answer) is None:
        return "has no number"
    result = answer.rpartition("#### ")[2].strip().rpartition("\n")[2]
    if re.search(r"\d\^|\\(?!boxed|text)[a-z]+", result):
        return "is a formula"
    bare = answer.strip(" \t\n$€£%()").replace("\u2212", "-").lstrip("+-")
    if re.fullmatch(r"\d[\d\s.,'\u2019/:-]*\d", bare) and not _NUMBER.fullmatch(bare):
        return "is not one number written as 1,234.5 or 1234.5"
    return None
