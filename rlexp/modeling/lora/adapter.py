"""Low-rank adaptation (Hu et al. 2021, arXiv:2106.09685).

A linear layer with a frozen weight W computes W x + (alpha / rank) B A x, and only the two factors
are trained: A, [rank, in], and B, [out, rank]. B starts at zero, so the policy starts as the base.
The factors are the layer's children `lora_A` and `lora_B`, and so have the names that PEFT saves.

Each expert has factors of its own: A is [experts, rank, in], and B [experts, out, rank]. A matrix
of experts counts as a layer named `EXPERTS.adapters.MATRIX`.
"""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Conv1D

from rlexp.modeling.precision import narrow, using
from rlexp.parallel.experts import ADAPTERS, is_experts

_FACTORS = (".lora_A.weight", ".lora_B.weight")


@dataclass(frozen=True)
class LoraLayer:
    rank: int
    alpha: float
    transposed: bool = False  # GPT-2 stores its weights as [in, out], and gpt-oss its experts'.
    on_parameter: bool = False  # of experts or a router, which are no linear layers

    @classmethod
    def on(cls, model: nn.Module, name: str, rank: int, alpha: float) -> "LoraLayer":
        module = model.get_submodule(parameter_of(name).rpartition(".")[0])
        transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
        return cls(rank, alpha, transposed, not takes_adapter(module))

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

    def __hash__(self) -> int:
        return hash((*self.layers.items(), self.seed, self.path))

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "AdapterSpec":
        layers = {name: LoraLayer(**fields) for name, fields in record["layers"].items()}
        return cls(layers, record["targets"], stored_as=record.get("stored_as", {}))

    def to_record(self) -> dict[str, Any]:
        """Returns what a checkpoint keeps, which is all but how the factors started."""
        layers = {name: asdict(layer) for name, layer in self.layers.items()}
        for fields in () if self.on_parameters else layers.values():
            del fields["on_parameter"]  # Format 2 has no such field.
        others = {"stored_as": dict(self.stored_as)} if self.stored_as else {}
        return {"layers": layers, "targets": list(self.targets)} | others

    @property
    def on_parameters(self) -> bool:
        return any(layer.on_parameter for layer in self.layers.values())

    def stored_name(self, factor: str) -> str:
        return renamed(factor, self.stored_as)

    def seeded(self, name: str, shape: torch.Size) -> Tensor:
        """Returns a factor's whole starting value, which depends only on its name and the seed.

        As in PEFT, A is uniform within 1 / sqrt(in), and B is zero.
        """
        bound = shape[-1] ** -0.5 * (self.b_size if name.endswith(_FACTORS[1]) else 1)
        stream = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        return torch.from_numpy(stream.uniform(-bound, bound, tuple(shape))).float()

    def merged(self, name: str, base: Tensor, factors: Mapping[str, Tensor]) -> Tensor:
        """Returns W + scale B A as a new float32 tensor, or `base` if it has no adapter."""
        if (layer := layer_of(name)) not in self.layers:
            return base
        a, b = (factors[factor].to(base.device, torch.float32) for factor in factors_of(layer))
        if self.layers[layer].transposed:
            a, b = b.mT, a.mT
        add = torch.addmm if base.ndim == 2 else torch.baddbmm
        return add(base.float(), b, a, alpha=self.layers[layer].scale)


def layer_of(parameter: str) -> str:
    """Returns the name under which a matrix has its adapter."""
    module, _, name = parameter.rpartition(".")
    return module if name == "weight" else f"{module}.{ADAPTERS}.{name}"


def parameter_of(layer: str) -> str:
    module, mark, name = layer.rpartition(f".{ADAPTERS}.")
    return f"{module}.{name}" if mark else f"{layer}.weight"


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


def factor_shapes(model: nn.Module, name: str, lora: LoraLayer) -> list[tuple[int, ...]]:
    *experts, outputs, inputs = model.get_parameter(parameter_of(name)).shape
    if lora.transposed:
        inputs, outputs = outputs, inputs
    return [(*experts, lora.rank, inputs), (*experts, outputs, lora.rank)]


def add_adapter(model: nn.Module, adapter: AdapterSpec, base_dtype: torch.dtype) -> None:
    """Freezes a model on the meta device, and gives its layers their factors, with no values."""
    model.requires_grad_(False)
    if base_dtype != torch.float32:
        narrow(model, base_dtype, embeddings=True)
    for name in map(layer_of, dict(model.named_parameters(remove_duplicate=False))):
        if not (lora := adapter.layers.get(name)):
            continue
        holder, _, matrix = parameter_of(name).rpartition(".")
        layer: Any = model.get_submodule(holder)
        if is_experts(layer):
            if not hasattr(layer, ADAPTERS):
                layer.add_module(ADAPTERS, nn.Module())
            layer.get_submodule(ADAPTERS).add_module(matrix, layer := nn.Module())
        elif lora.on_parameter:
            layer.forward = partial(_with_merged_weight, layer, layer.forward)
        layer.lora_A, layer.lora_B = map(_factor, factor_shapes(model, name, lora))
        layer.lora_scale = lora.scale


def _factor(shape: tuple[int, ...]) -> nn.Module:
    factor = nn.Linear(shape[1], shape[0], False, "meta") if len(shape) == 2 else nn.Module()
    factor.weight = nn.Parameter(torch.empty(shape, device="meta"))
    return factor


def _with_merged_weight(router: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs a module that reads its small weight itself."""
    change = router.lora_B.weight @ router.lora_A.weight * router.lora_scale
    with using(router, {"weight": router.weight + change}):
        return forward(*args, **kwargs)
