"""The 1F1B pipeline schedule: once the pipeline is full, one forward pass, then one backward pass.

With a single stage it is the plain loop of gradient accumulation.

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


def run_1f1b(
    stages: Group, count: int, forward: Forward, blank_input: Callable[[int], Tensor]
) -> None:
    """Runs `count` micro-batches through this stage, with backward passes if gradients are on.

    No more micro-batches are in flight than there are stages.
    """
    learns = torch.is_grad_enabled()
    first, last = stages.rank == 0, stages.rank == stages.size - 1
    before, after = stages.rank - 1, stages.rank + 1
    warmup = stages.size - 1 - stages.rank  # forward passes before the first backward pass
    in_flight: deque[tuple[Tensor | None, Tensor]] = deque()

    def swap_with_previous(gradient: Tensor | None, index: int) -> Tensor | None:
        given = None if first or index >= count else blank_input(index)
        stages.send_recv(_transfer(gradient, before), _transfer(given, before))
        return given if given is None else given.requires_grad_(learns)

    def backward(unsent: Tensor | None) -> Tensor | None:
        given, output = in_flight.popleft()
        gradient = None if last else torch.empty_like(output)
        stages.send_recv(_transfer(unsent, after), _transfer(gradient, after))
        if output.requires_grad:  # A first stage with no adapter has nothing to train.
            output.backward(gradient)
        return None if given is None else given.grad

    gradient = None
    for index in range(count):
        given = swap_with_previous(gradient, index)
        output = forward(index, given)
        unsent = None if last else output
        if learns:
            in_flight.append((given, output))
        if len(in_flight) > warmup:
            gradient = backward(unsent)
        else:
            stages.send_recv(_transfer(unsent, after))
    swap_with_previous(gradient, count)
    while in_flight:
        swap_with_previous(backward(None), count)


def _transfer(tensor: Tensor | None, peer: int) -> tuple[Tensor, int] | None:
    return None if tensor is None else (tensor.detach().contiguous(), peer)
