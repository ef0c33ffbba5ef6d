"""Finds the number that a text gives as its result."""

import re
from decimal import Decimal
from fractions import Fraction
from unicodedata import normalize

from rlexp.rewards.answers import boxes

NUMBER = re.compile(
    r"""
    # Straight after an operand it is a subtraction, but Chinese has no spaces between words.
    (?P<minus> (?<![^\W\u2e80-\uffff]) (?<!\)) - [$€£]? )?
    (?P<digits> \d{1,3} (?:,\d{3})+ (?!\d) (?:\.\d+)? | \d+ (?:\.\d+)? | (?<![\w.]) \.\d+ )
    (?: (?P<exponent> [eE] [-+]? \d{1,3} (?!\d) ) | / (?P<divisor> [1-9]\d{0,8} ) (?![.,]?\d) )?
    """,
    re.VERBOSE,
)
# GSM8K's marker, but not a Markdown heading such as "#### 1. Add".
MARKER = re.compile(r"#### +\$?(?=[-.\d])(?!\d+[.):] +\S)")
_SPELLINGS = {"\u2212": "-", "\u2013": "-", "{,}": ",", ",\\!": ",", "\\$": "$"}
_THIN_SPACE = re.compile(r"(?<=\d)\\,(?=\d)")
_STYLED = re.compile(
    r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm|it|sf)|mbox|underline|bm|boldsymbol)\s*\{([^{}]*)\}"
)
_COLOURED = re.compile(r"\\(?:text)?color\{\w+\}(?:\{([^{}]*)\})?")
_LAYOUT = re.compile(r"\\(?:displaystyle|left|right|q?quad|large|Large)\b|\\[ ;:!%]|~")
_UNIT_POWER = re.compile(r"(?<=[a-zA-Z])\s*\^(?:\{-?\d\}|\d)|\^\{?\\circ\}?")  # as in 72 m^2
_SCIENTIFIC = re.compile(
    r"(?<=\d)\s*(?:\\times|\\cdot|[x*\u00d7])\s*10\^\{?\s*([-+]?\d{1,3})(?!\d)\}?"
)
_PLAIN = r"-?\d{1,9}(?:\.\d{1,9})?"
_FRACTION = re.compile(
    rf"""(?P<minus>-)? (?:(?<![\d.,]) (?P<whole>\d{{1,9}}) \ ?)? \\[dt]?frac \s*
    \{{ \s* (?P<top>{_PLAIN}) \s* \}} \s* \{{ \s* (?P<bottom>{_PLAIN}) \s* \}} (?!\d)""",
    re.VERBOSE,
)
_MIXED = re.compile(r"(?<=\d) ([1-9]\d?)/([1-9]\d?)(?![\d/]|[.,]\d)")
_VULGAR = re.compile("[\u00bc-\u00be\u2150-\u215e]")
# What shows that a number is only part of a formula, as in \sqrt{2}, 2^3 or 3\pi.
_FORMULA_BEFORE = re.compile(
    r"(?:(?:\\(?!boxed)[a-z]+(?:\[\d\])?|[}^_])\{[^{}]*|[\^\u221a]\(?|[^\W_]_|(?:\\pi|\u03c0|\})/|\}\{[^{}]*\}"
    r"|\\log_(?:\w|\{[^{}]*\})[ (]*|(?:sqrt|\\log|\\ln|\\sin|\\cos|\\tan|\\pm|\u00b1)[ (]?)\Z"
)
_FORMULA_AFTER = re.compile(
    r"\)?[\^\u00b2\u00b3\u2070-\u2079]|\s?/?(?:\u03c0|\u221a|\\(?:pi|sqrt|[dt]?frac|log|ln|sin|cos)\b)"
)
_SCALE = re.compile(r"(?i)\s*(?:hundred|thousand|[mb]illion|trillion)s?\b")
# Words that make a number stand for another, or for many.
CHANGING_WORDS = (
    r"\b(?:negative|minus|root\ of|half\ of|twice|than|least|most|not|under|over|up\ to)"
    r"|\u8d1f|\u8ca0|\u81f3\u5c11|\u81f3\u591a|\u5927\u4e8e|\u5c0f\u4e8e"
)
# A variable or a factorial. The letters g, h, l, m and s are taken for units.
ALGEBRA = re.compile(
    r"\d(?!e[-+]\d)(?:[a-fi-kn-rt-z]\b|!)|[-+*/] ?[a-fi-kn-rt-z]\b|\b[a-z] ?[-+*<>] ?\d"
)


def final_number(text: str) -> Fraction | None:
    """Returns the number in the last box, or after the last `#### `, or else the last number.

    It is None where that is part of a formula which is not read here.
    """
    found = locate_result(text)
    if found is None:
        return None
    value = Fraction(Decimal(found["digits"].replace(",", "") + (found["exponent"] or "")))
    return (-value if found["minus"] else value) / int(found["divisor"] or 1)


def locate_result(text: str) -> re.Match[str] | None:
    """Finds the result. The match is in the simplified text, or in its last box if it has one."""
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    text = boxes.with_braces(_THIN_SPACE.sub(",", text).replace("\\,", " "))
    # A box in a thought is not the result if the answer that follows has a number.
    answer = text.rpartition("</think>")[2]
    text = answer if re.search(r"\d", answer) else text
    if (box := boxes.last_box(text)) is not None:
        found = _boxed_number(box)
    else:
        text = _simplified(text)
        marked = (NUMBER.match(text, marker.end()) for marker in MARKER.finditer(text))
        matches = list(filter(None, marked)) or list(NUMBER.finditer(text))
        found = matches[-1] if matches else None
    if found is None:
        return None
    text, (start, end) = found.string, found.span()
    in_formula = _FORMULA_BEFORE.search(text[:start][-200:]) or _FORMULA_AFTER.match(text, end)
    return None if in_formula or _SCALE.match(text, end) else found


def _boxed_number(box: str) -> re.Match[str] | None:
    def plain(latex: str) -> str:
        result = boxes.right_side(_simplified(_LAYOUT.sub(" ", latex)))
        return re.sub(r"-\s+(?=[\d.$])", "-", result)

    text = plain(box)
    if len(matches := list(NUMBER.finditer(text))) != 1:
        return None
    before, after = text[: matches[0].start()], text[matches[0].end() :]
    if boxes.has_variable(plain(boxes.without_words(box))) or not boxes.are_plain(before, after):
        return None
    return None if re.search(rf"(?i)(?:{CHANGING_WORDS})[\s$]*\Z", before) else matches[0]


def _simplified(text: str) -> str:
    """Writes fractions as 3/2 and powers of ten as 3e8, and drops styles and units' powers."""
    for _ in range(2):  # One style may hold another.
        text = _STYLED.sub(r" \1 ", _COLOURED.sub(r" \1 ", text))
    text = _UNIT_POWER.sub(" ", text)
    text = _VULGAR.sub(lambda m: " " + normalize("NFKC", m[0]).replace("\u2044", "/"), text)
    text = _MIXED.sub(
        lambda m: rf"\frac{{{m[1]}}}{{{m[2]}}}" if int(m[1]) < int(m[2]) else m[0], text
    )
    return _FRACTION.sub(_plain_fraction, _SCIENTIFIC.sub(r"e\1", text))


def _plain_fraction(match: re.Match[str]) -> str:
    top, bottom = Fraction(match["top"]), Fraction(match["bottom"])
    if not bottom:
        return match[0]
    value = (int(match["whole"] or 0) + top / bottom) * (-1 if match["minus"] else 1)
    return str(value) if value.denominator < 10**9 else match[0]
