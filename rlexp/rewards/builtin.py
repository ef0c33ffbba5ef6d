"""The rewards that have a name."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from rlexp.rewards.numbers import final_number


class UndecidedError(Exception):
    """A completion such as 9^9^9^9 defeated the grader. It scores 0, and is counted."""


@dataclass(frozen=True)
class Attempt:
    text: str
    answer: str
    budget_used: float  # its tokens, as a share of sampling.max_new_tokens
    pattern: str
    verifier: Callable[[str], float] | None = None  # of a generated task


def number(attempt: Attempt) -> float:
    given = final_number(attempt.text)
    return float(given is not None and given == final_number(attempt.answer))


def exact(attempt: Attempt) -> float:
    return float(attempt.text.strip() == attempt.answer.strip())


def math(attempt: Attempt) -> float:
    import math_verify  # slow to import

    answer = attempt.answer.rpartition("#### ")[2].strip()
    # math-verify finds LaTeX only between delimiters, and datasets store answers without them.
    delimited = answer if re.search(r"\$.+\$|\\boxed|\\[\[(]", answer) else f"${answer}$"
    expected = math_verify.parse(delimited)
    if not expected:
        raise ValueError(f"math-verify cannot read the answer {answer!r}")
    try:
        given = math_verify.parse(attempt.text, raise_on_error=True)
        return float(math_verify.verify(expected, given, raise_on_error=True))
    except (Exception, math_verify.errors.TimeoutException):  # noqa: BLE001 - sympy raises anything
        raise UndecidedError from None


def regex(attempt: Attempt) -> float:
    """With a group, its last capture must be the answer. Without one, any match will do."""
    matches = list(re.finditer(attempt.pattern, attempt.text, re.DOTALL))
    if not matches or not matches[-1].re.groups:
        return float(bool(matches))
    return float((matches[-1][1] or "").strip() == attempt.answer.strip())


def length(attempt: Attempt) -> float:
    return -attempt.budget_used


def verifier(attempt: Attempt) -> float:
    assert attempt.verifier is not None
    return attempt.verifier(attempt.text)


BUILT_IN: dict[str, Callable[[Attempt], float]] = {
    reward.__name__: reward for reward in (number, exact, math, regex, length, verifier)
}
