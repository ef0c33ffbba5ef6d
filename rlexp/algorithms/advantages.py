"""How much better each completion did than the others for its prompt."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from rlexp.rollouts.records import Rollouts
from rlexp.usercode.functions import UserFunction

_EPSILON = 1e-4  # as in TRL; it keeps a difference that is only rounding from being scaled up


def group_advantages(
    rewards: Sequence[float | None], *, scale: bool, leave_one_out: bool = False
) -> list[float]:
    """Returns (reward - mean) / (standard deviation + 1e-4), or without `scale` only the first.

    The deviation includes the completion itself, so a scaled advantage is bounded.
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
    """Returns DAPO's penalty, which rises from 0 to 1 over the last `buffer` share of `limit`."""
    return max(0, 1 - (limit - length) / (buffer * limit)) if buffer else 0


def custom_advantages(
    function: UserFunction, rollouts: Rollouts, rewards: Sequence[float | None]
) -> np.ndarray:
    """Calls `algorithm.custom_advantages` for each group, and returns each token's advantage.

    A completion with no reward gets 0, and the function never sees it.
    """
    advantages = np.zeros(len(rollouts.batch.ids), np.float32)
    for example, group in enumerate(rollouts.groups):
        if not (scored := [index for index in group if rewards[index] is not None]):
            continue
        returned = _call(function, rollouts, example, scored, rewards)
        if isinstance(returned, str | dict) or not np.iterable(returned):
            raise function.fault(f"returned {returned!r:.80}, not one value for each completion")
        if len(values := list(returned)) != len(scored):
            raise function.fault(f"returned {len(values)} values for {len(scored)} completions")
        for index, value in zip(scored, values, strict=True):
            tokens = rollouts.tokens_of(index)
            advantages[tokens] = _checked(function, value, len(tokens))
    return advantages


def _call(
    function: UserFunction,
    rollouts: Rollouts,
    example: int,
    scored: Sequence[int],
    rewards: Sequence[float | None],
) -> Any:
    batch, places = rollouts.batch, list(map(rollouts.tokens_of, scored))

    def lists(column: Any) -> list[Any]:
        return [column[tokens].tolist() for tokens in places]

    return function(
        rewards=lambda: [rewards[index] for index in scored],
        lengths=lambda: list(map(len, places)),
        truncated=lambda: [rollouts.truncated[index] for index in scored],
        completions=lambda: [rollouts.texts[index] for index in scored],
        completion_ids=lambda: lists(batch.ids),
        loss_mask=lambda: lists(batch.loss_mask),
        logprobs=lambda: lists(batch.generator_logprobs),
        row=lambda: dict(rollouts.problems[example].item.row.columns),
    )


def _checked(function: UserFunction, value: Any, length: int) -> np.ndarray:
    """Checks what a user's function returned.

    A completion's advantage is one number, or one for each of its tokens.
    """
    try:
        numbers = np.asarray(value, np.float32)
    except (TypeError, ValueError):
        numbers = np.array(np.nan)
    if not np.isfinite(numbers).all():
        raise function.fault(f"returned {value!r:.80}, which is not a finite number")
    if numbers.shape not in ((), (length,)):
        raise function.fault(
            f"returned the shape {numbers.shape} for a completion of {length} tokens. Give one "
            "number for a completion, or one for each of its tokens"
        )
    return numbers
