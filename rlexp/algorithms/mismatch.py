"""How far the generator's and the trainer's log-probabilities disagree."""

from collections.abc import Sequence

import numpy as np

from rlexp.types import Logprobs, Metrics


def error_threshold(*dtypes: str) -> float:
    """In float32 a stale generator can show as only 1.01, so the usual 1.05 would miss it."""
    return 1.001 if set(dtypes) == {"float32"} else 1.05


@np.errstate(over="ignore", invalid="ignore")  # an infinite error is a result to report
def mismatch_metrics(generator: Sequence[Logprobs], trainer: Sequence[Logprobs]) -> Metrics:
    gaps = [np.subtract(p, g) for p, g in zip(trainer, generator, strict=True)]
    gap = np.concatenate(gaps)
    metrics = {
        "token_mult_prob_error": np.exp(abs(gap)).mean(),
        "max_seq_mult_prob_error": np.max([np.exp(abs(each)).mean() for each in gaps]),
        "gen_kl_error": (np.expm1(gap) - gap).mean(),
        "policy_kl_error": (np.expm1(-gap) + gap).mean(),
        "sampling_importance_ratio": np.exp(gap).mean(),
        "approx_entropy": -(np.exp(gap) * np.concatenate(trainer)).mean(),
    }
    return {name: float(value) for name, value in metrics.items()}
