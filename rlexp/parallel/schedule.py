"""Runs micro-batches through the stages: one forward pass, then one backward pass, in turn.

torch.distributed.pipelining needs one shape for all micro-batches, which would mean padding every
pack to the longest. Here each stage works out the next shape for itself.
"""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from rlexp.parallel.groups import Group

# Takes a micro-batch's index and the previous stage's output. The last stage returns the loss.
Forward = Callable[[int, Tensor | None], Tensor]


def run_schedule(
    stages: Group, count: int, forward: Forward, blank_input: Callable[[int], Tensor]
) -> None:
    """Backward passes run if gradients are on. At most one micro-batch per stage is in flight."""
    learns = torch.is_grad_enabled()
    first, last = stages.rank == 0, stages.rank == stages.size - 1
    before, after = stages.rank - 1, stages.rank + 1
    lead = stages.size - 1 - stages.rank  # forward passes before the first backward pass
    in_flight: deque[tuple[Tensor | None, Tensor]] = deque()

    def meet_earlier(gradient: Tensor | None, index: int) -> Tensor | None:
        given = None if first or index >= count else blank_input(index)
        stages.exchange(_parcel(gradient, before), _parcel(given, before))
        return given if given is None else given.requires_grad_(learns)

    def backward(unsent: Tensor | None) -> Tensor | None:
        given, output = in_flight.popleft()
        gradient = None if last else torch.empty_like(output)
        stages.exchange(_parcel(unsent, after), _parcel(gradient, after))
        output.backward(gradient)
        return None if given is None else given.grad

    gradient = None
    for index in range(count):
        given = meet_earlier(gradient, index)
        output = forward(index, given)
        unsent = None if last else output
        if learns:
            in_flight.append((given, output))
        if len(in_flight) > lead:
            gradient = backward(unsent)
        else:
            stages.exchange(_parcel(unsent, after))
    meet_earlier(gradient, count)
    while in_flight:
        meet_earlier(backward(None), count)


def _parcel(tensor: Tensor | None, peer: int) -> tuple[Tensor, int] | None:
    return None if tensor is None else (tensor.detach().contiguous(), peer)
