"""Recurrent layers whose bits are the same in training as in decoding.

The chunked forms do not round as a step does, so a pack too is run a token at a time. The delta
rule and Mamba 2 are one recurrence, on a matrix S from keys to values:

    S = decay x S;    S += key x change;    output = query . S

The change is the value, or under the delta rule beta x (value - key . S).
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlexp.modeling.exact.fusion import Fused, unwatched, unwatched_backward
from rlexp.modeling.exact.parameters import plain
from rlexp.modeling.exact.sums import total
from rlexp.modeling.inputs import Recurrence
from rlexp.modeling.recurrent.layers import Adapters, Kernel, scan, unit_length
from rlexp.transformers_internals import ACT2FN

_BLOCK = 64  # tokens between the states that are kept for the backward pass


def _convolution(
    name: object,
    _kernel: Kernel,
    features: Tensor,  # [1, channels, tokens]
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    reach = weight.shape[1] - 1

    def convolved(rows: Tensor, weight: Tensor) -> Tensor:
        count = rows.shape[1] - reach
        first, *others = (
            rows[:, n : n + count] * taps for n, taps in enumerate(weight.T.contiguous())
        )
        return sum(others, first)

    def run(
        rows: Tensor, weight: Tensor, valid: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        rows = F.pad(rows, (0, 0, reach, 0)) if state is None else torch.cat([state, rows], 1)
        ends = zip(rows, valid.sum(1).tolist(), strict=True)
        return convolved(rows, weight), torch.stack([own[n : n + reach] for own, n in ends])

    def step(row: Tensor, weight: Tensor, state: Tensor) -> Tensor:
        window = torch.cat([state, row[:, None]], 1)
        state.copy_(window[:, 1:])
        return convolved(window, weight)[:, 0]

    output = scan(Recurrence(name, run, step, [plain(weight)]), features.mT)
    output = output if bias is None else output + bias
    return (ACT2FN[activation](output) if activation else output).mT


def _delta_rule(
    name: object,
    _kernel: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    if use_qk_l2norm_in_kernel:
        query, key = unit_length(query), unit_length(key)
    query, decay = query * query.shape[-1] ** -0.5, g.exp().view(*beta.shape, -1)
    return scan(Recurrence(name, _run, _step), query, key, value, decay, beta[..., None]), None


def _state_space(
    name: object,
    _kernel: Kernel,
    values: Tensor,
    dt: Tensor,
    rates: Tensor,
    keys: Tensor,
    queries: Tensor,
    *,
    dt_bias: Tensor,
    dt_limit: tuple[float, float] = (0, torch.inf),
    **others: Any,
) -> Tensor:
    dt = F.softplus(dt + dt_bias).clamp(*dt_limit)
    queries, keys = (t.repeat_interleave(values.shape[2] // t.shape[2], 2) for t in (queries, keys))
    inputs = queries, keys, values * dt[..., None], (dt * rates).exp()[..., None]
    return scan(Recurrence(name, _run, _step), *inputs) + others["D"][:, None] * values


ADAPTERS = Adapters(_convolution, _delta_rule, _state_space)


def _run(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, *others: Any) -> Any:
    """A token past a run's end gets no key and no decay, and so leaves the state as it is."""
    *beta, valid, state = others
    valid = valid[..., None, None]
    if state is None:
        state = key.new_zeros(len(key), *key.shape[2:], value.shape[-1])
    return _Tokens.apply(state, query, key.where(valid, 0), value, decay.where(valid, 1), *beta)


@unwatched
def _step(*tensors: Tensor) -> Tensor:
    *token, state = tensors
    output, after = _advance(state, *token)
    state.copy_(after)
    return output


class _Tokens(torch.autograd.Function):
    """Takes a state, and inputs of [runs, tokens, heads, width]. Returns outputs and the state."""

    @staticmethod
    @unwatched
    def forward(ctx: Any, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        outputs, kept = [], []
        for number, token in enumerate(_by_token(inputs)):
            if number % _BLOCK == 0 and any(ctx.needs_input_grad):
                kept.append(state)
            output, state = _advance(state, *token)
            outputs.append(output)
        ctx.save_for_backward(*inputs, *kept)
        ctx.count = len(inputs)
        return torch.stack(outputs, 1), state

    @staticmethod
    @unwatched_backward
    def backward(ctx: Any, saved: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        (of_outputs, of_state), found = grads, []
        tokens = _by_token([of_outputs, *saved[: ctx.count]])
        for number, first in reversed(list(enumerate(saved[ctx.count :]))):
            block, states = tokens[number * _BLOCK : (number + 1) * _BLOCK], [first]
            for _, *token in block[:-1]:
                states.append(_advance(states[-1], *token)[1])
            for given in reversed(block):
                of_state, *of_token = _retreat(of_state, states.pop(), *given)
                found.append(of_token)
        return of_state, *(torch.stack(each, 1) for each in zip(*found[::-1], strict=True))


def _by_token(tensors: Any) -> list[tuple[Tensor, ...]]:
    return list(zip(*(each.transpose(0, 1).contiguous().unbind() for each in tensors), strict=True))


def _read(state: Tensor, key: Tensor) -> Tensor:
    return total(state * key[..., None], -2)[..., 0, :]


def _read_back(state: Tensor, value: Tensor) -> Tensor:
    return total(state * value[..., None, :])[..., 0]


def _outer(key: Tensor, value: Tensor) -> Tensor:
    return key[..., None] * value[..., None, :]


def _changes(
    state: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the decayed state, what it lacks of the value, and the change."""
    decayed = state * decay[..., None]
    lacking = value if beta is None else value - _read(decayed, key)
    return decayed, lacking, lacking if beta is None else lacking * beta


@Fused
def _advance(
    state: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    decayed, _, change = _changes(state, key, value, decay, beta)
    after = decayed + _outer(key, change)
    return _read(after, query), after


@Fused
def _retreat(
    of_state: Tensor,
    state: Tensor,  # before the token
    of_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Returns the gradients of the arguments of `_advance`."""
    decayed, lacking, change = _changes(state, key, value, decay, beta)
    of_query = _read_back(decayed + _outer(key, change), of_output)
    of_state = of_state + _outer(query, of_output)
    of_key, of_value, of_beta = _read_back(of_state, change), _read(of_state, key), []
    if beta is not None:
        of_beta, of_value = [total(of_value * lacking)], of_value * beta
        of_key, of_state = of_key - _read_back(decayed, of_value), of_state - _outer(key, of_value)
    of_decay = total(of_state * state)[..., 0]
    of_decay = total(of_decay) if decay.shape[-1] == 1 else of_decay
    return of_state * decay[..., None], of_query, of_key, of_value, of_decay, *of_beta
