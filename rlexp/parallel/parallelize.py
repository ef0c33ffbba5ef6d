"""The one place where a layout is applied to a model."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from rlexp.parallel.fsdp import Root, apply_fsdp
from rlexp.parallel.mesh import Mesh
from rlexp.parallel.sharding import Shard, Sharding
from rlexp.parallel.stages import StandIn, apply_pp
from rlexp.parallel.tensor import apply_tp


@dataclass(frozen=True)
class Parallelized:
    root: Root
    inlet: StandIn  # where the previous stage's output goes in
    sharding: Sharding


def parallelize(model: PreTrainedModel, mesh: Mesh, compute_dtype: torch.dtype) -> Parallelized:
    """Cuts a transformers model in place, down to what this rank holds.

    The order matters, since each step cuts what the one before has left: tensor parallelism, then
    the pipeline stage, then FSDP. Context parallelism cuts tokens, and leaves the model as it is.
    A model on the meta device comes back with memory for this rank's part, not yet filled.
    """
    names, catalogue = first_names(model), catalogue_of(model)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    by_tensor = {tensor: name for name, tensor in stored_tensors(model).items()}
    bridged = names[by_tensor[head]] if head is embedding and mesh.pp.size > 1 else None
    cuts = {names[by_tensor[tensor]]: cut for tensor, cut in apply_tp(model, mesh.tp).items()}
    inlet = apply_pp(model, mesh.pp)
    root = Root(model)
    apply_fsdp(root, mesh, compute_dtype)
    if embedding.is_meta:
        _allocate(root, mesh)

    tensors = {names[name]: tensor for name, tensor in stored_tensors(model).items()}
    shards = {}
    for name, tensor in tensors.items():
        shard = cuts.get(name) or Shard.whole(catalogue[name].shape, owned=mesh.tp.rank == 0)
        if isinstance(tensor, DTensor):
            shard = shard.chunk(mesh.fsdp.rank, mesh.fsdp.size)
        if mesh.replicas.rank > 0 or (mesh.fsdp.rank > 0 and not isinstance(tensor, DTensor)):
            shard = replace(shard, owned=None)
        shards[name] = shard
    # What several stages hold, such as a tied weight, belongs to the first of them.
    for held in mesh.pp.all_gather_object(set(tensors))[: mesh.pp.rank]:
        shards |= {name: replace(shards[name], owned=None) for name in held & set(shards)}
    uncut = frozenset(tensors.keys() - cuts.keys())
    return Parallelized(root, inlet, Sharding(mesh, catalogue, shards, tensors, bridged, uncut))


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


def _allocate(root: Root, mesh: Mesh) -> None:
    names, buffers = first_names(root), dict(root.named_buffers(remove_duplicate=False))
    root.to_empty(device="cpu" if mesh.offloads else mesh.device)
    # to_empty gives each name memory of its own, which would untie the head.
    tensors = stored_tensors(root)
    restored = {name: tensors[first] for name, first in names.items() if name != first}
    restored |= {name: buffer.to(mesh.device) for name, buffer in buffers.items()}
    for name, tensor in restored.items():
        parent, _, attribute = name.rpartition(".")
        setattr(root.get_submodule(parent), attribute, tensor)
    root(lambda: None)  # FSDP settles its storage in the first call
    root.reshard_all()
