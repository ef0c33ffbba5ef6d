"""The one place where a layout is applied to a model."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from rlexp.parallel.experts import ParallelExperts, is_experts
from rlexp.parallel.fsdp import Root, apply_fsdp
from rlexp.parallel.linear import convert_linears
from rlexp.parallel.mesh import Mesh
from rlexp.parallel.sharding import Shard, Sharding
from rlexp.parallel.stages import Stage
from rlexp.parallel.tensor import apply_tp, keep_part


@dataclass(frozen=True)
class Parallelized:
    root: Root
    stage: Stage
    experts: list[ParallelExperts]  # of this stage
    sharding: Sharding


def parallelize(
    model: PreTrainedModel,
    mesh: Mesh,
    compute_dtype: torch.dtype,
    whole: Collection[str] = (),
    apart: Collection[nn.Parameter] = (),
    experts_kind: type[ParallelExperts] = ParallelExperts,
) -> Parallelized:
    """Cuts a transformers model in place, down to what this rank holds.

    The order matters, since each step cuts what the one before has left: tensor and expert
    parallelism, then the pipeline stage, then FSDP. Context parallelism cuts tokens, and leaves the
    model as it is. `whole` are the kinds of block that tensor parallelism must not cut. Every rank
    holds the parameters that are `apart`, uses them on its own, and adds to their gradient.
    A model on the meta device comes back with memory for this rank's part, not yet filled.
    """
    names, catalogue = first_names(model), catalogue_of(model)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    by_tensor = {tensor: names[name] for name, tensor in stored_tensors(model).items()}
    cut = cut_weights(model, mesh, compute_dtype, whole, experts_kind)
    cuts = {by_tensor[tensor]: shard for tensor, shard in cut.items()}
    stage, root = Stage(model, mesh.pp), Root(model)
    replicated = {by_tensor[parameter] for parameter in apart}
    apply_fsdp(root, mesh, compute_dtype, set(apart))
    if embedding.is_meta:
        _allocate(root, mesh, replicated)

    tensors = {names[name]: tensor for name, tensor in stored_tensors(model).items()}
    shards = {}
    for name, tensor in tensors.items():
        shard = cuts.get(name) or Shard.whole(catalogue[name].shape, owned=mesh.tp.rank == 0)
        if isinstance(tensor, DTensor):
            shard = shard.chunk(tensor.device_mesh.get_local_rank(), tensor.device_mesh.size())
        is_copy = mesh.fsdp.rank > 0 and not isinstance(tensor, DTensor) and name not in cuts
        if mesh.replicas.rank > 0 or is_copy:
            shard = replace(shard, owned=None)
        shards[name] = replace(shard, partial=True) if name in replicated else shard
    # What several stages hold, such as a tied weight, belongs to the first of them.
    for held in mesh.pp.all_gather_object(set(tensors))[: mesh.pp.rank]:
        shards |= {name: replace(shards[name], owned=None) for name in held & set(shards)}
    everywhere = frozenset(by_tensor[parameter] for parameter in stage.everywhere)
    is_bridged = head is embedding and mesh.pp.size > 1 and head not in stage.everywhere
    bridged = by_tensor[head] if is_bridged else None
    uncut = frozenset(tensors.keys() - cuts.keys())
    sharding = Sharding(mesh, catalogue, shards, tensors, bridged, uncut, everywhere)
    experts: list[Any] = [each.forward for each in model.modules() if is_experts(each)]
    return Parallelized(root, stage, experts, sharding)


def cut_weights(
    model: PreTrainedModel,
    mesh: Mesh,
    compute_dtype: torch.dtype,
    whole: Collection[str],
    experts_kind: type[ParallelExperts] = ParallelExperts,
) -> dict[Tensor, Shard]:
    """Applies tensor and expert parallelism. Returns a Shard for each parameter that they touch."""
    convert_linears(model)
    shards = apply_tp(model, mesh.tp, whole)
    for module in filter(is_experts, model.modules()):
        cuts = experts_kind(module, compute_dtype).cut(mesh.tp, mesh.ep)
        shards |= {parameter: keep_part(parameter, shard) for parameter, shard in cuts.items()}
    return shards


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    return model.state_dict(keep_vars=True)


def first_names(model: nn.Module) -> dict[str, str]:
    """Maps each tensor name to that tensor's first name, which differs for a tied weight."""
    firsts: dict[Tensor, str] = {}
    return {name: firsts.setdefault(t, name) for name, t in stored_tensors(model).items()}


def catalogue_of(model: nn.Module) -> dict[str, Tensor]:
    """Returns each distinct tensor with no data: its shape, dtype, and whether it is trained."""
    tensors = stored_tensors(model)
    return {
        name: torch.empty_like(
            tensors[name], device="meta", requires_grad=tensors[name].requires_grad
        )
        for name in first_names(model).values()
    }


def _allocate(root: Root, mesh: Mesh, replicated: Collection[str]) -> None:
    names, buffers = first_names(root), dict(root.named_buffers(remove_duplicate=False))
    root.to_empty(device="cpu" if mesh.offloads else mesh.device)
    # to_empty gives each name memory of its own, which would untie the head.
    tensors = stored_tensors(root)
    restored = {name: tensors[first] for name, first in names.items() if name != first}
    restored |= {name: buffer.to(mesh.device) for name, buffer in buffers.items()}
    for name, tensor in restored.items():
        parent, _, attribute = name.rpartition(".")
        setattr(root.get_submodule(parent), attribute, tensor)
    for name in replicated if mesh.offloads else ():  # FSDP does not fetch these.
        parameter = root.model.get_parameter(name)
        parameter.data = parameter.data.to(mesh.device)
    root(lambda: None)  # FSDP settles its storage in the first call
    root.reshard_all()
