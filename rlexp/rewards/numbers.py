"""Finds the number that a text gives as its result."""

import re
from decimal import Decimal
from fractions import Fraction
from unicodedata import normalize

NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)]) - [$€£]? )?   # straight after an operand it is a subtraction
    (?P<digits> \d{1,3} (?:,\d{3})+ (?!\d) (?:\.\d+)? | \d+ (?:\.\d+)? | (?<![\w.]) \.\d+ )
    (?: (?P<exponent> [eE] [-+]? \d{1,3} (?!\d) ) | / (?P<divisor> [1-9]\d{0,8} ) (?![.,]?\d) )?
    """,
    re.VERBOSE,
)
# GSM8K's marker, but not a Markdown heading such as "#### 1. Add".
MARKER = re.compile(r"#### +\$?(?=[-.\d])(?!\d+[.):] +\S)")
_SPELLINGS = {"\u2212": "-", "\u2013": "-", "{,}": ",", ",\\!": ",", "\\,": ",", "\\$": "$"}
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_STYLED = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm)|mbox)\s*\{([^{}]*)\}")
_UNIT_POWER = re.compile(r"(?<=[a-zA-Z])\s?\^(?:\{-?\d\}|\d)|\^\{?\\circ\}?")  # as in 72 m^2
_SCIENTIFIC = re.compile(
    r"(?<=\d)\s*(?:\\times|\\cdot|[x*\u00d7])\s*10\^\{?\s*([-+]?\d{1,3})(?!\d)\}?"
)
_PLAIN = r"-?\d{1,9}(?:\.\d{1,9})?"
_FRACTION = re.compile(
    rf"""(?P<minus>-)? (?:(?<![\d.,]) (?P<whole>\d{{1,9}}) \ ?)? \\[dt]?frac \s*
    (?: \{{ \s* (?P<top>{_PLAIN}) \s* \}} | (?P<t>\d) ) \s*
    (?: \{{ \s* (?P<bottom>{_PLAIN}) \s* \}} | (?P<b>\d) )""",
    re.VERBOSE,
)
_MIXED = re.compile(r"(?<=\d) ([1-9]\d?)/([1-9]\d?)(?![\d/]|[.,]\d)")
_VULGAR = re.compile("[\u00bc-\u00be\u2150-\u215e]")
# What shows that a number is only part of a formula, as in \sqrt{2}, 2^3 or 3\pi.
_FORMULA_BEFORE = re.compile(
    r"(?:(?:\\(?!boxed)[a-z]+(?:\[\d\])?|[}^_])\{[^{}]*|[\^\u221a]\(?|\w_|(?:\\pi|\u03c0|\})/"
    r"|(?:sqrt|\\log|\\ln|\\sin|\\cos|\\tan|\\pm|\u00b1)[ (]?)\Z"
)
_FORMULA_AFTER = re.compile(
    r"\)?[\^\u00b2\u00b3\u2070-\u2079]|\s?/?(?:\u03c0|\u221a|\\(?:pi|sqrt|[dt]?frac|log|ln|sin|cos)\b)"
)
# A variable or a factorial. The letters g, h, l, m and s are taken for units.
ALGEBRA = re.compile(
    r"\d(?!e[-+]\d)(?:[a-fi-kn-rt-z]\b|!)|[-+*/] ?[a-fi-kn-rt-z]\b|\b[a-z] ?[-+*<>] ?\d"
)


def final_number(text: str) -> Fraction | None:
    """The number in the last box, or that the last `#### ` points at, or else the last one.

    It is None where that is part of a formula which is not read here.
    """
    found = locate_result(text)
    if found is None:
        return None
    value = Fraction(Decimal(found["digits"].replace(",", "") + (found["exponent"] or "")))
    return (-value if found["minus"] else value) / int(found["divisor"] or 1)


def locate_result(text: str) -> re.Match[str] | None:
    """Matches within the text as simplified, or within just the box if there is one."""
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    # A box in a thought is not the result if the answer that follows has a number.
    answer = text.rpartition("</think>")[2]
    text = answer if re.search(r"\d", answer) else text
    if boxes := [box for box in _BOX.findall(text) if box.strip()]:
        text = _simplified(boxes[-1]).rpartition("=")[2]
        if len(matches := list(NUMBER.finditer(text))) > 1 or ALGEBRA.search(text):
            return None
    else:
        text = _simplified(text)
        marked = (NUMBER.match(text, marker.end()) for marker in MARKER.finditer(text))
        matches = list(filter(None, marked)) or list(NUMBER.finditer(text))
    if not matches:
        return None
    start, end = matches[-1].span()
    in_formula = _FORMULA_BEFORE.search(text[:start][-200:]) or _FORMULA_AFTER.match(text, end)
    return None if in_formula else matches[-1]


def _simplified(text: str) -> str:
    """Writes fractions as 3/2 and powers of ten as 3e8, and drops styles and units' powers."""
    text = _UNIT_POWER.sub(" ", _STYLED.sub(r" \1 ", text))
    text = _VULGAR.sub(lambda m: " " + normalize("NFKC", m[0]).replace("\u2044", "/"), text)
    text = _MIXED.sub(
        lambda m: rf"\frac{{{m[1]}}}{{{m[2]}}}" if int(m[1]) < int(m[2]) else m[0], text
    )
    return _FRACTION.sub(_plain_fraction, _SCIENTIFIC.sub(r"e\1", text))


def _plain_fraction(match: re.Match[str]) -> str:
    top, bottom = Fraction(match["top"] or match["t"]), Fraction(match["bottom"] or match["b"])
    if not bottom:
        return match[0]
    value = (int(match["whole"] or 0) + top / bottom) * (-1 if match["minus"] else 1)
    return str(value) if value.denominator < 10**9 else match[0]
