"""Estimates from a table of seeds by prompts, with intervals that count the noise of both.

Every seed is scored on the same prompts, so the two are crossed random effects. With the table's
mean squares for seeds, prompts and the rest, the variance of its mean is

    (MS_seeds + MS_prompts - MS_rest) / (seeds x prompts).

The seeds' part is known from few values and the prompts' from many, so each gets its own t
(Banerjee, 1961). Satterthwaite's single t covers too little with three seeds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

import numpy as np
from scipy.special import stdtrit

ALPHA = 0.05
_OWN_SHARE = 0.25  # of alpha, for an estimate's own spread where it can also borrow one
_MOST_BORROWED = 4  # degrees of freedom. More err too often where settings differ in their noise.
_POWER = 0.8


@dataclass(frozen=True)
class Scores:
    """One run's figure, and if they are known the prompts' values that it is the mean of."""

    value: float
    error: float | None = None  # its standard error, for where they are not
    keys: np.ndarray | None = None  # that tell the prompts apart
    values: np.ndarray | None = None


@dataclass(frozen=True)
class Spread:
    """The variance that seeds give a mean, as other runs of the sweep show it."""

    variance: float
    freedom: int


@dataclass(frozen=True)
class Estimate:
    value: float
    seeds: int
    prompts: int  # 0 where the runs could not be paired by prompt
    of_seeds: float  # the variance of `value` that shows between seeds
    of_prompts: float  # and what the choice of prompts adds
    of_both: float = 0  # the part of `of_seeds` that more prompts would shrink too
    alpha: float = ALPHA
    borrowed: Spread | None = None

    @property
    def margin(self) -> float:
        """Half of the interval. It is infinite where the runs give none."""
        if not self.borrowed:
            return self._margin(self.alpha, self.of_seeds, self.seeds - 1)
        if self.seeds == 1:
            return self._margin(self.alpha, self.borrowed.variance, self.borrowed.freedom)
        own = self._margin(_OWN_SHARE * self.alpha, self.of_seeds, self.seeds - 1)
        variance = max(self.of_seeds, self.borrowed.variance)
        freedom = min(self.borrowed.freedom, self.seeds - 1 + _MOST_BORROWED)
        return min(own, self._margin((1 - _OWN_SHARE) * self.alpha, variance, freedom))

    @property
    def low(self) -> float:
        return self.value - self.margin

    @property
    def high(self) -> float:
        return self.value + self.margin

    @property
    def excludes_zero(self) -> bool:
        return abs(self.value) > self.margin

    @property
    def counts_seeds(self) -> bool:
        return self.seeds > 1 or self.borrowed is not None

    @property
    def would_tell(self) -> bool:
        """Whether a sweep of this size shows a true difference of this value four times in five."""
        error = math.sqrt(self.of_seeds + self.of_prompts)
        return abs(self.value) > self.margin + _quantile(0, _POWER) * error

    def with_more(self, seeds: int, factor: float) -> "Estimate":
        """Returns what is expected of so many seeds, and of `factor` times the prompts."""
        own = self.borrowed.variance if self.borrowed and self.seeds == 1 else self.of_seeds
        fewer, of_both = self.seeds / seeds, min(self.of_both, own)
        of_seeds = (own - of_both + of_both / factor) * fewer
        borrowed = self.borrowed and Spread(
            max(self.borrowed.variance - of_both * (1 - 1 / factor), 0) * fewer,
            self.borrowed.freedom * max(seeds - 1, 1) // max(self.seeds - 1, 1),
        )
        return replace(
            self,
            seeds=seeds,
            prompts=round(self.prompts * factor),
            of_seeds=of_seeds,
            of_prompts=self.of_prompts / factor,
            borrowed=borrowed,
        )

    def _margin(self, alpha: float, of_seeds: float, freedom: int) -> float:
        by_seeds = _quantile(freedom, 1 - alpha / 2) ** 2 * of_seeds
        by_prompts = _quantile(self.prompts - 1, 1 - alpha / 2) ** 2 * self.of_prompts
        margin = math.sqrt(by_seeds + by_prompts)
        return margin if math.isfinite(margin) else math.inf

    def __str__(self) -> str:
        margin = f" ± {self.margin:.3f}" if math.isfinite(self.margin) else ""
        return f"{self.value:.3f}{margin}"


def estimate(
    terms: Sequence[tuple[float, Sequence[Scores]]], *, trained_alike: bool = False
) -> Estimate:
    """Estimates a weighted sum of settings' scores, such as a difference.

    Each term has a weight and a run for each seed, in the same order. Between settings that are
    `trained_alike` no prompt favours either, so more seeds average the prompts' noise away too.
    """
    weights, seeds = np.array([weight for weight, _ in terms]), len(terms[0][1])
    runs = [run for _, own in terms for run in own]
    with np.errstate(invalid="ignore", over="ignore"):
        if (values := _paired(runs)) is not None:
            table = weights @ values.reshape(len(terms), -1)
            return _of_table(table.reshape(seeds, -1), values)
        means = weights @ np.reshape([run.value for run in runs], (len(terms), seeds))
        of_seeds = means.var(ddof=1) / seeds if seeds > 1 else 0
    unknown = math.inf if seeds == 1 else 0
    errors = np.reshape([unknown if r.error is None else r.error for r in runs], (-1, seeds))
    of_prompts = np.square(weights * errors.mean(1)).sum() / (seeds if trained_alike else 1)
    return Estimate(float(means.mean()), seeds, 0, float(of_seeds), float(of_prompts))


def difference(
    a: Sequence[Scores], b: Sequence[Scores], *, trained_alike: bool = False
) -> Estimate:
    return estimate([(1, a), (-1, b)], trained_alike=trained_alike)


def pooled_spread(means: np.ndarray) -> Spread | None:
    """Returns one run's variance between seeds, from a table of settings by seeds.

    What a seed does to all settings alike is left out, since pairing cancels it.
    """
    settings, seeds = means.shape
    if settings < 3 or seeds < 2:
        return None
    freedom = (settings - 1) * (seeds - 1)
    return Spread(
        float(np.square(_residuals(means)).sum()) / freedom, min(freedom, 3 * (seeds - 1))
    )


def _of_table(table: np.ndarray, values: np.ndarray) -> Estimate:
    (seeds, prompts), by_prompt = table.shape, table.mean(0)
    # Few prompts differ between similar runs. One more that does is counted, as in Agresti's
    # intervals, or an absence of any would pass for certainty.
    largest = abs(by_prompt).max() or float(np.isin(values, (0, 1)).all())
    unseen = (largest / prompts) ** 2
    of_prompts, of_seeds, of_both = by_prompt.var(ddof=1) / prompts, 0, 0
    if seeds > 1 and np.ptp(table, axis=0).any():  # Copies of one result are no more evidence.
        of_both = np.square(_residuals(table)).sum() / (seeds - 1) / (prompts - 1) / table.size
        of_seeds = (table.mean(1).var(ddof=1) + unseen / 12) / seeds  # Counts can tie by luck.
    of_prompts = max(of_prompts - of_both, 0) + unseen
    return Estimate(
        float(table.mean()), seeds, prompts, float(of_seeds), float(of_prompts), float(of_both)
    )


def _residuals(table: np.ndarray) -> np.ndarray:
    return table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()


def _paired(runs: Sequence[Scores]) -> np.ndarray | None:
    """Returns [runs, prompts] for the prompts that all runs scored, if there are several.

    Older runs name their prompts otherwise, so rows with no name in common are paired in order.
    """
    known = [(r.keys, r.values) for r in runs if r.keys is not None and r.values is not None]
    if len(known) < len(runs):
        return None
    if not all(np.array_equal(keys, known[0][0]) for keys, _ in known):
        shared = reduce(np.intersect1d, (keys for keys, _ in known))
        if len(shared) > 1:
            return np.stack([v[np.intersect1d(k, shared, True, True)[1]] for k, v in known])
    is_even = len({len(values) for _, values in known}) == 1
    return np.stack([values for _, values in known]) if is_even else None


@lru_cache(maxsize=4096)
def _quantile(freedom: int, level: float) -> float:
    """Student's, or with no degrees of freedom given the normal distribution's."""
    return float(stdtrit(float(freedom) if freedom > 0 else math.inf, level))
