"""Data parallelism: FSDP2 shares out what tensor and pipeline parallelism leave on a rank."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from rlexp.parallel.experts import is_experts
from rlexp.parallel.groups import Group, ProcessGroup, own_subgroup
from rlexp.parallel.mesh import Mesh
from rlexp.parallel.shared_memory import SharedMemoryGroup
from rlexp.parallel.stages import layers_of

# A recurrent layer's rates of decay, whose rounding would grow with every token.
_DECAYS = ("A_log", "dt_bias", "D")


def stays_float32(name: str) -> bool:
    return name.rpartition(".")[2] in _DECAYS


class Root(nn.Module):
    """FSDP's outermost unit. All use of a model goes through it, since the head is also called
    outside the model's own forward pass."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()

    @property
    def is_sharded(self) -> bool:
        return isinstance(self, FSDPModule)

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Keeps all weights gathered, so that ranks can run forward passes independently."""
        layers = self._units()[1:]
        for unit in self._units():
            unit.unshard()
        for layer in layers:
            layer.set_reshard_after_forward(False)
        yield
        for layer in layers:
            layer.set_reshard_after_forward(True)
        self.reshard_all()

    def reshard_all(self) -> None:
        """Frees the gathered weights. After only a forward pass, the root's would go stale.

        FSDP gives this class a `reshard` of its own, which leaves the layers gathered.
        """
        for unit in self._units():
            unit.reshard()

    def _units(self) -> list[FSDPModule]:
        return [module for module in self.modules() if isinstance(module, FSDPModule)]


def apply_fsdp(
    root: Root, mesh: Mesh, compute_dtype: torch.dtype, apart: set[nn.Parameter]
) -> None:
    """Shares out all parameters but those that are `apart`."""
    if mesh.fsdp.size == 1 and not mesh.offloads:
        return
    gather_dtype = _gather_dtype(mesh.device, compute_dtype)
    precision = MixedPrecisionPolicy(gather_dtype, torch.float32, cast_forward_inputs=False)
    experts = list(filter(is_experts, root.modules())) if mesh.ep.size > 1 else []
    if mesh.ep.size > 1 and (mesh.expert_fsdp.size > 1 or mesh.offloads):
        _sharder(mesh.expert_fsdp, mesh, set())(experts, precision)
        experts = []
    # Experts that no other rank shares need no gathering, which would only copy them.
    shard = _sharder(mesh.fsdp, mesh, apart.union(*(each.parameters() for each in experts)))
    whole = MixedPrecisionPolicy(cast_forward_inputs=False)
    for mixer in filter(_has_decays, list(root.modules())):  # A unit gathers in one dtype.
        shard(
            [each for each in mixer.children() if isinstance(each, nn.Linear)],
            precision,
        )
        shard([mixer], whole)
    layers = [each for each in layers_of(root) if apart.isdisjoint(each.parameters())]
    shard(layers[::-1], precision)
    shard([root], MixedPrecisionPolicy())


def _has_decays(module: nn.Module) -> bool:
    return any(stays_float32(name) for name, _ in module.named_parameters(recurse=False))


def _sharder(
    group: Group, mesh: Mesh, ignored: set[nn.Parameter]
) -> Callable[[Sequence[nn.Module], MixedPrecisionPolicy], None]:
    """Returns a function that makes each module a unit of FSDP over the group."""
    if isinstance(group, ProcessGroup):
        handle: Any = group.handle
    else:
        singles = tuple((rank,) for rank in range(dist.get_world_size()))
        handle = own_subgroup(dist.group.WORLD, singles, None)
    options: dict[str, Any] = {
        "mesh": DeviceMesh.from_group(handle, mesh.device.type),
        "offload_policy": CPUOffloadPolicy() if mesh.offloads else OffloadPolicy(),
        "ignored_params": ignored,
    }

    def shard(modules: Sequence[nn.Module], precision: MixedPrecisionPolicy) -> None:
        for module in modules:
            unit = fully_shard(module, mp_policy=precision, **options)
            # A loss is already divided by the whole step's count, so gradients are summed.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
            if isinstance(group, SharedMemoryGroup) and mesh.device.type == "cpu":
                unit.set_custom_all_gather(_Collective(group.all_gather_into))  # type: ignore[arg-type]
                unit.set_custom_reduce_scatter(_Collective(group.reduce_scatter))  # type: ignore[arg-type]

    return shard


def _gather_dtype(device: torch.device, compute_dtype: torch.dtype) -> torch.dtype:
    # Left to autocast, each layer's 16-bit copy would be kept whole for the backward pass. On the
    # CPU, autocast cannot mix 16-bit norms with the float32 residual stream.
    return compute_dtype if device.type == "cuda" else torch.float32


@dataclass(frozen=True)
class _Collective:
    """Adapts a shared-memory collective to FSDP's interface for custom communication."""

    perform: Callable[[Tensor, Tensor], None]

    def allocate(self, size: Sequence[int], **options: Any) -> Tensor:
        return torch.empty(*size, **options)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self.perform(output_tensor, input_tensor)
