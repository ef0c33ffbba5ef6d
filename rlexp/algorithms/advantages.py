"""How much better each completion did than the others for its prompt."""

from collections.abc import Sequence
from statistics import fmean, stdev

_EPSILON = 1e-4  # as in TRL; it keeps a difference that is only rounding from being scaled up


def group_advantages(
    rewards: Sequence[float | None], *, scale: bool, leave_one_out: bool = False
) -> list[float]:
    """The deviation includes the completion itself, so a scaled advantage is bounded.

    A completion with no reward gets 0, and does not count for the others.
    """
    scored = [reward for reward in rewards if reward is not None]
    if len(set(scored)) < 2:
        return [0.0] * len(rewards)
    mean, spread = fmean(scored), stdev(scored) + _EPSILON if scale else 1
    if leave_one_out:  # r - mean(others) = (r - mean) * n / (n - 1)
        spread *= (len(scored) - 1) / len(scored)
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]


def overlong_penalty(length: int, limit: int, buffer: float) -> float:
    """DAPO's: it rises from 0 to 1 over the last `buffer` share of the token limit."""
    return max(0, 1 - (limit - length) / (buffer * limit)) if buffer else 0
