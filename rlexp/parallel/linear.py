"""The one linear layer. It knows how tensor parallelism has cut it, and which kernel it runs."""

from collections.abc import Callable
from typing import cast

from torch import Tensor, nn

from rlexp.kernels.linear import linear
from rlexp.parallel.collectives import sum_parts
from rlexp.parallel.groups import Group, SingleGroup


class ParallelLinear(nn.Linear):
    """Takes the place of every `nn.Linear`, with the same parameters under the same names.

    `in_features` and `out_features` stay those of the whole layer.
    """

    input_group: Group  # row-parallel: these ranks each hold some input features
    output_group: Group  # column-parallel: these ranks each add to the input's gradient
    kernel: Callable[["ParallelLinear", Tensor], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        return self.kernel(self, input)


def convert_linears(model: nn.Module) -> None:
    """Changes each plain linear layer's class in place, so that ties and references survive."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = ParallelLinear
            layer = cast(ParallelLinear, module)
            layer.input_group = layer.output_group = SingleGroup()
            layer.kernel = _fast_kernel


def _fast_kernel(layer: ParallelLinear, features: Tensor) -> Tensor:
    if layer.input_group.size == 1:
        return linear(features, layer.weight, layer.bias)
    total = sum_parts(linear(features, layer.weight), layer.input_group)
    return total if layer.bias is None else total + layer.bias
