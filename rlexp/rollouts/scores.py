"""How well a model did on held-out prompts, and how sure that is."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from rlexp.config.schema import EvalConfig
from rlexp.rewards.builtin import CHECKS_THE_ANSWER
from rlexp.rewards.grader import Parts
from rlexp.rollouts.records import Rollouts
from rlexp.tracking.step_log import Columns
from rlexp.types import Metrics

_Z = 1.96  # 95%


def score_metrics(rollouts: Rollouts, settings: EvalConfig) -> Metrics:
    """Returns the held-out reward's standard error and interval, and pass@k.

    A prompt's samples are not independent, so in the error it counts once.
    """
    scored = _known(rollouts.group_rewards)
    if len(scored) < 2:
        return {}
    means = [fmean(group) for group in scored]
    stderr = stdev(means) / math.sqrt(len(means))
    low, high = _interval(means, stderr)
    by_prompt = _known(_passed(rollouts, settings))
    return {"reward_stderr": stderr, "reward_low": low, "reward_high": high} | pass_at_k(by_prompt)


def prompt_scores(rollouts: Rollouts, settings: EvalConfig) -> Columns:
    """Returns each prompt's own value of the held-out metrics."""
    columns: Columns = {
        "reward": rollouts.rewards,
        "truncation_rate": rollouts.truncated,
        "mean_gen_tokens_per_sample": rollouts.trained_lengths,
    }
    for name in dict.fromkeys(name for parts in rollouts.parts for name in parts):
        columns[f"reward/{name}"] = [parts.get(name) for parts in rollouts.parts]
    means: Columns = {
        name: [_mean(values[group.start : group.stop]) for group in rollouts.groups]
        for name, values in columns.items()
    }
    chances = [pass_at_k(_known([group])) for group in _passed(rollouts, settings)]
    names = dict.fromkeys(name for each in chances for name in each)
    return means | {name: [each.get(name) for each in chances] for name in names}


def pass_at_k(groups: Sequence[Sequence[float]]) -> Metrics:
    """Returns the chance that k of a prompt's n samples, drawn at random, are not all failures."""
    size = min(map(len, groups), default=0)
    counts = [(len(group), int(sum(group))) for group in groups]
    return {
        f"pass@{k}": fmean(1 - math.comb(n - c, k) / math.comb(n, k) for n, c in counts)
        for k in sorted({size, *(2**power for power in range(size.bit_length()))} - {0})
    }


def _passed(rollouts: Rollouts, settings: EvalConfig) -> list[list[bool | None]]:
    pairs = zip(rollouts.rewards, rollouts.parts, strict=True)
    passed = [_passes(reward, parts, settings) for reward, parts in pairs]
    return [passed[group.start : group.stop] for group in rollouts.groups]


def _mean(values: Sequence[float | None]) -> float | None:
    return next(map(fmean, _known([values])), None)


def _passes(reward: float | None, parts: Parts, settings: EvalConfig) -> bool | None:
    """Says whether a completion is right, or None if no part of its reward is known to say so."""
    if settings.pass_part:
        names = [settings.pass_part]
    elif settings.pass_reward != 1:  # That bar was chosen for the sum.
        return None if reward is None else reward >= settings.pass_reward
    elif len(parts) == 1:
        names = list(parts)
    else:
        names = [name for name in parts if name in CHECKS_THE_ANSWER][:1]
        names = names or [name for name in parts if name != "length"]
    if reward is None or len(names) != 1 or names[0] not in parts:
        return None
    return (value := parts[names[0]]) is not None and value >= settings.pass_reward


def _known(groups: Sequence[Sequence[float | None]]) -> list[list[float]]:
    return [kept for group in groups if (kept := [each for each in group if each is not None])]


def _interval(means: Sequence[float], stderr: float) -> tuple[float, float]:
    mean, count = fmean(means), len(means)
    if not set(means) <= {0, 1}:
        return mean - _Z * stderr, mean + _Z * stderr
    # Wilson's, since the plain one claims certainty when every answer is wrong.
    centre = (count * mean + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(count * mean * (1 - mean) + _Z**2 / 4) / (count + _Z**2)
    return max(centre - half, 0), min(centre + half, 1)
