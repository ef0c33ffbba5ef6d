"""The one loss of the GRPO family. Its variants are settings.

With A the advantage and r = exp(logprobs - old_logprobs), a token's loss is

    w x surrogate + kl_coef x (exp(d) - 1 - d) - entropy_coef x entropy

    surrogate  -min(r A, clip(r) A), as in PPO (Schulman et al., 2017); or CISPO's
               -stop_gradient(clip(r)) A logprobs (MiniMax-M1, 2025); or the user's own
    w          1, or the importance weight exp(old_logprobs - generator_logprobs), bounded. Under
               staleness that makes it the decoupled PPO of Hilton et al. (2021)
    d          ref_logprobs - logprobs, which makes the second term the k3 estimate of the KL
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rlexp.algorithms.custom_loss import custom_token_losses
from rlexp.batching.batch import Batch
from rlexp.training.loss import Loss
from rlexp.types import Distribution
from rlexp.usercode.functions import UserFunction

if TYPE_CHECKING:
    from torch import Tensor

    from rlexp.algorithms.grpo import GrpoConfig
    from rlexp.training.scored import ScoredBatch

_LARGEST_LOG_RATIO = 40  # A long sequence's product could overflow, and 0 x inf is NaN.
_AVERAGED = ("policy_loss", "kl_penalty")  # as `algorithm.average` says
_PER_TOKEN = ("entropy", "clip_fraction", "correction_fraction", "forced_fraction")


@dataclass(frozen=True)
class PolicyLoss(Loss):
    config: GrpoConfig
    distribution: Distribution
    max_new_tokens: int = 1  # for average=max_tokens
    custom: UserFunction | None = None  # in place of the surrogate

    @property
    def weights(self) -> Mapping[str, float]:
        bonus = {"entropy": -self.config.entropy_coef} if self.config.entropy_coef else {}
        return {"policy_loss": 1, "kl_penalty": self.config.kl_coef} | bonus

    def count(self, batch: Batch) -> Mapping[str, int]:
        lengths = batch.count_by_sequence(batch.loss_mask)
        whole = lengths if batch.episode_tokens is None else batch.episode_tokens
        # The contexts of an agent's episode count as one sequence together.
        tokens, sequences = int(lengths.sum()), round((lengths / whole.clip(min=1)).sum())
        counts = {
            "token": tokens,
            "sequence": sequences,
            "max_tokens": sequences * self.max_new_tokens,
        }
        averaged = dict.fromkeys(_AVERAGED, counts[self.config.average])
        return averaged | dict.fromkeys(_PER_TOKEN, tokens)

    def needs_backward(self, batch: Batch) -> np.ndarray:
        pushed = batch.loss_mask
        if not (self.config.kl_coef or self.config.entropy_coef or self.custom):
            pushed = pushed & (batch.advantages != 0)
        return np.array([pushed[batch.tokens_of(group)].any() for group in batch.groups], bool)

    def compute(self, scored: ScoredBatch) -> dict[str, Tensor]:
        config, batch, logprobs = self.config, scored.batch, scored.logprobs
        new = logprobs.sampled
        old = new.detach() if batch.old_logprobs is None else scored.tensor(batch.old_logprobs)
        terms = self._surrogate(scored, old) | {"kl_penalty": new.new_zeros(len(new))}
        if config.correction in ("truncate", "mask"):
            weight, terms["correction_fraction"] = self._correction(scored, old)
            terms["policy_loss"] = terms["policy_loss"] * weight
        if config.kl_coef:
            gap = scored.masked(scored.tensor(batch.ref_logprobs) - logprobs.untruncated)
            terms["kl_penalty"] = gap.expm1() - gap
        if config.average == "sequence":
            lengths = _sequence_lengths(scored, batch.episode_tokens)
            terms |= {name: terms[name] / lengths for name in _AVERAGED}
        if config.entropy_coef:
            assert self.distribution.with_entropy and logprobs.entropy is not None
            terms["entropy"] = logprobs.entropy
        if self.distribution.truncates and logprobs.forced is not None:
            terms["forced_fraction"] = logprobs.forced
        return {name: scored.masked(term.to(new.dtype)).sum() for name, term in terms.items()}

    def advantages(self, scored: ScoredBatch, old: Tensor) -> Tensor:
        return scored.tensor(scored.batch.advantages)

    def _surrogate(self, scored: ScoredBatch, old: Tensor) -> dict[str, Tensor]:
        if self.custom:
            advantages = self.advantages(scored, old)
            return {"policy_loss": custom_token_losses(self.custom, scored, old, advantages)}
        config, new = self.config, scored.logprobs.sampled
        advantage = scored.masked(self.advantages(scored, old))
        gap = scored.masked(new - old)
        if config.ratio != "token":
            gap = scored.spread_sums(gap)
        if config.ratio == "sequence_mean":
            gap = gap / _sequence_lengths(scored)
        ratio = gap.clamp(max=_LARGEST_LOG_RATIO).exp()
        clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
        if config.surrogate == "cispo":  # It bounds the weight, and every token keeps a gradient.
            loss = -clipped.detach() * advantage * new
            return {"policy_loss": loss, "clip_fraction": clipped != ratio}
        gain = (ratio * advantage).minimum(clipped * advantage)
        if config.dual_clip is not None:
            gain = gain.maximum(config.dual_clip * advantage).where(advantage < 0, gain)
        return {"policy_loss": -gain, "clip_fraction": gain != ratio * advantage}

    def _correction(self, scored: ScoredBatch, old: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's importance weight, and whether a bound acted on it."""
        config = self.config
        gap = scored.masked(old - scored.tensor(scored.batch.generator_logprobs))
        weight = (scored.spread_sums(gap) if config.correction_level == "sequence" else gap).exp()
        bounded = weight.clamp(config.correction_min, config.correction_max)
        outside = bounded != weight
        return bounded * ~outside if config.correction == "mask" else bounded, outside


def _sequence_lengths(scored: ScoredBatch, of_episodes: np.ndarray | None = None) -> Tensor:
    """Gives each token the count of unmasked tokens in its sequence, or in its episode."""
    lengths = scored.trained_lengths if of_episodes is None else of_episodes.clip(min=1)
    return scored.tensor(lengths.repeat(scored.batch.lengths))
