"""A few tokens that the generator samples after a refit, for the trainer to score.

Under staleness both have the same weights only from then until the next update. The tokens continue
earlier completions from random places, so a probe reaches long contexts in few decoding steps.
"""

from dataclasses import replace

import numpy as np

from rlexp.algorithms.collector import RolloutCollector
from rlexp.algorithms.rollouts import PROBING, Draw, Rollouts

_SHARE = 16  # It has a sixteenth of the groups, and a sixteenth of sampling.max_new_tokens.
_PLACES, _TOKENS = (1, 8), (4, 32)  # These bound both.
_SAMPLES = 8  # from each place


def sample_probe(
    collector: RolloutCollector, step: int, earlier: Rollouts, *, in_16_bits: bool
) -> Rollouts:
    """With 16-bit rounding it is as large as can be, or one unlucky token could raise an alarm."""
    config, batch = collector.config, earlier.batch
    limit, rng = config.sampling.max_new_tokens, np.random.default_rng([config.seed, PROBING, step])
    # A probe ends no later than the completion that it continues, so it fits wherever that did.
    lengths = np.minimum(batch.lengths, limit)
    tokens = int(min(np.clip(limit // _SHARE, *_TOKENS), lengths.max()))
    starts = np.maximum(lengths - tokens + 1, 0)
    count = _PLACES[1] if in_16_bits else np.clip(config.train.batch_size // _SHARE, *_PLACES)
    problems = []
    for sequence in rng.choice(len(starts), count, p=starts / starts.sum()):
        group, start = batch.example_of[sequence], rng.integers(starts[sequence])
        ids = np.append(batch.prompt(group), batch.ids[batch.token_slices[sequence]][:start])
        problems.append(replace(earlier.problems[group], ids=tuple(ids.tolist())))
    short = replace(config, sampling=replace(config.sampling, max_new_tokens=tokens))
    draw = Draw((PROBING, step), _SAMPLES, config.sampling.temperature)
    return replace(collector, config=short, stage=None).sample(problems, draw).rollouts
