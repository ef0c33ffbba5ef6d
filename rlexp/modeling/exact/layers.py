"""An exact forward pass for each kind of module that has one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlexp.modeling.exact import functions
from rlexp.modeling.exact.arithmetic import Rounded, dot, mix, on_grid, rounded, total
from rlexp.modeling.exact.gradients import Ledger
from rlexp.parallel.groups import Alone, Group
from rlexp.parallel.sharding import Sharding

_ACTIVATIONS = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), functions.silu),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation"), functions.gelu),
}
_EXACT_ALREADY = ("RotaryEmbedding", "Dropout", "Identity", "ReLU")

Account = Callable[[], Tensor]  # where a weight's gradient goes


def uncovered(model: nn.Module) -> str | None:
    """The first module that has no exact form."""
    for name, module in model.named_modules():
        kind, parameters = type(module).__name__, list(module.parameters(recurse=False))
        known = (
            type(module) is nn.Linear
            or isinstance(module, nn.Embedding)
            or kind in _ACTIVATIONS
            or kind.endswith(_EXACT_ALREADY)
            or _is_norm(module)
        )
        if not known and (parameters or not list(module.children())):
            return f"{name}, a {kind},"
    return None


def make_exact(
    model: nn.Module, sharding: Sharding, ledger: Ledger, cache: dict[nn.Module, Rounded]
) -> None:
    """Replaces forward passes in a model that has its layout. `cache` gets the rounded weights."""
    names = {tensor: name for name, tensor in sharding.tensors.items()}
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False))
        accounts: Any = {key: partial(ledger.account, names[tensor]) for key, tensor in own.items()}
        forward: Any = _ACTIVATIONS.get(type(module).__name__)
        if type(module) is nn.Linear:
            (outputs, inputs), tp = module.weight.shape, sharding.mesh.tp
            by_output = (
                outputs < module.out_features or sharding.shards[names[module.weight]].partial
            )
            input_ranks = tp if inputs < module.in_features else Alone()
            forward = _Linear(module, accounts, cache, input_ranks, tp if by_output else Alone())
        elif isinstance(module, nn.Embedding):
            forward = partial(_embed, module.forward, accounts["weight"])
        elif _is_norm(module):
            forward = _Norm.of(module, accounts["weight"])
        if forward:
            module.forward = forward


def _is_norm(module: nn.Module) -> bool:
    own = [name for name, _ in module.named_parameters()]
    return type(module).__name__.endswith("RMSNorm") and own == ["weight"]


@dataclass(frozen=True)
class _Linear:
    module: nn.Linear
    accounts: dict[str, Account]
    cache: dict[nn.Module, Rounded]
    inputs: Group  # the ranks that share out its input features
    outputs: Group

    def __call__(self, features: Tensor) -> Tensor:
        module, rows = self.module, features.flatten(0, -2)
        if module not in self.cache:
            self.cache[module] = rounded(module.weight.detach(), self.inputs)
        return _Product.apply(rows, module.weight, self).unflatten(0, features.shape[:-1])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, _weight: Tensor, layer: _Linear) -> Tensor:
        module, ctx.layer = layer.module, layer
        ctx.save_for_backward(rows)
        result = dot(rows, layer.cache[module], module.in_features, layer.inputs).float()
        return result if module.bias is None else result.add_(module.bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (rows,), grad, layer, module = ctx.saved_tensors, grads[0], ctx.layer, ctx.layer.module
        layer.accounts["weight"]().add_(on_grid(dot(grad.T, rounded(rows.T), len(rows))))
        if "bias" in layer.accounts:
            layer.accounts["bias"]().add_(on_grid(grad).sum(0))
        of_rows = mix(grad, layer.cache[module], module.out_features, layer.outputs).float()
        # It is complete already, and the block will add up what its ranks return.
        return of_rows if layer.outputs.rank == 0 else of_rows.zero_(), None, None


def _embed(forward: Callable[[Tensor], Tensor], account: Account, ids: Tensor) -> Tensor:
    """The module's own forward pass stays, since it may scale or sum what it looks up."""
    with _Lookups(account):
        return forward(ids)


class _Lookups(TorchFunctionMode):
    def __init__(self, account: Account) -> None:
        self._account = account

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding:
            return _Lookup.apply(*args, kwargs["padding_idx"], self._account)
        return func(*args, **kwargs or {})


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, account: Account
    ) -> Tensor:
        ctx.ids, ctx.padding, ctx.account = ids.flatten(), padding, account
        return weight[ids]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        rows = on_grid(grads[0].flatten(0, -2))
        if ctx.padding is not None:
            rows.masked_fill_((ctx.ids == ctx.padding)[:, None], 0)
        ctx.account().index_add_(0, ctx.ids, rows)
        return None, None, None, None


@dataclass(frozen=True)
class _Norm:
    module: Any
    account: Account
    eps: float
    offset: float  # Gemma stores each gain less 1

    @classmethod
    def of(cls, module: Any, account: Account) -> "_Norm":
        eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
        return cls(module, account, eps, 1 - type(module)(1).weight.item())

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return _Normalised.apply(hidden_states, self.module.weight, self)


class _Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, norm: _Norm) -> Tensor:
        size = total(values * values).div_(values.shape[-1]).add_(norm.eps).sqrt_()
        unit, gain, ctx.norm = values / size, weight + norm.offset, norm
        ctx.save_for_backward(unit, size, gain)
        return unit * gain

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        unit, size, gain = ctx.saved_tensors
        ctx.norm.account().add_(on_grid(grads[0] * unit).flatten(0, -2).sum(0))
        grad = grads[0] * gain
        along = total(grad * unit).div_(unit.shape[-1])
        return grad.sub_(unit * along).div_(size), None, None
