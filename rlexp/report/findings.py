"""A verdict, and the statistics that verdicts rest on."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from statistics import fmean, stdev

from rlexp.report.naming import meant_settings
from rlexp.report.runs import Run
from rlexp.tracking.names import label
from rlexp.tracking.scores import RANKED

# Student's t for a two-sided 95% interval, from 1 degree of freedom up.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)


class Result(StrEnum):
    FAIL = "fail"
    UNSURE = "cannot tell"
    WARN = "warning"
    PASS = "pass"
    NOTE = "note"


Finding = tuple[Result, str]


@dataclass(frozen=True)
class Verdict:
    result: Result
    text: str
    casts_doubt: bool = False  # Such a warning keeps the whole report from passing.
    at: tuple[Path, int] | None = None  # the run and step whose worst token it is about


@dataclass(frozen=True)
class Estimate:
    value: float
    margin: float  # half of a 95% interval; infinite where the runs give none
    shared: float = 0  # what of that comes from the held-out prompts

    @classmethod
    def mean_of(cls, values: Sequence[float]) -> "Estimate":
        if len(values) < 2 or not all(map(math.isfinite, values)):
            return cls(fmean(values), math.inf)
        t = _T[len(values) - 2] if len(values) - 1 <= len(_T) else 1.96 + 2.6 / (len(values) - 1)
        return cls(fmean(values), t * stdev(values) / math.sqrt(len(values)))

    @classmethod
    def over_seeds(cls, estimates: Sequence["Estimate"]) -> "Estimate":
        """Averages over seeds. A few can agree by luck, so their own margins set a minimum.

        The part of a margin that comes from the choice of prompts does not shrink, since all
        seeds are scored on the same ones.
        """
        if len(set(estimates)) == 1:  # Copies of one measurement are no further evidence.
            return estimates[0]
        mean = cls.mean_of([each.value for each in estimates])
        own = [
            math.sqrt(max(e.margin**2 - e.shared**2, 0)) for e in estimates if e.margin < math.inf
        ]
        shared = fmean(each.shared for each in estimates)
        apart = max(mean.margin, math.hypot(*own) / len(estimates))
        return cls(mean.value, math.hypot(apart, shared), shared)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Returns the difference, with its margin.

        Between runs that train alike, no prompt favours either, so seeds share no error.
        """
        return Estimate(self.value - other.value, math.hypot(self.margin, other.margin))

    def __str__(self) -> str:
        margin = f" ± {self.margin:.3f}" if math.isfinite(self.margin) else ""
        return f"{self.value:.3f}{margin}"

    @property
    def excludes_zero(self) -> bool:
        return abs(self.value) > self.margin


def ranking_metric(run: Run) -> str | None:
    logged = (
        name for name in RANKED if run.series(f"train/{name}") or run.series(f"validation/{name}")
    )
    return next(logged, None)


def final_score(runs: Sequence[Run], metric: str = "reward") -> Estimate:
    """Returns the last held-out value, or else the mean over the last quarter of training.

    Several runs are treated as seeds of one experiment.
    """
    scores = []
    for run in runs:
        held_out = run.series(f"validation/{metric}")
        if _ends_held_out(run, metric):
            stderr = run.series(f"validation/{metric}_stderr").at(held_out.steps[-1])
            margins = (math.inf, 0) if stderr is None else (1.96 * stderr,) * 2
            scores.append(Estimate(held_out.values[-1], *margins))
        else:
            scores.append(Estimate.mean_of(run.series(f"train/{metric}").recent().tolist()))
    return Estimate.over_seeds(scores)


def first_score(run: Run, metric: str = "reward") -> float:
    """Returns the starting score, from the series that `final_score` uses so that they compare."""
    if _ends_held_out(run, metric):
        return float(run.series(f"validation/{metric}").values[0])
    train = run.series(f"train/{metric}")
    return float(train.values[: max(len(train) // 4, 1)].mean())


def _ends_held_out(run: Run, metric: str) -> bool:
    held_out = run.series(f"validation/{metric}")
    return bool(held_out and (held_out.steps[-1] or not run.series(f"train/{metric}")))


def grouped(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups: dict[Hashable, list[Run]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return list(groups.values())


def intent(run: Run, *ignored: str) -> str:
    """Returns a key that is equal for runs that should learn the same, apart from the seed."""
    unstated = run.status.get("dtype"), sorted(run.fingerprints.items()), run.changes
    return meant_settings(run.config, *ignored) + repr(unstated)


def title(runs: Sequence[Run]) -> str:
    """Names a group of runs by the varied settings that they share."""
    if len(runs) == 1:
        return runs[0].name
    common = {k: v for k, v in runs[0].varied.items() if all(r.varied.get(k) == v for r in runs)}
    return label(common) or "all runs"
