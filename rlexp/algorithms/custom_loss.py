"""Calls `algorithm.custom_loss`, and checks what it returns.

It is called for one completion at a time. Given a whole micro-batch, a function that takes a mean
would depend on which completions a layout puts together.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from rlexp.usercode.functions import UserFunction

if TYPE_CHECKING:
    from torch import Tensor

    from rlexp.training.scored import ScoredBatch


def custom_token_losses(
    function: UserFunction, scored: ScoredBatch, old: Tensor, advantages: Tensor
) -> Tensor:
    import torch

    batch, logprobs = scored.batch, scored.logprobs
    stored = {
        "generator_logprobs": (batch.generator_logprobs, None),
        "ref_logprobs": (batch.ref_logprobs, None),
        "token_ids": (batch.ids, torch.long),
        "weight_versions": (batch.weight_versions, torch.long),
    }
    columns = {"logprobs": logprobs.sampled, "old_logprobs": old, "loss_mask": scored.mask}
    columns["advantages"] = advantages
    columns |= {n: scored.tensor(c, dtype) for n, (c, dtype) in stored.items() if c is not None}
    pieces = {name: scored.by_sequence(column) for name, column in columns.items()}
    # Ranks on Ray run a copy, so a single rank must not carry state from step to step either.
    function, trained, losses = copy.copy(function), batch.count_by_sequence(batch.loss_mask), []
    for index, own in enumerate(pieces["logprobs"]):
        if not trained[index]:  # A mean over its mask would be 0 / 0, and so would the gradient.
            losses.append(0 * own)
            continue
        # It gets copies, so that changing one in place cannot reach the metrics.
        returned = function(**{name: each[index].clone for name, each in pieces.items()})
        losses.append(_checked(function, returned, own))
    return torch.cat(losses)


def _checked(function: UserFunction, returned: Any, logprobs: Tensor) -> Tensor:
    import torch

    wanted = f"It must return a loss for each token, of shape {tuple(logprobs.shape)} here"
    if not isinstance(returned, torch.Tensor):
        raise function.fault(f"returned a {type(returned).__name__}, not a tensor. {wanted}")
    if returned.shape != logprobs.shape:
        raise function.fault(f"returned the shape {tuple(returned.shape)}. {wanted}")
    if logprobs.requires_grad and not returned.requires_grad:
        if returned.any():
            raise function.fault(
                "returned a loss that has no gradient, so nothing would be learned. Compute it "
                "from `logprobs` with torch operations, and do not detach it"
            )
        return 0 * logprobs  # Zeros leave a completion out, and the backward pass must still run.
    return returned.to(logprobs)
