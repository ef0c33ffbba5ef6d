"""Finds a text's last LaTeX box, and decides whether it holds just one number."""

import re

_INSIDE = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*"  # of braces
_BOX = re.compile(rf"\\(?:boxed|fbox)\s*\{{({_INSIDE})\}}")
_GROUP = rf"\{{{_INSIDE}\}}"
_OF_TWO = r"\\[cdt]?(?:frac|binom)(?![a-zA-Z])"
_OF_ONE = r"\\(?:sqrt\[\w+\]|(?:sqrt|overline|bar|dot|hat|vec)(?![a-zA-Z]))"
_FORMULA = rf"{_OF_TWO}{_GROUP}{_GROUP}|{_OF_ONE}{_GROUP}|\\[a-zA-Z]+"
_ARGUMENT = rf"\s*({_GROUP}|{_FORMULA}|[^\s{{}}\\\[])"
_COMMAND = re.compile(rf"({_OF_TWO}){_ARGUMENT}{_ARGUMENT}|({_OF_ONE}){_ARGUMENT}")
# Strictly it would hold one digit, but the MATH dataset writes `\boxed 42`.
_BARE_BOX = re.compile(
    rf"\\(?:boxed|fbox)(?![a-zA-Z])\s*(-?(?:\d+(?:[.,/]\d+)*|{_FORMULA}|\\%|[a-zA-Z]\b)++)"
    r"(?= *(?:[$.,;\n]|\\[)\]]|\Z)|(?<=\d) [a-zA-Z]{2})"
)
# A model often repeats its prompt's "put it in \boxed{answer}".
_PLACEHOLDER = re.compile(r"(?i)(?:\\text|\\l?dots|your|final|answer|here|[\W_])*+")
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm)?|mathrm|mbox)\s*\{([^{}]*)\}")
_WORD = re.compile(r"(?<![\w\\])[a-zA-Z]+\b")
# The letters g, h, l, m and s are taken for units, as is any letter after a unit and a slash.
_VARIABLE = re.compile(r"(?<![a-zA-Z\\'])(?<![a-zA-Z]/)(?!e[-+]?\d)[a-fi-kn-rt-z](?![a-zA-Z])")
_OPERATOR = re.compile(
    r"[\\+*^_<>!|\u00b1\u00d7\u00f7\u0370-\u03bb\u03bd-\u03ff\u2200-\u22ff]|-(?![^\W\d])|/\s*\Z"
)
_SEVERAL_VALUES = re.compile(r"=[^=]*(?:[,;]\D|\bor\b|\band\b)[^=]*=|[<>!]=")


def with_braces(text: str) -> str:
    r"""Writes the braces that LaTeX does without: `\frac\pi2` becomes `\frac{\pi}{2}`."""
    # From the right, so that a command which is another's argument is whole by then.
    for name in reversed(list(re.finditer(f"{_OF_TWO}|{_OF_ONE}", text))):
        if match := _COMMAND.match(text, name.start()):
            command, *arguments = filter(None, match.groups())
            braced = (each if each[0] == "{" else f"{{{each}}}" for each in arguments)
            text = text[: match.start()] + command + "".join(braced) + text[match.end() :]
    return _BARE_BOX.sub(r"\\boxed{\1}", text)


def last_box(text: str) -> str | None:
    boxes = [box for box in _BOX.findall(text) if not _PLACEHOLDER.fullmatch(box)]
    return boxes[-1] if boxes else None


def without_words(box: str) -> str:
    """Drops the words that are set as text. A letter that touches a digit is no word."""
    return _TEXT.sub(lambda text: f" {_WORD.sub(' ', text[1])} ", box)


def right_side(box: str) -> str:
    """Returns what follows the last equals sign, or "" for an inequality or several solutions."""
    return "" if _SEVERAL_VALUES.search(box) else re.split(r"=|\\approx", box)[-1]


def has_variable(formula: str) -> bool:
    return bool(_VARIABLE.search(formula))


def are_plain(*texts: str) -> bool:
    """Says whether what stands around a number is only words, units and punctuation."""
    return not any(map(_OPERATOR.search, texts))
