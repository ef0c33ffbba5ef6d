"""Compares a completion with expected answers through math-verify."""

import math
import re
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from rlexp.rewards.answers.boxes import with_braces
from rlexp.rewards.answers.lists import listed
from rlexp.rewards.answers.numbers import MARKER

# math-verify reads 3e8 as 3 times Euler's number times 8.
_E_NOTATION = re.compile(r"(?<![\w.\\^])(-?(?:\d+(?:\.\d*)?|\.\d+))[eE]([-+]?\d{1,3})(?!\w|\.\d)")
_MAY_BE_EULERS = re.compile(r"(?<![\w.])(?!1e)\d+e[-+][1-9]")  # such as 2e-1
_SMALL = 1e-3  # math-verify compares to a number of decimal places, so smaller ones look alike.


class UndecidedError(Exception):
    """A completion such as 9^9^9^9 defeated the grader. It scores 0, and is counted."""


def final_answer(answer: str) -> str:
    return answer.rpartition("#### ")[2].strip()


def delimited(answer: str) -> str:
    """Puts an answer between dollar signs, since math-verify finds LaTeX only in delimiters."""
    return answer if re.search(r"\$.+\$|\\boxed|\\[\[(]", answer) else f"${answer}$"


@lru_cache(maxsize=100_000)
def readings(answer: str) -> list[list[Any]]:
    """Returns what math-verify makes of an expected answer, which may be nothing."""
    import math_verify  # slow to import

    texts = [
        text
        for each in map(with_braces, listed(answer))
        for text in _spellings(delimited(final_answer(each)))
    ]
    # The time limit is a signal, which only the main thread gets.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    return [found for each in texts if (found := math_verify.parse(each, parsing_timeout=seconds))]


def is_equivalent(completion: str, answers: Sequence[str]) -> bool:
    import math_verify

    expected = [reading for answer in answers for reading in readings(answer)]
    if not expected:
        raise ValueError(f"math-verify cannot read the answer {answers[0]!r}")
    completion = with_braces(completion)
    if "\\boxed" not in completion and (markers := list(MARKER.finditer(completion))):
        completion = completion[markers[-1].end() :].partition("\n")[0]  # as GSM8K gives a result
    try:
        read = [math_verify.parse(each, raise_on_error=True) for each in _spellings(completion)]
        return any(
            math_verify.verify(each, given, raise_on_error=True) and not _only_rounded(each, given)
            for given in read
            for each in expected
        )
    except (Exception, math_verify.errors.TimeoutException):  # noqa: BLE001 - sympy raises anything
        raise UndecidedError from None


def _spellings(text: str) -> list[str]:
    return [_with_powers(text), *([text] if _MAY_BE_EULERS.search(text) else [])]


def _with_powers(text: str) -> str:
    def power(match: re.Match[str]) -> str:
        latex = rf"{match[1].rstrip('.')} \times 10^{{{int(match[2])}}}"
        before = text[: match.start()]
        opened = before.count("{") > before.count("}") or before.replace("$$", "$").count("$") % 2
        return latex if opened or re.search(r"\\[\[(][^\])]*\Z", before) else f"${latex}$"

    return _E_NOTATION.sub(power, text)


def _only_rounded(expected: Sequence[Any], given: Sequence[Any]) -> bool:
    pair = [x.rhs if getattr(x, "is_Equality", False) else x for x in (expected[0], given[0])]
    if not all(getattr(x, "is_number", False) and x.is_real for x in pair):
        return False
    a, b = map(float, pair)
    return max(abs(a), abs(b)) < _SMALL and not math.isclose(a, b, rel_tol=_SMALL)
