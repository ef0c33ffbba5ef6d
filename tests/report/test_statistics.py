"""The intervals against seeded simulations whose truth is known, and against scipy's tests."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from rlexp.report import comparisons
from rlexp.report.runs import Run
from rlexp.report.statistics import Scores, difference

LEAD = 0.5  # on the scale of logits


def draw(random, skills, seeds, prompts, *, by_seed, by_prompt, binary=True, alike=0.0):
    """Returns [settings, seeds, prompts]. `alike` of a seed's luck is shared by every third."""
    count = len(skills)
    shared = np.resize(random.normal(size=(3, seeds, 1)), (count, seeds, 1))
    luck = math.sqrt(alike) * shared + math.sqrt(1 - alike) * random.normal(size=shared.shape)
    logits = np.reshape(skills, (-1, 1, 1)) + np.reshape(by_seed, (-1, 1, 1)) * luck
    logits = logits + random.normal(0, 1.2, prompts) + random.normal(0, 0.3, (seeds, 1))
    chance = stats.norm.cdf(logits + random.normal(0, by_prompt, (count, 1, prompts)))
    return (
        (random.random(chance.shape) < chance) * 1.0
        if binary
        else chance + random.normal(0, 0.1, chance.shape)
    )


def true_lead(by_seed, by_prompt, seed_effect=0.3):
    return stats.norm.cdf(LEAD / math.hypot(1, 1.2, seed_effect, by_seed, by_prompt)) - 0.5


def as_scores(table):
    return [Scores(row.mean(), None, np.arange(len(row)), row) for row in table]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("seeds", [3, 8])
@pytest.mark.parametrize(("by_seed", "by_prompt"), [(0, 0), (0.05, 0.5), (0.25, 0.2)])
def test_an_interval_covers_the_true_difference(seeds, binary, by_seed, by_prompt):
    random, noise, covered = (
        np.random.default_rng(0),
        {"by_seed": by_seed, "by_prompt": by_prompt},
        [],
    )
    for _ in range(800):
        a, b = draw(random, [LEAD, 0], seeds, 100, binary=binary, **noise)
        found = difference(as_scores(a), as_scores(b))
        covered.append(found.low <= true_lead(**noise) <= found.high)
    assert 0.93 <= np.mean(covered) <= 0.99


def test_with_one_seed_it_is_the_paired_t_interval_with_one_more_prompt_that_differs():
    a, b = draw(np.random.default_rng(0), [LEAD, 0], 1, 2000, by_seed=0, by_prompt=0.5)
    found, expected = difference(as_scores(a), as_scores(b)), stats.ttest_rel(a[0], b[0])
    assert (found.low, found.high) == pytest.approx(expected.confidence_interval(), abs=5e-5)
    same = difference(as_scores(a[:, :20]), as_scores(a[:, :20]))
    assert same.value == 0 and same.margin > 0.1


def test_without_prompts_it_is_the_paired_t_interval_over_seeds():
    a, b = np.random.default_rng(0).normal(size=(2, 5))
    found = difference(*(list(map(Scores, side)) for side in (a, b)))
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(a, b).confidence_interval())
    assert difference([Scores(1)], [Scores(0)]).margin == math.inf


def test_only_prompts_that_both_runs_scored_are_paired():
    a = Scores(0.5, None, np.array([1, 2, 3, 4]), np.array([9.0, 1, 2, 3]))
    b = Scores(0.5, None, np.array([2, 3, 4, 5]), np.array([0.0, 1, 2, 9]))
    assert ((found := difference([a], [b])).value, found.prompts) == (1, 3)


@pytest.mark.parametrize(
    ("seeds", "by_seed", "alike"),
    [
        (3, [0.2] * 6, 0),
        (3, [0.01, 0.06, 0.4] * 2, 0.9),
        (2, [0.03] * 5 + [0.5], 0),
        (1, [0] * 6, 0),
    ],
)
def test_where_no_setting_differs_few_sweeps_name_a_winner(monkeypatch, seeds, by_seed, alike):
    random, scores, named = np.random.default_rng(1), {}, []
    for algorithm, rate, seed in itertools.product("ab", "123", range(seeds)):
        varied, status = {"algorithm": algorithm, "lr": rate}, {"state": "finished"}
        scores[Run(Path(), "", status, {"seed": seed}, {}, varied)] = None
    monkeypatch.setattr(Run, "metric", "reward")
    monkeypatch.setattr(comparisons, "final_scores", lambda run, _: scores[run])
    for _ in range(400):
        tables = draw(random, [0] * 6, seeds, 100, by_seed=by_seed, by_prompt=0.3, alike=alike)
        scores.update(zip(scores, as_scores(tables.reshape(-1, 100)), strict=True))
        found = comparisons.compare_settings(list(scores))
        named.append(any(each.verdict != "cannot tell" for each in found))
    assert len(found) == 13 and np.mean(named) <= 0.05


def test_the_seeds_that_it_asks_for_do_tell():
    random, noise, told = np.random.default_rng(2), {"by_seed": 0.5, "by_prompt": 0.1}, []
    for _ in range(150):
        first = difference(*map(as_scores, draw(random, [LEAD, 0], 4, 400, **noise)))
        first = type(first)(**vars(first) | {"value": true_lead(**noise)})
        seeds = next(n for n in itertools.count(2) if first.with_more(n, 1).would_tell)
        told.append(
            difference(*map(as_scores, draw(random, [LEAD, 0], seeds, 400, **noise))).low > 0
        )
    assert 0.6 < np.mean(told) < 0.9
