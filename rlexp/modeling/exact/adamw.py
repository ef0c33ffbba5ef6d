"""AdamW with torch's state, but unfused, so that sharding does not change an update's bits."""

import math
from typing import Any

import torch


class ExactAdamW(torch.optim.AdamW):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        lr, (fast, slow) = group["lr"], group["betas"]
        for weight in group["params"]:
            if not (state := self.state[weight]):
                state["step"] = weight.new_zeros(())
                state |= {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            grad, step = weight.grad, state["step"].add_(1).item()
            mean = state["exp_avg"].mul_(fast).add_(grad * (1 - fast))
            square = state["exp_avg_sq"].mul_(slow).add_((grad * grad).mul_(1 - slow))
            size = square.sqrt().div_(math.sqrt(1 - slow**step)).add_(group["eps"])
            weight.mul_(1 - lr * group["weight_decay"])
            weight.sub_((mean / size).mul_(lr / (1 - fast**step)))
