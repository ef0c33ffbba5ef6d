"""How far the generator's and the trainer's log-probabilities disagree."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from rlexp.batching.batch import Batch
from rlexp.types import Metrics


def error_threshold(*dtypes: str) -> float:
    """Returns the highest token_mult_prob_error that counts as agreement.

    In float32 a stale generator can show as only 1.01, so the usual 1.05 would miss it.
    """
    return 1.001 if set(dtypes) == {"float32"} else 1.05


def batch_mismatch(batch: Batch, trainer_logprobs: np.ndarray) -> Metrics:
    """Compares the two sides on the tokens that the loss mask keeps."""
    assert batch.generator_logprobs is not None

    def unmasked(logprobs: np.ndarray) -> Iterable[np.ndarray]:
        return (logprobs[tokens][batch.loss_mask[tokens]] for tokens in batch.token_slices)

    return mismatch_metrics(unmasked(batch.generator_logprobs), unmasked(trainer_logprobs))


@np.errstate(invalid="ignore")
def worst_sequence(batch: Batch, trainer_logprobs: np.ndarray) -> int | None:
    """Returns the sequence whose unmasked token has the largest gap. NaN is the largest of all."""
    if not batch.loss_mask.any():
        return None
    gaps = np.where(batch.loss_mask, abs(trainer_logprobs - batch.generator_logprobs), -1)
    return int(np.searchsorted(batch.lengths.cumsum(), gaps.argmax(), side="right"))


@np.errstate(over="ignore", invalid="ignore")  # An infinite error is a result to report.
def mismatch_metrics(generator: Iterable[ArrayLike], trainer: Iterable[ArrayLike]) -> Metrics:
    """Takes each side's log-probabilities by sequence. With no tokens there are no metrics."""
    sums, lengths = [], []  # One sequence at a time keeps the float64 copies small.
    for sampled, scored in zip(generator, trainer, strict=True):
        logprobs = np.asarray(scored, np.float64)
        if len(gap := logprobs - np.asarray(sampled)):
            ratio = np.exp(gap)
            terms = np.exp(abs(gap)), np.expm1(gap) - gap, np.expm1(-gap) + gap, ratio
            sums.append([term.sum() for term in (*terms, -ratio * logprobs)])
            lengths.append(len(gap))
    if not lengths:
        return {}
    error, gen_kl, policy_kl, importance, entropy = (np.sum(sums, 0) / sum(lengths)).tolist()
    return {
        "token_mult_prob_error": error,
        "max_seq_mult_prob_error": float((np.array(sums)[:, 0] / lengths).max()),
        "gen_kl_error": gen_kl,
        "policy_kl_error": policy_kl,
        "sampling_importance_ratio": importance,
        "approx_entropy": entropy,
    }
