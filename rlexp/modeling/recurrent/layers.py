"""Has a model's recurrent layers ask the current pass which token follows which.

transformers' layers call a few functions of the same names in every family, which take the whole
row of tokens for one sequence. Each such call is handed to the pass as a `Recurrence`. The pass
calls the model's own function in turn, and that takes the field's CUDA kernel if it is installed.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlexp.modeling.fused_layers import rebind
from rlexp.modeling.inputs import Recurrence, current_pass
from rlexp.transformers_internals import ACT2FN

Kernel = Callable[..., Any]


class Adapters(NamedTuple):
    """Each takes the place of a layer's function, and gets a name, that one and its arguments."""

    convolution: Kernel
    delta_rule: Kernel
    state_space: Kernel


_KINDS = {
    "causal_conv1d_fn": "convolution",
    "torch_chunk_gated_delta_rule": "delta_rule",
    "chunk_kimi_delta_attention": "delta_rule",
    "mamba2_chunk_scan": "state_space",
}


def is_recurrent(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and not _KINDS.keys().isdisjoint(code.co_names)


def adopt_recurrent_layers(model: nn.Module, adapters: Adapters) -> bool:
    """Gives each recurrent layer its own `forward`, with other globals. Says if there are any."""
    layers = list(filter(is_recurrent, model.modules()))
    for layer in layers:
        stock = inspect.unwrap(type(layer).forward).__globals__
        names = {
            name: partial(getattr(adapters, kind), (layer, name), stock[name])
            for name, kind in _KINDS.items()
            if name in stock
        }
        rebind(layer, names)
    return bool(layers)


def state_values(model: nn.Module) -> int:
    """Counts the values that the recurrent layers keep for one sequence while it is decoded."""
    total = 0
    layer: Any
    for layer in filter(is_recurrent, model.modules()):
        total += sum(each.weight.numel() for each in layer.modules() if isinstance(each, nn.Conv1d))
        width = getattr(layer, "head_k_dim", getattr(layer, "ssm_state_size", 0))
        total += width * getattr(layer, "value_dim", getattr(layer, "intermediate_size", 0))
    return total


def scan(recurrence: Recurrence, *inputs: Tensor) -> Tensor:
    """Takes and returns tensors of [1, tokens, ...]. States stay in float32 under autocast."""
    given = current_pass()
    assert given is not None and given.scan is not None
    with torch.autocast(inputs[0].device.type, enabled=False):
        return given.scan(recurrence, *(each[0] for each in inputs))[None]


def _convolution(
    name: object,
    kernel: Kernel,
    features: Tensor,  # [1, channels, tokens]
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    """A causal convolution, whose state is the last few inputs."""
    reach = weight.shape[1] - 1

    def run(
        rows: Tensor, weight: Tensor, bias: Tensor, valid: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        rows = F.pad(rows, (0, 0, reach, 0)) if state is None else torch.cat([state, rows], 1)
        last = valid.sum(1, keepdim=True) + torch.arange(reach, device=rows.device)
        output = kernel(rows.mT, weight, bias, activation=activation).mT[:, reach:]
        return output, rows.take_along_dim(last[..., None], 1)

    def step(row: Tensor, weight: Tensor, bias: Tensor, state: Tensor) -> Tensor:
        window = torch.cat([state, row[:, None]], 1)
        state.copy_(window[:, 1:])
        output = (window * weight.T.float()).sum(1) + bias
        return (ACT2FN[activation](output) if activation else output).to(row.dtype)

    weights = weight, weight.new_zeros(len(weight)) if bias is None else bias
    return scan(Recurrence(name, run, step, weights), features.mT).mT


def _delta_rule(
    name: object,
    kernel: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,  # the logarithm of the decay, for each head or for each of its keys' features
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """The gated delta rule, whose state is a matrix from keys to values."""

    def run(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        valid: Tensor,
        state: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        return kernel(
            q,
            k,
            v,
            g=_where_valid(g, valid),
            beta=_where_valid(beta, valid),
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        )

    def step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Tensor:
        q, k = q.float(), k.float()
        if use_qk_l2norm_in_kernel:
            q, k = unit_length(q), unit_length(k)
        state.mul_(g.exp().view(*beta.shape, -1, 1))
        change = (v[:, :, None] - k[:, :, None] @ state) * beta[..., None, None]
        state.addcmul_(k[..., None], change)
        return (q[:, :, None] @ state)[:, :, 0].mul_(q.shape[-1] ** -0.5).to(v.dtype)

    return scan(Recurrence(name, run, step), query, key, value, g, beta), None


def _state_space(
    name: object,
    kernel: Kernel,
    values: Tensor,
    dt: Tensor,
    rates: Tensor,  # Mamba 2's A
    keys: Tensor,  # B
    queries: Tensor,  # C
    *,
    chunk_size: int,
    dt_bias: Tensor,
    dt_limit: tuple[float, float] = (0, torch.inf),
    **others: Any,
) -> Tensor:
    """Mamba 2's scan. A step of 0 leaves the state as it is, so the step is worked out here."""

    def run(
        x: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor, valid: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        dt = _where_valid(dt, valid)
        return kernel(x, dt, a, b, c, chunk_size, initial_states=state, return_final_states=True)

    def step(x: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor, state: Tensor) -> Tensor:
        b, c = (t.float().repeat_interleave(x.shape[1] // t.shape[1], 1) for t in (b, c))
        state.mul_((dt * a).exp()[..., None, None])
        state.addcmul_((x * dt[..., None])[..., None], b[:, :, None])
        return (state @ c[..., None])[..., 0]

    dt = F.softplus(dt.float() + dt_bias).clamp(*dt_limit)
    output = scan(Recurrence(name, run, step, [rates]), values, dt, keys, queries)
    return output + others["D"][:, None] * values


def unit_length(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _where_valid(values: Tensor, valid: Tensor) -> Tensor:
    return values * valid.view(*valid.shape, *(1,) * (values.ndim - 2))


ADAPTERS = Adapters(_convolution, _delta_rule, _state_space)
