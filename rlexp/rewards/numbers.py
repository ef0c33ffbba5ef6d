"""Finds the number that a text gives as its result."""

import re
from decimal import Decimal
from fractions import Fraction

_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)]) [-\u2212] [$€£]? )?   # straight after an operand it is a subtraction
    (?P<digits> \d{1,3} (?:,\d{3})+ (?!\d) (?:\.\d+)? | \d+ (?:\.\d+)? | (?<![\w.]) \.\d+ )
    (?: (?P<exponent> [eE] [-+]? \d{1,3} (?!\d) ) | / (?P<divisor> [1-9]\d{0,8} ) (?![.,]?\d) )?
    """,
    re.VERBOSE,
)
_MARKER = "#### "


def final_number(text: str) -> Fraction | None:
    """The number that GSM8K's marker points at, or else the last one."""
    text = text.replace("{,}", ",")  # LaTeX's thousands separator
    marked = _NUMBER.match(text.rpartition(_MARKER)[2].lstrip(" $")) if _MARKER in text else None
    matches = [marked] if marked else list(_NUMBER.finditer(text))
    if not matches:
        return None
    match = matches[-1]
    value = Fraction(Decimal(match["digits"].replace(",", "") + (match["exponent"] or "")))
    return (-value if match["minus"] else value) / int(match["divisor"] or 1)


def answer_fault(answer: str) -> str | None:
    """Why `final_number` cannot be trusted with this expected answer, or None if it can."""
    if final_number(answer) is None:
        return "has no number"
    bare = answer.strip(" \t\n$€£%()").replace("\u2212", "-").lstrip("+-")
    if re.fullmatch(r"\d[\d\s.,'\u2019/:-]*\d", bare) and not _NUMBER.fullmatch(bare):
        return "is not one number written as 1,234.5 or 1234.5"
    return None
