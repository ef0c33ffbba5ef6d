"""The objectives that need no sampling: pure functions from log-probabilities to sums."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rlexp.config.schema import DpoConfig
from rlexp.kernels.transfer import to_device
from rlexp.types import Distribution, Example, TokenLogprobs, continuations_of

_TIE = 1e-3  # nats; against its own starting weights, a policy's margins are only rounding


@dataclass(frozen=True)
class DpoLoss:
    """A mean over pairs, plus an optional mean over the chosen responses' tokens."""

    config: DpoConfig
    distribution = Distribution()
    splits_examples = False

    @property
    def weights(self) -> dict[str, float]:
        return {"preference_loss": 1, "sft_loss": self.config.sft_coef}

    def denominators(self, examples: Sequence[Example]) -> dict[str, int]:
        chosen_tokens = sum(len(pair.continuations[0].ids) for pair in examples)
        return defaultdict(lambda: len(examples), sft_loss=chosen_tokens)

    def has_gradient(self, example: Example) -> bool:
        return True

    def sums(self, examples: Sequence[Example], logprobs: TokenLogprobs) -> dict[str, Tensor]:
        responses = continuations_of(examples)
        lengths = [len(response.ids) for response in responses]
        # [pairs, 2]. In float64, because these are large sums whose small differences matter.
        policy = torch.stack([t.sum() for t in logprobs.sampled.double().split(lengths)]).view(
            -1, 2
        )
        reference = flat(([sum(r.ref_logprobs or ())] for r in responses), policy).view(-1, 2)
        ratios = policy - reference
        if self.config.length_average:  # one length for both models, whatever their tokenizers
            ratios = ratios / flat([lengths], policy).view(-1, 2)
        lead = ratios[:, 0] - ratios[:, 1]
        terms = {
            "preference_loss": self._preference(lead),
            "sft_loss": -policy[:, 0],
            "accuracy": lead > _TIE,
            "margin": self.config.beta * lead,
            "saturation": (self.config.beta * lead).abs() > 3,  # the sigmoid is past 95%
            "logp_chosen": policy[:, 0],
            "logp_rejected": policy[:, 1],
            "ref_logp_chosen": reference[:, 0],
            "ref_logp_rejected": reference[:, 1],
        }
        return {name: term.double().sum() for name, term in terms.items()}

    def _preference(self, lead: Tensor) -> Tensor:
        beta, flipped = self.config.beta, self.config.label_smoothing
        if self.config.loss == "ipo":
            return (lead - 1 / (2 * beta)).square()
        return -(1 - flipped) * F.logsigmoid(beta * lead) - flipped * F.logsigmoid(-beta * lead)


@dataclass(frozen=True)
class SftLoss:
    """Cross-entropy, as a mean over the step's assistant tokens."""

    distribution = Distribution()
    splits_examples = True

    @property
    def weights(self) -> dict[str, float]:
        return {"sft_loss": 1}

    def denominators(self, examples: Sequence[Example]) -> dict[str, int]:
        return {"sft_loss": trained_tokens(examples)}

    def has_gradient(self, example: Example) -> bool:
        return True

    def sums(self, examples: Sequence[Example], logprobs: TokenLogprobs) -> dict[str, Tensor]:
        mask = flat((c.mask for c in continuations_of(examples)), logprobs.sampled)
        return {"sft_loss": -(logprobs.sampled * mask).sum()}


def trained_tokens(examples: Sequence[Example]) -> int:
    return sum(sum(continuation.mask) for continuation in continuations_of(examples))


def flat(sequences: Iterable[Sequence[float]], like: Tensor) -> Tensor:
    return to_device([value for each in sequences for value in each], like.device, like.dtype)
