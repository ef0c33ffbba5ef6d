"""Sweeps of 12 settings and 3 seeds with known curves, on which `eval.prune` is measured.

`python -m tests.sweeps.simulation` prints the figures in docs/sweeps.md.
"""

from functools import cache, partial

import numpy as np

from rlexp.report.statistics import Scores
from rlexp.sweeps.pruning import Entrant, next_round

SETTINGS, SEEDS, STEPS, EVERY = 12, 3, 96, 12
CLEARLY_WORSE = 0.05


def simulate(seed, prompts=500, by_seed=0.02, slow_wins=1 / 3):
    """Returns the share of steps used, and whether pruning and the full sweep each chose badly.

    Curves are sigmoids in the logarithm of the steps, from 0.2 to between 0.3 and 0.8. Three start
    slowly, and reach half of their gain only after a quarter to a half of the steps. One of the
    others leads early, and collapses in the second half.
    """
    random = np.random.default_rng(seed)
    end, steep = random.uniform(0.3, 0.8, SETTINGS), random.uniform(1, 2, SETTINGS)
    half = np.exp(random.uniform(np.log(0.04), np.log(0.2), SETTINGS))
    collapsing, *slow = random.choice(SETTINGS, 4, replace=False)
    half[collapsing], end[collapsing] = 0.02, 0.2
    if random.random() < slow_wins:
        slow[0] = end.argmax()
    half[slow], steep[slow] = random.uniform(0.25, 0.5, 3), random.uniform(1.5, 2.5, 3)
    hardness, luck = random.random(prompts), random.normal(0, by_seed, (SETTINGS, SEEDS))

    @cache
    def scores(setting, run, step):
        rise = [
            t ** steep[setting] / (t ** steep[setting] + half[setting] ** steep[setting])
            for t in (step / STEPS, 1)
        ]
        peak = 0.7 if setting == collapsing and step <= STEPS / 2 else end[setting]
        gain = (peak - 0.2) * rise[0] / rise[1] * (1 + luck[setting, run] / 0.4)
        by_luck = random.random(prompts) < 0.2 * bool(step)
        solved = np.where(by_luck, random.random(prompts), hardness) < 0.2 + gain
        return Scores(solved.mean(), None, np.arange(prompts), solved * 1.0)

    def entrant(place):
        evaluated = range(0, done[place] + bool(done[place]), EVERY)
        return Entrant(STEPS, EVERY, evaluated, partial(scores, *place), done[place] == STEPS)

    done = np.zeros((SETTINGS, SEEDS), int)
    while True:
        jobs = {place: entrant(place) for place in np.ndindex(done.shape)}
        if not (goals := next_round([[jobs[k, n] for n in range(SEEDS)] for k in range(SETTINGS)])):
            break
        for place in (place for place, job in jobs.items() if job in goals):
            done[place] += EVERY
            while not goals[jobs[place]].is_reached(entrant(place)):
                done[place] += EVERY
    finals = np.array(
        [sum(scores(k, n, STEPS).value for n in range(SEEDS)) for k in range(SETTINGS)]
    )
    winners = np.where((done == STEPS).all(1), finals, 0).argmax(), finals.argmax()
    return done.mean() / STEPS, *(end.max() - end[each] > CLEARLY_WORSE for each in winners)


if __name__ == "__main__":
    for options in ({}, {"slow_wins": 1}, {"prompts": 256, "by_seed": 0.04}):
        print(options, np.mean([simulate(1000 + n, **options) for n in range(500)], 0).round(3))
