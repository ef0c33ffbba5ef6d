"""AdamW with torch's state, in operations that round alike in any shard and on any processor."""

import math
from typing import Any

import torch
from torch import Tensor

from rlexp.modeling.exact.functions import sqrt
from rlexp.modeling.exact.fusion import Fused


class ExactAdamW(torch.optim.AdamW):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        lr, (fast, slow) = group["lr"], group["betas"]
        for weight in group["params"]:
            if not (state := self.state[weight]):
                state["step"] = weight.new_zeros(())
                state |= {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            step = state["step"].add_(1).item()
            kept, correction = 1 - lr * group["weight_decay"], 1 / math.sqrt(1 - slow**step)
            factors = weight.new_tensor([kept, lr / (1 - fast**step), correction])
            flat = (each.view(-1) for each in (weight, state["exp_avg"], state["exp_avg_sq"]))
            _update(*flat, weight.grad.reshape(-1), *factors, fast, slow, group["eps"])


@Fused
def _update(
    weight: Tensor,
    mean: Tensor,
    square: Tensor,
    grad: Tensor,
    kept: Tensor,
    rate: Tensor,
    correction: Tensor,
    fast: float,
    slow: float,
    eps: float,
) -> None:
    mean.mul_(fast).add_(grad * (1 - fast))
    square.mul_(slow).add_(grad * grad * (1 - slow))
    weight.mul_(kept).sub_(mean / (sqrt(square) * correction + eps) * rate)
