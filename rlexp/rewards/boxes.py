"""Finds a text's last LaTeX box, and decides whether it holds just one number."""

import re

_INSIDE = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*"  # of braces
_BOX = re.compile(rf"\\(?:boxed|fbox)\s*\{{({_INSIDE})\}}")
_ARGUMENT = rf"\s*(\{{{_INSIDE}\}}|\\[a-zA-Z]+|[^\s{{}}\\\[])"
_COMMAND = re.compile(
    rf"(\\[cdt]?(?:frac|binom))(?![a-zA-Z]){_ARGUMENT}{_ARGUMENT}"
    rf"|(\\(?:sqrt\[\w+\]|(?:sqrt|overline|bar|dot|hat|vec)(?![a-zA-Z]))){_ARGUMENT}"
)
# Strictly it would hold one digit, but the MATH dataset writes `\boxed 42`.
_BARE_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*([^\s{$][^\s$]*)")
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

    def braced(match: re.Match[str]) -> str:
        command, *arguments = filter(None, match.groups())
        inner = (with_braces(each[1:-1]) if each[0] == "{" else each for each in arguments)
        return command + "".join(f"{{{each}}}" for each in inner)

    return _BARE_BOX.sub(r"\\boxed{\1}", _COMMAND.sub(braced, text)) if "\\" in text else text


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
