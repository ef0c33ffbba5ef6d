"""Low-rank adaptation (Hu et al. 2021, arXiv:2106.09685).

A linear layer with a frozen weight W computes W x + (alpha / rank) B A x, and only the two factors
are trained: A, [rank, in], and B, [out, rank]. B starts at zero, so the policy starts as the base.
The factors are the layer's children `lora_A` and `lora_B`, and so have the names that PEFT saves.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Conv1D

from rlexp.modeling.precision import narrow

_FACTORS = (".lora_A.weight", ".lora_B.weight")


@dataclass(frozen=True)
class LoraLayer:
    rank: int
    alpha: float
    transposed: bool = False  # GPT-2 stores its weights as [in, out].

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class AdapterSpec:
    layers: Mapping[str, LoraLayer]  # by the name of the linear layer
    targets: Sequence[str]  # the shortest names by which PEFT finds those layers
    seed: int = 0
    path: str | None = None  # a PEFT folder with the starting factors, in place of the seed
    b_size: float = 0  # of B's seeded values, relative to A's. Only the doctor raises it.
    stored_as: Mapping[str, str] = field(default_factory=dict)  # layers with other names in `path`

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "AdapterSpec":
        layers = {name: LoraLayer(**fields) for name, fields in record["layers"].items()}
        return cls(layers, record["targets"], stored_as=record.get("stored_as", {}))

    def to_record(self) -> dict[str, Any]:
        """Returns what a checkpoint keeps, which is all but how the factors started."""
        layers = {name: asdict(layer) for name, layer in self.layers.items()}
        others = {"stored_as": dict(self.stored_as)} if self.stored_as else {}
        return {"layers": layers, "targets": list(self.targets)} | others

    def stored_name(self, factor: str) -> str:
        return renamed(factor, self.stored_as)

    def seeded(self, name: str, shape: torch.Size) -> Tensor:
        """Returns a factor's whole starting value, which depends only on its name and the seed.

        As in PEFT, A is uniform within 1 / sqrt(in), and B is zero.
        """
        bound = shape[1] ** -0.5 * (self.b_size if name.endswith(_FACTORS[1]) else 1)
        stream = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        return torch.from_numpy(stream.uniform(-bound, bound, tuple(shape))).float()

    def merged(self, name: str, base: Tensor, factors: Mapping[str, Tensor]) -> Tensor:
        """Returns W + scale B A as a new float32 tensor, or `base` if it has no adapter."""
        layer, _, kind = name.rpartition(".")
        if kind != "weight" or layer not in self.layers:
            return base
        a, b = (factors[factor].to(base.device, torch.float32) for factor in factors_of(layer))
        if self.layers[layer].transposed:
            a, b = b.T, a.T
        return torch.addmm(base.float(), b, a, alpha=self.layers[layer].scale)


def factors_of(layer: str) -> list[str]:
    return [layer + suffix for suffix in _FACTORS]


def renamed(factor: str, layers: Mapping[str, str]) -> str:
    """Returns a factor's name where its layer has another."""
    layer, mark, rest = factor.rpartition(".lora_")
    return layers.get(layer, layer) + mark + rest


def is_factor(name: str) -> bool:
    return name.endswith(_FACTORS)


def factors_in(names: Iterable[str]) -> list[str]:
    return [name for name in names if is_factor(name)]


def block_of(name: str) -> int | None:
    """Returns the number of the transformer block that a layer or a tensor is in."""
    return next((int(part) for part in name.split(".") if part.isdigit()), None)


def takes_adapter(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D)


def features_of(layer: Any) -> tuple[int, int]:
    """Returns the sizes of a linear layer's input and output."""
    rows, columns = layer.weight.shape
    return (rows, columns) if isinstance(layer, Conv1D) else (columns, rows)


def add_adapter(model: nn.Module, adapter: AdapterSpec, base_dtype: torch.dtype) -> None:
    """Freezes a model on the meta device, and gives its layers their factors, with no values."""
    model.requires_grad_(False)
    if base_dtype != torch.float32:
        narrow(model, base_dtype, embeddings=True)
    for name, layer in list(model.named_modules()):
        if lora := adapter.layers.get(name):
            inputs, outputs = features_of(layer)
            layer.lora_A = nn.Linear(inputs, lora.rank, bias=False, device="meta")
            layer.lora_B = nn.Linear(lora.rank, outputs, bias=False, device="meta")
            layer.lora_scale = lora.scale
