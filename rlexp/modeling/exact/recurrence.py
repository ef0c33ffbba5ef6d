"""Recurrent layers, run a token at a time in training too, so that they round as decoding does."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlexp.modeling.exact.parameters import plain
from rlexp.modeling.inputs import Recurrence, Scan

_BLOCK = 16  # tokens between the states that are kept for the backward pass


@dataclass(frozen=True)
class ExactScan:
    """Wraps a pack's or a cache's scan."""

    scan: Scan

    def __call__(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        weights, heads = [plain(each) for each in recurrence.weights], inputs[0].shape[1]
        run = partial(_run, recurrence, len(inputs))
        # Each head gets its own copy of what a group shares, as under context parallelism.
        own = (
            t if t.shape[1] == heads else t.repeat_interleave(heads // t.shape[1], 1)
            for t in inputs
        )
        return self.scan(replace(recurrence, run=run, weights=weights), *own)


def _run(recurrence: Recurrence, count: int, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Does what `Recurrence.run` does, for runs that come longest first."""
    inputs, weights, (valid, state) = arguments[:count], arguments[count:-2], arguments[-2:]
    state = recurrence.start(*inputs) if state is None else state
    lengths, outputs, finals = valid.sum(1).tolist(), [], []
    edges = sorted({*range(0, lengths[0], _BLOCK), *lengths})
    pieces = (each.split([b - a for a, b in itertools.pairwise(edges)], 1) for each in inputs)
    for stop, block in zip(edges[1:], zip(*pieces, strict=True), strict=True):
        live = (each[: len(state)] for each in block)
        output, state = _Steps.apply(recurrence.step, count, state, *live, *weights)
        outputs.append(F.pad(output, (0, 0) * (output.ndim - 1) + (0, len(lengths) - len(state))))
        if (going_on := sum(length > stop for length in lengths)) < len(state):
            state, ended = state.split([going_on, len(state) - going_on])
            finals.append(ended)
    return torch.cat(outputs, 1), torch.cat(finals[::-1])


def _steps(
    step: Callable[..., Tensor], count: int, state: Tensor, *tensors: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, state = zip(*(each.unbind(1) for each in tensors[:count]), strict=True), state.clone()
    return torch.stack([step(*token, *tensors[count:], state) for token in tokens], 1), state


class _Steps(torch.autograd.Function):
    """Takes a block of tokens. The backward pass takes them again, and keeps each token's state."""

    @staticmethod
    def forward(ctx: Any, step: Callable[..., Tensor], count: int, *tensors: Tensor) -> Any:
        ctx.save_for_backward(*tensors)
        ctx.steps = partial(_steps, step, count)
        return ctx.steps(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors = [each.detach().requires_grad_() for each in ctx.saved_tensors]
        # A step updates its state in place, so autograd is given copies.
        copying = torch.autograd.graph.saved_tensors_hooks(
            lambda t: t.detach().clone(), lambda t: t
        )
        with torch.enable_grad(), copying:
            results = ctx.steps(*tensors)
        return None, None, *torch.autograd.grad(results, tensors, grads)
