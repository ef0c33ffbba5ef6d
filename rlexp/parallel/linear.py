"""The one linear layer. It knows its tensor-parallel cut, its kernel and its LoRA adapter."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import cast

from torch import Tensor, nn
from transformers import Conv1D

from rlexp.kernels.copies import project
from rlexp.kernels.linear import LowRank
from rlexp.kernels.nf4 import ABSMAX, BLOCK, Weight, packings_of, weight_of
from rlexp.parallel.collectives import fan_out, sum_parts
from rlexp.parallel.cuts import Cut
from rlexp.parallel.groups import Group, SingleGroup


class ParallelLinear(nn.Linear):
    """Takes the place of every `nn.Linear`, with the same parameters under the same names.

    `in_features` and `out_features` stay those of the whole layer.
    """

    input_group: Group  # row-parallel: these ranks each hold some input features
    output_group: Group  # column-parallel: these ranks each add to the input's gradient
    kernel: Callable[["ParallelLinear", Tensor], Tensor]
    siblings: tuple["ParallelLinear", ...]  # They take the same input, so decoding can fuse them.
    lora_scale: float | None = None  # If it is set, the layer has the two factors below.
    lora_A: "ParallelLinear"  # noqa: N815 - These are PEFT's names.
    lora_B: "ParallelLinear"  # noqa: N815

    def forward(self, input: Tensor) -> Tensor:
        return self.kernel(self, input)

    @property
    def own_bias(self) -> Tensor | None:
        return self.bias if self.input_group.size == 1 else None

    def operands(self) -> tuple[Weight, LowRank | None]:
        weight = weight_of(self, "weight")
        if self.lora_scale is None:
            return weight, None
        # Where the inputs are cut, B multiplies each rank's part, so its gradient is a sum.
        b = fan_out(self.lora_B.weight, self.input_group)
        return weight, LowRank(self.lora_A.weight, b, self.lora_scale)

    def with_adapter(self, output: Tensor, features: Tensor) -> Tensor:
        """Adds the adapter's term, for a kernel that computes only the weight's own product."""
        if self.lora_scale is None:
            return output
        return output + self.lora_B(self.lora_A(features) * self.lora_scale)


def convert_linears(model: nn.Module) -> None:
    """Changes each plain linear layer's class in place, so that ties and references survive."""
    for module in model.modules():
        # GPT-2's Conv1D is a linear layer with a transposed weight. It is never cut.
        transposed = type(module) is Conv1D and hasattr(module, "lora_scale")
        if type(module) is nn.Linear or transposed:
            module.__class__ = ParallelLinear
            layer = cast(ParallelLinear, module)
            layer.input_group = layer.output_group = SingleGroup()
            layer.kernel = _transposed_kernel if transposed else _fast_kernel
            layer.siblings = (layer,)
            if transposed:
                layer.in_features, layer.out_features = layer.weight.shape
    for module in model.modules():
        _link([getattr(module, name, None) for name in ("gate_proj", "up_proj")])
        # Siblings' outputs are columns of one matrix. Only this usual view is known to take those.
        if "hidden_shape" in getattr(_code_of(module), "co_varnames", ()):
            _link([getattr(module, name, None) for name in ("q_proj", "k_proj", "v_proj")])


def _code_of(module: nn.Module) -> object:
    return getattr(inspect.unwrap(type(module).forward), "__code__", None)


def input_cuts(module: nn.Module, name: str, cut: Cut) -> dict[str, Cut]:
    """Returns the cut of each parameter of a matrix whose inputs are cut.

    A packed one keeps whole blocks, and is told which of their values are this rank's.
    """
    if name not in (packings := packings_of(module)):
        return {name: cut}
    blocks = cut.in_blocks(BLOCK)
    if len(cut.held) < len(blocks.held) * BLOCK:
        start = cut.held.start % BLOCK
        packings[name] = replace(packings[name], inputs=slice(start, start + len(cut.held)))
    return {name: blocks.times(BLOCK // 2), name + ABSMAX: blocks}


def _link(candidates: list[object]) -> None:
    layers = tuple(each for each in candidates if isinstance(each, ParallelLinear))
    if len({layer.in_features for layer in layers}) == 1:
        for layer in layers:
            layer.siblings = layers


def _fast_kernel(layer: ParallelLinear, features: Tensor) -> Tensor:
    if layer.input_group.size == 1:
        return project(features, layer)
    total = sum_parts(project(features, layer), layer.input_group)
    return total if layer.bias is None else total + layer.bias


def _transposed_kernel(layer: ParallelLinear, features: Tensor) -> Tensor:
    return layer.with_adapter(Conv1D.forward(layer, features), features)
