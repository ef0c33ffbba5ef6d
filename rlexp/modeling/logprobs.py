"""Log-probabilities of given tokens, from logits that may be split over ranks by vocabulary."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlexp.kernels.transfer import Indices, to_device
from rlexp.parallel.collectives import join_parts
from rlexp.parallel.groups import Group
from rlexp.types import Distribution, Tokens

# Finite, so that a rank that holds nothing but excluded tokens still has a defined gradient.
EXCLUDED = -1e30


def tempered(logits: Tensor, distribution: Distribution, first_id: int = 0) -> Tensor:
    """Applies the temperature and masks excluded ids, alike for the generator and the trainer."""
    logits = logits.float()
    if distribution.temperature not in (0, 1):
        logits = logits / distribution.temperature
    end = first_id + logits.shape[-1]
    if distribution.vocab_size is not None and end > distribution.vocab_size:
        ids = torch.arange(first_id, end, device=logits.device)
        is_padding = ids >= distribution.vocab_size
        for token in distribution.pooled or ():  # A teacher may end with a token of its own.
            is_padding &= ids != token
        logits = logits.masked_fill(is_padding, EXCLUDED)
    if banned := [token - first_id for token in distribution.banned if first_id <= token < end]:
        logits = logits.index_fill(-1, to_device(banned, logits.device), EXCLUDED)
    return logits


def target_logprobs(
    logits: Tensor,  # [rows, this rank's vocabulary], tempered
    targets: Tensor,  # [rows]
    kept: Indices | None,
    distribution: Distribution,
    group: Group,
    first_id: int = 0,  # of this rank's vocabulary
) -> Tensor:
    """Returns the fields of TokenLogprobs, [4, rows]. It may overwrite the logits."""
    ids, targets = targets, targets - first_id
    here = (targets >= 0) & (targets < logits.shape[-1])
    is_last_use = not (distribution.pooled or distribution.with_entropy or distribution.truncates)
    own, total = _PickAndTotal.apply(logits, (targets * here)[:, None], is_last_use)
    parts = join_parts(torch.stack([own * here[:, None], total]), group)
    chosen = parts[0].sum(-1)
    sampled = untruncated = chosen - parts[1].logsumexp(-1)
    if distribution.pooled:
        own_pool = join_parts(pool_total(logits, distribution.pooled, first_id), group)
        untruncated = with_pool(
            sampled, own_pool.logsumexp(-1) - parts[1].logsumexp(-1), ids, distribution.pooled
        )
    forced = entropy = torch.zeros_like(chosen)
    if distribution.with_entropy:
        means = join_parts((logits.softmax(-1) * logits).sum(-1, keepdim=True), group)
        entropy = parts[1].logsumexp(-1) - (parts[1].softmax(-1) * means).sum(-1)
    if not distribution.truncates or not len(logits):
        return torch.stack([sampled, untruncated, forced, entropy])
    if kept is None:
        sizes, forced = _own_cut(logits.detach(), chosen.detach(), distribution, group)
        kept = (sizes + forced).int().cpu().numpy()

    # Rounding can move a token across the cut. So the set is not decided again here: it is the
    # sampled token and as many of the likeliest others as the generator kept.
    is_target = torch.arange(logits.shape[-1], device=logits.device) == targets[:, None]
    most = int(np.max(kept))
    rivals = _largest(logits.masked_fill(is_target, EXCLUDED), most, group)
    counts = to_device(kept, logits.device)[:, None] - 1
    rivals = rivals.masked_fill(torch.arange(most, device=logits.device) >= counts, EXCLUDED)
    total = torch.cat([chosen[:, None], rivals], dim=-1).logsumexp(-1)
    return torch.stack([chosen - total, untruncated, forced, entropy])


def pool_total(logits: Tensor, pool: Tokens, first_id: int = 0) -> Tensor:
    """Returns the logsumexp over those of some tokens that this rank holds, [rows, 1]."""
    columns = [token - first_id for token in pool if 0 <= token - first_id < logits.shape[-1]]
    held = logits.detach().index_select(-1, to_device(columns, logits.device))
    return F.pad(held, (0, 1), value=EXCLUDED).logsumexp(-1, keepdim=True)


def with_pool(own: Tensor, pooled: Tensor, targets: Tensor, pool: Tokens) -> Tensor:
    """Takes `pooled`, with no gradient, where the target is in the pool, and `own` elsewhere."""
    is_pooled = (targets[..., None] == to_device(pool, targets.device)).any(-1)
    return pooled.detach().where(is_pooled, own)


def nucleus_sizes(ranked: Tensor, top_p: float) -> Tensor:
    """Counts the tokens that top-p keeps in each row of logits, sorted in descending order."""
    return 1 + (ranked.softmax(-1).cumsum(-1)[:, :-1] < top_p).sum(-1)


def _own_cut(
    logits: Tensor, chosen: Tensor, distribution: Distribution, group: Group
) -> tuple[Tensor, Tensor]:
    """Redoes top-k and top-p, where vLLM has not reported how many tokens they kept.

    Returns how many tokens each row keeps, and whether the sampled token is outside them.
    """
    allowed = logits > EXCLUDED
    if distribution.top_k:  # vLLM keeps all that tie with the last, as 16-bit logits often do
        allowed &= logits >= _largest(logits, distribution.top_k, group)[:, -1:]
    sizes = group.all_reduce(allowed.sum(-1))
    ranked = _largest(logits.masked_fill(~allowed, EXCLUDED), int(sizes.max()), group)
    if distribution.top_p < 1:
        sizes = sizes.minimum(nucleus_sizes(ranked, distribution.top_p))
    return sizes, (chosen < ranked.gather(-1, sizes[:, None] - 1)[:, 0]).float()


def _largest(logits: Tensor, count: int, group: Group) -> Tensor:
    local = logits.topk(min(count, logits.shape[-1])).values
    local = F.pad(local, (0, count - local.shape[-1]), value=EXCLUDED)
    return local if group.size == 1 else join_parts(local, group).topk(count).values


class _PickAndTotal(torch.autograd.Function):
    """`gather` and `logsumexp`, in a third of the passes that those make over the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, columns: Tensor, in_place: bool) -> tuple[Tensor, Tensor]:
        picked, largest = logits.gather(-1, columns), logits.amax(-1, keepdim=True)
        shares = torch.softmax(logits, -1, out=logits.detach() if in_place else None)
        ctx.save_for_backward(shares, columns)
        return picked, largest - shares.amax(-1, keepdim=True).log()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        shares, columns = ctx.saved_tensors
        return shares.mul_(grads[1]).scatter_add_(-1, columns, grads[0]), None, None
