"""The built-in rewards, which `dataset.reward` selects by name."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from rlexp.rewards.answers.lists import listed
from rlexp.rewards.answers.maths import is_equivalent
from rlexp.rewards.answers.numbers import final_number


@dataclass(frozen=True)
class Attempt:
    text: str  # the reply, with no thought
    answer: str
    budget_used: float  # its tokens, as a share of sampling.max_new_tokens
    pattern: str
    verifier: Callable[[str], float] | None = None  # of a generated task
    other_answers: tuple[str, ...] = ()  # further accepted answers

    @property
    def answers(self) -> list[str]:
        return [answer.strip() for answer in (self.answer, *self.other_answers)]

    @property
    def accepted(self) -> list[str]:
        """The answers as they are written, and those that they list."""
        return [each.strip() for answer in self.answers for each in (answer, *listed(answer))]


def number(attempt: Attempt) -> float:
    given = final_number(attempt.text)
    accepted = (final_number(each) for answer in attempt.answers for each in listed(answer))
    return float(given is not None and given in accepted)


def exact(attempt: Attempt) -> float:
    return float(bool(attempt.text) and attempt.text.strip() in attempt.accepted)


def math(attempt: Attempt) -> float:
    return float(is_equivalent(attempt.text, attempt.answers))


def regex(attempt: Attempt) -> float:
    """Scores 1 for a match. If the pattern has a group, its last capture must be the answer."""
    matches = list(re.finditer(attempt.pattern, attempt.text, re.DOTALL))
    if not matches or not matches[-1].re.groups:
        return float(bool(matches))
    return float((matches[-1][1] or "").strip() in attempt.accepted)


def length(attempt: Attempt) -> float:
    return -attempt.budget_used


def verifier(attempt: Attempt) -> float:
    assert attempt.verifier is not None
    return attempt.verifier(attempt.text)


BUILT_IN: dict[str, Callable[[Attempt], float]] = {
    reward.__name__: reward for reward in (number, exact, math, regex, length, verifier)
}
CHECKS_THE_ANSWER = ("number", "exact", "math", "verifier")
