"""The one loss of the GRPO family. Its variants are settings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlexp.algorithms.losses import flat, trained_tokens
from rlexp.config.schema import GrpoConfig
from rlexp.types import Continuation, Distribution, Example, TokenLogprobs, continuations_of

_LARGEST_LOG_RATIO = 40  # a long sequence's product could overflow, and 0 x inf is NaN


@dataclass(frozen=True)
class GrpoLoss:
    """A surrogate and a k3 KL penalty, averaged as `config.average` says, less an entropy bonus."""

    config: GrpoConfig
    distribution: Distribution
    max_new_tokens: int = 1  # for average=max_tokens
    splits_examples = True

    @property
    def weights(self) -> dict[str, float]:
        bonus = {"entropy": -self.config.entropy_coef} if self.config.entropy_coef else {}
        return {"policy_loss": 1, "kl_penalty": self.config.kl_coef} | bonus

    def denominators(self, examples: Sequence[Example]) -> dict[str, int]:
        tokens = trained_tokens(examples)
        sequences = sum(any(c.mask) for c in continuations_of(examples))
        counts = {
            "token": tokens,
            "sequence": sequences,
            "max_tokens": sequences * self.max_new_tokens,
        }
        count = counts[self.config.average]
        return defaultdict(lambda: tokens, policy_loss=count, kl_penalty=count)

    def has_gradient(self, example: Example) -> bool:
        always = self.config.kl_coef or self.config.entropy_coef
        return any((always or c.advantage) and any(c.mask) for c in example.continuations)

    def sums(self, examples: Sequence[Example], logprobs: TokenLogprobs) -> dict[str, Tensor]:
        completions, new, config = continuations_of(examples), logprobs.sampled, self.config
        tokens = _Tokens(completions, new)
        old = new.detach()
        if completions[0].old_logprobs:
            old = flat((c.old_logprobs or () for c in completions), new)
        terms = self._surrogate(tokens, new, old) | {"kl_penalty": torch.zeros_like(new)}
        if config.correction != "none":
            sampled = flat((c.generator_logprobs or () for c in completions), new)
            weight, terms["correction_fraction"] = self._correction(tokens, old - sampled)
            terms["policy_loss"] = terms["policy_loss"] * weight
        if config.kl_coef:
            gap = flat((c.ref_logprobs or () for c in completions), new) - logprobs.untruncated
            terms["kl_penalty"] = gap.expm1() - gap
        if config.average == "sequence":
            terms |= {name: terms[name] / tokens.counts for name in ("policy_loss", "kl_penalty")}
        if config.entropy_coef:
            assert self.distribution.with_entropy and logprobs.entropy is not None
            terms["entropy"] = logprobs.entropy
        if self.distribution.truncates and logprobs.forced is not None:
            terms["forced_fraction"] = logprobs.forced
        return {name: (term * tokens.mask).sum() for name, term in terms.items()}

    def _surrogate(self, tokens: "_Tokens", new: Tensor, old: Tensor) -> dict[str, Tensor]:
        config, advantage, gap = self.config, tokens.advantage, new - old
        if config.ratio != "token":
            gap = tokens.totals(gap) / (tokens.counts if config.ratio == "sequence_mean" else 1)
        ratio = gap.clamp(max=_LARGEST_LOG_RATIO).exp()
        clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
        if config.surrogate == "cispo":  # it bounds the weight, and every token keeps a gradient
            loss = -clipped.detach() * advantage * new
            return {"policy_loss": loss, "clip_fraction": clipped != ratio}
        gain = torch.minimum(ratio * advantage, clipped * advantage)
        if config.dual_clip is not None:
            gain = torch.where(advantage < 0, gain.maximum(config.dual_clip * advantage), gain)
        return {"policy_loss": -gain, "clip_fraction": gain != ratio * advantage}

    def _correction(self, tokens: "_Tokens", gap: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's importance weight for having come from the generator, and if it was cut."""
        weight = (tokens.totals(gap) if self.config.correction_level == "sequence" else gap).exp()
        bounded = weight.clamp(self.config.correction_min, self.config.correction_max)
        outside = bounded != weight
        return bounded * ~outside if self.config.correction == "mask" else bounded, outside


class _Tokens:
    """What is known of each token of some completions, flat and in order."""

    def __init__(self, completions: Sequence[Continuation], like: Tensor) -> None:
        self._lengths = [len(c.ids) for c in completions]
        self.mask = flat((c.mask for c in completions), like)
        self.advantage = flat(([c.advantage] * len(c.ids) for c in completions), like)
        self.counts = flat(([sum(c.mask) or 1] * len(c.ids) for c in completions), like)

    def totals(self, values: Tensor) -> Tensor:
        """Gives each token the sum over the trained tokens of its completion."""
        parts = (values * self.mask).split(self._lengths)
        return torch.cat([part.sum().expand_as(part) for part in parts])
