"""Draws one token from each row of logits, and decides whether a completion has ended."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlexp.modeling.logprobs import EXCLUDED, nucleus_sizes
from rlexp.types import Distribution, Sampling


def truncate(logits: Tensor, distribution: Distribution) -> tuple[Tensor, Tensor]:
    """Applies top-k, then top-p. Returns the logits, and how many tokens each row kept."""
    vocabulary = min(logits.shape[-1], distribution.vocab_size or logits.shape[-1])
    ranked, order = logits.topk(min(distribution.top_k or vocabulary, vocabulary))
    sizes = torch.full_like(order[:, 0], ranked.shape[-1])
    if distribution.top_p < 1:
        sizes = nucleus_sizes(ranked, distribution.top_p)
        dropped = torch.arange(ranked.shape[-1], device=ranked.device) >= sizes[:, None]
        ranked = ranked.masked_fill(dropped, EXCLUDED)
    return torch.full_like(logits, EXCLUDED).scatter(-1, order, ranked), sizes


def draw(logprobs: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """Draws an exact sample from each row, using that row's own random stream.

    Gumbel-max changes its pick only when two scores all but tie, so layouts whose logits differ
    by rounding draw the same tokens; with an inverse CDF, rounding shifts the whole tail. Picking
    a block and then a token in it takes 2 sqrt(V) random numbers instead of V.
    """
    side = math.isqrt(logprobs.shape[-1] - 1) + 1
    padded = F.pad(logprobs, (0, side * side - logprobs.shape[-1]), value=EXCLUDED)
    blocks = padded.unflatten(-1, (side, side))
    noise = gumbel_noise(streams, (2, side), logprobs.device).to(logprobs.dtype)
    # Log-probabilities cannot overflow, so they need none of the care that logsumexp takes.
    block = (blocks.exp().sum(-1).log() + noise[:, 0]).argmax(-1)
    within = blocks[torch.arange(len(block), device=block.device), block]
    return block * side + (within + noise[:, 1]).argmax(-1)


def gumbel_noise(
    streams: Sequence[np.random.Generator], shape: tuple[int, ...], device: torch.device
) -> Tensor:
    """Returns what each stream's `gumbel` would, [streams, *shape].

    Only the uniform numbers come from the host, so that a key gives the same tokens on any device.
    The two logarithms, which are most of the work, are taken on the device.
    """
    pinned = device.type == "cuda"
    uniform = torch.empty(len(streams), *shape, dtype=torch.float64, pin_memory=pinned)
    for stream, row in zip(streams, uniform.numpy(), strict=True):
        stream.random(out=row)
    remainder = (1 - uniform.to(device, non_blocking=True)).clamp_(max=1 - 2**-53)
    return remainder.log_().neg_().log_().neg_()


def has_ended(ids: Sequence[int], sampling: Sampling, tokenizer: Callable[[], Any] | None) -> bool:
    """Says whether the newest token is a stop token or completes a stop string.

    The token that completes a stop string is kept whole, as it is what the model sampled.
    """
    if ids[-1] in sampling.stop_ids or not sampling.stop_strings:
        return ids[-1] in sampling.stop_ids
    assert tokenizer is not None, "Stop strings need a tokenizer."
    # A token has at least one byte. One more goes before, since a decoder may trim a first space.
    last = ids[-1 - max(len(text.encode()) for text in sampling.stop_strings) :]
    text = tokenizer().decode(list(last), clean_up_tokenization_spaces=False)
    return any(stop in text for stop in sampling.stop_strings)
