"""Compares the values of each swept key: over all the other settings, and at each of them."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import fmean

import numpy as np

from rlexp.config.keys import has_trait
from rlexp.config.schema import Trait
from rlexp.report.findings import final_scores, fully_run, grouped, seed_of, yardstick
from rlexp.report.naming import DATA_KEYS, with_names
from rlexp.report.runs import Run
from rlexp.report.statistics import ALPHA, Estimate, Scores, Spread, estimate, pooled_spread
from rlexp.rewards.builtin import CHECKS_THE_ANSWER
from rlexp.tracking.names import label
from rlexp.tracking.scores import chosen_metric, held_out_names, sign_of

MOST_VALUES = 100  # A key with more has each compared only with its best.
Setting = tuple[str, ...]  # a value of each key
Seeds = Mapping[int | None, Scores]


@dataclass(frozen=True)
class Comparison:
    key: str  # Keys that only change together are one, and so are their values.
    a: str
    b: str
    given: str  # the other swept settings, or empty for the average over them
    metric: str
    difference: Estimate  # a less b
    group: int = 0  # where several groups of runs are compared, each by itself

    @property
    def lead(self) -> float:
        """How much better a is."""
        return sign_of(self.metric) * self.difference.value

    @property
    def verdict(self) -> str:
        return ("a" if self.lead > 0 else "b") if self.difference.excludes_zero else "cannot tell"

    @property
    def title(self) -> str:
        within = f"group {self.group}, " * bool(self.group)
        key = "" if " " in self.key else f"{self.key}: "  # Joined values name their keys.
        return f"{within}{key}{self.a} over {self.b}{self.given and ', at '}{self.given}"

    @property
    def is_of_layouts(self) -> bool:
        return all(has_trait(key, Trait.LAYOUT) for key in self.key.split())

    def best_first(self) -> "Comparison":
        if not self.lead < 0:
            return self
        turned = replace(self.difference, value=-self.difference.value)
        return replace(self, a=self.b, b=self.a, difference=turned)


def compare_settings(runs: Sequence[Run]) -> list[Comparison]:
    """Returns all comparisons, with intervals that hold together in 95% of sweeps.

    Half of the chance of an error goes to the averages, and half to the others (Bonferroni).
    """
    tables = [_Table(peers, metric) for metric, peers in _peer_groups(runs)]
    tables = [table for table in tables if table.keys]
    counts = sum((table.counts for table in tables), Counter[bool]())
    found = []
    for number, table in enumerate(tables, start=1):
        for each in table.comparisons():
            alpha = ALPHA / len(counts) / counts[bool(each.given)]
            interval = replace(each.difference, alpha=alpha)
            found.append(replace(each, difference=interval, group=number * (len(tables) > 1)))
    return found


def _peer_groups(runs: Sequence[Run]) -> Iterator[tuple[str, list[Run]]]:
    """Yields each group of finished runs that one metric measures alike, after that metric."""
    finished = _with_common_rows([run for run in fully_run(runs) if run.metric])
    for alike in grouped(finished, lambda run: yardstick(run, str(run.metric))[:2]):
        metric = _shared_part(alike) or str(alike[0].metric)
        measured = grouped(alike, partial(yardstick, metric=metric))
        for peers in (own for each in measured for own in _by_rows_scored(each, metric)):
            # Runs of several sets may have been named only within their own.
            yield metric, with_names(peers) if len({r.set_number for r in peers}) > 1 else peers


def _with_common_rows(runs: Sequence[Run]) -> list[Run]:
    """Gives one dataset's evaluations one fingerprint. Each leaves out its model's trained rows."""
    first: dict[str, str] = {}

    def common(run: Run) -> Run:
        place = repr([run.config.get(f"dataset.{key}") for key in (*DATA_KEYS, "mix")])
        rows = first.setdefault(place, run.fingerprints.get("held_out", ""))
        return replace(run, fingerprints=run.fingerprints | {"held_out": rows})

    return [common(run) if run.only_evaluates else run for run in runs]


def _by_rows_scored(runs: Sequence[Run], metric: str) -> list[list[Run]]:
    """Parts runs that name one file and have no row of it in common, as it was replaced."""

    def share_rows(a: Run, b: Run) -> bool:
        recorded = {
            run.stretches[-1].fingerprints.get("held_out") for run in (a, b) if run.stretches
        }
        if len(recorded) < 2 and not metric.startswith("benchmark/"):
            return True
        ours, theirs = (final_scores(run, metric).keys for run in (a, b))
        return ours is None or theirs is None or bool(np.isin(ours, theirs).any())

    if not (runs[0].only_evaluates or metric.startswith("benchmark/")):
        return [list(runs)]
    return grouped(runs, lambda run: next(each for each in runs if share_rows(each, run)))


def _shared_part(runs: Sequence[Run]) -> str | None:
    """Returns a part that runs with different rewards all have, if they chose no metric."""
    first, rewards = runs[0], {run.fingerprints.get("reward") for run in runs}
    if len(rewards) < 2 or first.asked_metric or chosen_metric(first.config):
        return None
    shared = [
        name
        for name in held_out_names(first.metrics)
        if name.startswith("reward/") and name.count("/") == 1 and name != "reward/length"
        if all(run.series(f"validation/{name}") for run in runs)
    ]
    checks = [name for name in shared if name.removeprefix("reward/") in CHECKS_THE_ANSWER]
    # Where one setting has two fingerprints, a part's code or pattern differs under one name.
    is_same_code = len({run.config.get("dataset.reward") for run in runs}) == len(rewards)
    return next(iter(checks or (shared if is_same_code else ())), None)


class _Table:
    """The final scores of some runs, by setting and seed."""

    def __init__(self, runs: Sequence[Run], metric: str) -> None:
        self._metric, joined = metric, _factors(runs)
        self.keys = [" ".join(keys) for keys in joined]
        self._cells: dict[Setting, dict[int | None, Scores]] = {}
        for run in runs if joined else ():
            if math.isfinite((scores := final_scores(run, metric)).value):
                setting = tuple(_level(run, keys) for keys in joined)
                self._cells.setdefault(setting, {}).setdefault(seed_of(run), scores)
        self.counts = Counter[bool]()  # of comparisons, by whether they are at given settings
        for index in range(len(self.keys)):
            groups = self._by_others(index)
            self.counts[False] += math.comb(len({s[index] for s in self._cells}), 2)
            if len(groups) > 1:
                self.counts[True] += sum(math.comb(len(each), 2) for each in groups.values())
        self._spreads: dict[tuple[int | None, ...], Spread | None] = {}

    def comparisons(self) -> Iterator[Comparison]:
        for index, key in enumerate(self.keys):
            groups, others = self._by_others(index), self.keys[:index] + self.keys[index + 1 :]
            for a, b in self._pairs(index):
                both = {rest: (v[a], v[b]) for rest, v in groups.items() if a in v and b in v}
                if both:
                    yield Comparison(key, a, b, "", self._metric, self._mean([*both.values()]))
                for rest, pair in both.items() if len(groups) > 1 else ():
                    named = zip(others, rest, strict=True)
                    given = " ".join(v if " " in k else f"{k}={v}" for k, v in named)
                    yield Comparison(key, a, b, given, self._metric, self._mean([pair]))

    def _by_others(self, index: int) -> dict[Setting, dict[str, Seeds]]:
        groups: dict[Setting, dict[str, Seeds]] = {}
        for setting, seeds in self._cells.items():
            groups.setdefault(setting[:index] + setting[index + 1 :], {})[setting[index]] = seeds
        return groups

    def _pairs(self, index: int) -> Iterator[tuple[str, str]]:
        values: dict[str, list[float]] = {}
        for setting, seeds in self._cells.items():
            values.setdefault(setting[index], []).extend(each.value for each in seeds.values())
        if len(values) <= MOST_VALUES:
            return itertools.combinations(values, 2)
        best = max(values, key=lambda value: sign_of(self._metric) * fmean(values[value]))
        return ((best, value) for value in values if value != best)

    def _mean(self, pairs: Sequence[tuple[Seeds, Seeds]]) -> Estimate:
        """Estimates the mean difference, on the seeds that all these settings have.

        A setting that is left with one seed stays out of an average, which it would cut to one.
        """
        pairs = [pair for pair in pairs if min(map(len, pair)) > 1] or pairs
        cells, weight = [cell for pair in pairs for cell in pair], 1 / len(pairs)
        shared = tuple(seed for seed in cells[0] if all(seed in cell for cell in cells))
        fewest = min(map(len, cells))
        if len(shared) < min(fewest, 2):  # Any pairing is valid, and only gains nothing.
            runs, shared = [list(cell.values())[:fewest] for cell in cells], ()
        else:
            runs = [[cell[seed] for seed in shared] for cell in cells]
        found = estimate(list(zip(itertools.cycle((weight, -weight)), runs)))
        if not (spread := self._spread(shared) if found.seeds > 1 else self._unpaired_spread):
            return found
        variance = spread.variance * 2 * weight / found.seeds
        return replace(found, borrowed=replace(spread, variance=variance))

    @cached_property
    def _unpaired_spread(self) -> Spread | None:
        """What the settings with several seeds show, for those that have one."""
        groups = [[each.value for each in cell.values()] for cell in self._cells.values()]
        squares = sum(len(values) * np.var(values) for values in groups)
        freedom = sum(len(values) - 1 for values in groups)
        return Spread(float(squares) / freedom, freedom) if squares else None

    def _spread(self, seeds: tuple[int | None, ...]) -> Spread | None:
        if seeds not in self._spreads:
            whole = (cell for cell in self._cells.values() if all(seed in cell for seed in seeds))
            means = dict.fromkeys(tuple(cell[seed].value for seed in seeds) for cell in whole)
            self._spreads[seeds] = pooled_spread(np.array(list(means)))  # Layouts count once.
        return self._spreads[seeds]


def _factors(runs: Sequence[Run]) -> list[list[str]]:
    """Returns the keys that vary. Those that cannot be varied alone in these runs are joined."""
    keys = dict.fromkeys(key for run in runs for key in run.condition)
    keys = {k: None for k in keys if len({_value(run, k) for run in runs}) > 1}
    settings = len({tuple(_value(run, key) for key in keys) for run in runs})

    def varies_alone(key: str) -> bool:
        return len({tuple(_value(r, k) for k in keys if k != key) for r in runs}) < settings

    alone = list(filter(varies_alone, keys))
    together = [key for key in keys if key not in alone]
    return [*([key] for key in alone), *filter(None, [together])]


def _level(run: Run, keys: Sequence[str]) -> str:
    return label({key: _value(run, key) for key in keys}) if keys[1:] else _value(run, keys[0])


def _value(run: Run, key: str) -> str:
    return run.condition.get(key, "default")
