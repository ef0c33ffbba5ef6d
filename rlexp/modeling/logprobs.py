"""Log-probabilities of given tokens, from logits that may be split over ranks by vocabulary."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rlexp.parallel.collectives import join_parts
from rlexp.parallel.groups import Group
from rlexp.types import Distribution

# Finite, so that a rank that holds nothing but excluded tokens still has a defined gradient.
EXCLUDED = -1e30


def tempered(logits: Tensor, distribution: Distribution, first_id: int = 0) -> Tensor:
    """The logits as both the generator and the trainer see them before any truncation."""
    logits = logits.float()
    if distribution.temperature not in (0, 1):
        logits = logits / distribution.temperature
    end = first_id + logits.shape[-1]
    if distribution.vocab_size is not None and end > distribution.vocab_size:
        ids = torch.arange(first_id, end, device=logits.device)
        logits = logits.masked_fill(ids >= distribution.vocab_size, EXCLUDED)
    return logits


def target_logprobs(
    logits: Tensor,  # [rows, this rank's vocabulary], tempered
    targets: Tensor,  # [rows], counted from this rank's first id
    kept: Sequence[int] | None,
    group: Group,
) -> Tensor:
    """[2, rows]: under the truncated distribution, and under the whole one."""
    here = (targets >= 0) & (targets < logits.shape[-1])
    own = logits.gather(-1, (targets * here)[:, None]) * here[:, None]
    parts = join_parts(torch.stack([own, logits.logsumexp(-1, keepdim=True)]), group)
    chosen = parts[0].sum(-1)
    untruncated = chosen - parts[1].logsumexp(-1)
    if kept is None:
        return torch.stack([untruncated, untruncated])

    # Rounding can move a token across the cut. So the set is not decided again here: it is the
    # sampled token and as many of the likeliest others as the generator kept.
    is_target = torch.arange(logits.shape[-1], device=logits.device) == targets[:, None]
    rivals = _largest(logits.masked_fill(is_target, EXCLUDED), max(kept), group)
    counts = torch.tensor(kept, device=logits.device)[:, None] - 1
    rivals = rivals.masked_fill(torch.arange(max(kept), device=logits.device) >= counts, EXCLUDED)
    total = torch.cat([chosen[:, None], rivals], dim=-1).logsumexp(-1)
    return torch.stack([chosen - total, untruncated])


def _largest(logits: Tensor, count: int, group: Group) -> Tensor:
    local = logits.topk(min(count, logits.shape[-1])).values
    local = F.pad(local, (0, count - local.shape[-1]), value=EXCLUDED)
    return local if group.size == 1 else join_parts(local, group).topk(count).values
