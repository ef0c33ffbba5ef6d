"""How well a model did on held-out prompts, and how sure that is."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from rlexp.types import Metrics

_Z = 1.96  # 95%


def score_metrics(groups: Sequence[Sequence[float | None]], pass_reward: float) -> Metrics:
    """Takes each prompt's rewards. A prompt's samples are not independent, so it counts once."""
    scored = [kept for group in groups if (kept := [r for r in group if r is not None])]
    if len(scored) < 2:
        return {}
    means = [fmean(group) for group in scored]
    stderr, size = stdev(means) / math.sqrt(len(means)), min(map(len, scored))
    low, high = _interval(means, stderr)
    metrics = {"reward_stderr": stderr, "reward_low": low, "reward_high": high}
    passes = [(len(group), sum(reward >= pass_reward for reward in group)) for group in scored]
    for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
        # The chance that k of a prompt's n samples, drawn at random, are not all failures.
        metrics[f"pass@{k}"] = fmean(1 - math.comb(n - c, k) / math.comb(n, k) for n, c in passes)
    return metrics


def _interval(means: Sequence[float], stderr: float) -> tuple[float, float]:
    mean, count = fmean(means), len(means)
    if not set(means) <= {0, 1}:
        return mean - _Z * stderr, mean + _Z * stderr
    # Wilson's, since the plain one claims certainty when every answer is wrong.
    centre = (count * mean + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(count * mean * (1 - mean) + _Z**2 / 4) / (count + _Z**2)
    return max(centre - half, 0), min(centre + half, 1)
