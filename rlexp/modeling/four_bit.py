"""A frozen model in NF4: which of its matrices are quantised, and how a rank comes by their codes.

Blocks are those of the whole matrix, as bitsandbytes makes them, so no layout changes a value.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D, PreTrainedModel

from rlexp.kernels.nf4 import ABSMAX, BLOCK, Packing, pack, quantise, rounded
from rlexp.modeling.lora.adapter import LoraLayer, parameter_of
from rlexp.modeling.lora.targets import text_matrices
from rlexp.modeling.quantised import stored_nf4_skips
from rlexp.modeling.stored import StoredWeights
from rlexp.parallel.experts import is_experts
from rlexp.parallel.sharding import Box, part_of
from rlexp.parallel.tensor import blocks_of
from rlexp.transformers_internals import should_convert_module


@dataclass(frozen=True)
class FourBitSpec:
    matrices: frozenset[str]  # the names of the parameters that are quantised
    transposed: frozenset[str] = frozenset()  # those of them that are stored as [in, out]

    @classmethod
    def of(cls, model: PreTrainedModel, *, experts: bool, trusted: bool) -> "FourBitSpec":
        """Chooses the text model's linear layers, and its `experts`, but no head or router."""
        skips = [*(stored_nf4_skips(model.config) or ()), *(model._keep_in_fp32_modules or ())]
        routers, skips = set(_routers(model)), list(map(_within_text_model, skips))
        layers = {
            parameter_of(name): layer
            for name in text_matrices(model, trusted=trusted)
            if model.get_parameter(parameter_of(name)) not in routers
            and should_convert_module(_within_text_model(name), skips)
            and (not (layer := LoraLayer.on(model, name, 1, 1)).on_parameter or experts)
        }
        return cls(frozenset(layers), frozenset(n for n in layers if layers[n].transposed))

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "FourBitSpec":
        return cls(frozenset(record["matrices"]), frozenset(record["transposed"]))

    def to_record(self) -> dict[str, list[str]]:
        return {"matrices": sorted(self.matrices), "transposed": sorted(self.transposed)}

    def values(self, name: str, whole: Tensor) -> Tensor:
        """Returns what the model computes with in place of a stored tensor."""
        is_quantised = name in self.matrices
        return rounded(whole, transposed=name in self.transposed) if is_quantised else whole

    def packed(self, model: nn.Module) -> list[str]:
        """Names the matrices whose rows are whole blocks. The others keep their values unpacked."""
        return [
            name
            for name, matrix in model.named_parameters()
            if name in self.matrices
            and matrix.shape[-2 if name in self.transposed else -1] % BLOCK == 0
            and not isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D)
        ]

    def pack(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Gives a model on the meta device codes and absmax in place of its matrices."""
        for name in self.packed(model):
            holder, _, own = name.rpartition(".")
            pack(model.get_submodule(holder), own, Packing(dtype, name in self.transposed))

    def read(self, stored: StoredWeights, name: str, box: Box) -> dict[str, Tensor]:
        """Returns the codes and the absmax of a packed matrix, for the `box` of its absmax."""
        *rows, blocks = box
        if (found := stored.nf4(name)) is not None:
            codes, absmax = part_of(found[0], (*rows, _spread(blocks, BLOCK // 2))), found[1]
            return {name: codes, name + ABSMAX: part_of(absmax, box)}
        stored.refuse_if_left_plain(name)
        inputs = _spread(blocks, BLOCK)
        if name in self.transposed:
            values = stored.read(name, (*rows[:-1], inputs, rows[-1])).mT
        else:
            values = stored.read(name, (*rows, inputs))
        return dict(zip((name, name + ABSMAX), quantise(values), strict=True))


def _spread(blocks: Any, width: int) -> range:
    return range(blocks.start * width, blocks.stop * width)


def _routers(model: PreTrainedModel) -> Iterator[nn.Parameter]:
    """Yields the weights that stand beside experts, and are in no block of their own."""
    blocks = set(blocks_of(model))
    for parent in model.modules():
        for child in parent.children() if any(map(is_experts, parent.children())) else ():
            yield from () if child in blocks or is_experts(child) else child.parameters()


def _within_text_model(name: str) -> str:
    """Drops the prefixes by which the classes of a multimodal model name one layer differently."""
    return name.replace("language_model.", "").removeprefix("model.")
