"""Tensor parallelism: cuts a transformers model in place, as its own tp plan says.

Unlike the stock styles, attention is cut by whole heads, unevenly if need be.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlexp.parallel.collectives import fan_out, sum_parts
from rlexp.parallel.cuts import Cut, HeadShare
from rlexp.parallel.groups import Group
from rlexp.parallel.linear import ParallelLinear, convert_linears
from rlexp.parallel.sharding import Shard

# Styles that need nothing from the plan: the vocabulary is always cut, and any weight left whole
# inside a cut block has its gradient summed.
_IMPLIED_STYLES = {"embedding_rowwise", "replicated_with_grad_allreduce"}


class UnsupportedPlanError(Exception):
    """The model's tp or pp plan is missing, or asks for a cut that rlexp does not make."""


def apply_tp(model: PreTrainedModel, group: Group) -> dict[Tensor, Shard]:
    """Shards the model. Returns a Shard for each parameter that is cut or needs a gradient sum."""
    convert_linears(model)
    shards: dict[Tensor, Shard] = {}
    if group.size > 1:
        for block, styles in _planned_blocks(model).items():
            shards |= _cut_block(block, styles, model.config.get_text_config(), group)
        shards |= _cut_vocabulary(
            model.get_input_embeddings(), model.get_output_embeddings(), group
        )
    return shards


def head_share(config: Any, rank: int, ranks: int) -> HeadShare:
    kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return HeadShare.of(config.num_attention_heads, kv_heads, rank, ranks)


def _planned_blocks(model: PreTrainedModel) -> dict[nn.Module, dict[str, str]]:
    """Returns each attention or feed-forward block, with its linear layers' styles by name."""
    plan = model.config.get_text_config().base_model_tp_plan
    if not plan:
        raise UnsupportedPlanError("transformers does not say how to split its layers")
    decoder = model.get_decoder()
    blocks: dict[nn.Module, dict[str, str]] = defaultdict(dict)
    for pattern, style in plan.items():
        if style in _IMPLIED_STYLES:
            continue
        if style not in ("colwise", "rowwise"):
            layer = pattern.rpartition("*.")[2]
            raise UnsupportedPlanError(f"rlexp cannot split its {layer} across ranks")
        for name, _ in decoder.named_modules():
            if re.sub(r"\.\d+\.", ".*.", name) == pattern:
                parent, _, child = name.rpartition(".")
                blocks[decoder.get_submodule(parent)][child] = style
    return blocks


def _cut_block(
    block: nn.Module, styles: dict[str, str], config: Any, group: Group
) -> dict[Tensor, Shard]:
    shards: dict[Tensor, Shard] = {}
    heads = None
    if "Attention" in type(block).__name__:
        heads = head_share(config, group.rank, group.size)
        block.head_padding = heads.padding  # type: ignore[assignment]

    for name, child in block.named_children():
        if name not in styles:
            for parameter in child.parameters():
                shards[parameter] = _summed_whole(parameter, group)
            for layer in child.modules():
                if isinstance(layer, ParallelLinear):
                    layer.output_group = group
            continue
        dim = 0 if styles[name] == "colwise" else 1
        if not isinstance(child, ParallelLinear):
            raise UnsupportedPlanError(f"its {name} is not a plain linear layer")
        cut = Cut.even(child.weight.shape[dim], group.rank, group.size)
        if heads:
            cut = heads.key_value if name in ("k_proj", "v_proj") else heads.query
        shards |= (_cut_outputs if dim == 0 else _cut_inputs)(child, cut, group)
    block.register_forward_pre_hook(partial(_fan_out_input, group), with_kwargs=True)
    return shards


def _cut_outputs(layer: ParallelLinear, cut: Cut, group: Group) -> dict[Tensor, Shard]:
    """Makes a layer column-parallel. LoRA's B is cut alike, so ranks share A's gradient."""
    layer.output_group = group
    shards: dict[Tensor, Shard] = {p: _cut(p, 0, cut) for p in layer.parameters(recurse=False)}
    if layer.lora_scale is not None:
        shards |= _cut_outputs(layer.lora_B, cut, group)
        shards[layer.lora_A.weight] = _summed_whole(layer.lora_A.weight, group)
    return shards


def _cut_inputs(layer: ParallelLinear, cut: Cut, group: Group) -> dict[Tensor, Shard]:
    """Makes a layer row-parallel. LoRA's A is cut alike, and each rank has B's whole gradient."""
    layer.input_group = group
    shards: dict[Tensor, Shard] = {layer.weight: _cut(layer.weight, 1, cut)}
    if layer.lora_scale is not None:
        shards |= _cut_inputs(layer.lora_A, cut, group)
    return shards


def _summed_whole(parameter: Tensor, group: Group) -> Shard:
    return replace(Shard.whole(parameter.shape, owned=group.rank == 0), partial=True)


def _cut_vocabulary(embedding: Any, head: Any, group: Group) -> dict[Tensor, Shard]:
    cut = Cut.even(embedding.weight.shape[0], group.rank, group.size)
    padding = embedding.padding_idx
    embedding.padding_idx = padding - cut.held.start if padding in cut.held else None
    embedding.forward = partial(_embed, embedding.forward, cut.held, group)
    head.output_group = group
    # A tied weight appears twice here, and is cut once.
    return {p: _cut(p, 0, cut) for p in dict.fromkeys([embedding.weight, *head.parameters()])}


def _cut(parameter: Tensor, dim: int, cut: Cut) -> Shard:
    """Cuts a parameter's data in place, so that a tied weight stays tied."""
    shard = Shard.cut(parameter.shape, dim, cut.in_rows(parameter.shape[dim]))
    parameter.data = shard.held_part(parameter.data).clone(memory_format=torch.contiguous_format)
    return shard


def _fan_out_input(
    group: Group, _block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (fan_out(args[0], group), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": fan_out(kwargs["hidden_states"], group)}


def _embed(lookup: Callable[[Tensor], Tensor], held: range, group: Group, ids: Tensor) -> Tensor:
    """Embeds this rank's ids and sums over ranks. `lookup` may scale, as Gemma's does."""
    here = (ids >= held.start) & (ids < held.stop)
    return sum_parts(lookup((ids - held.start) * here) * here[..., None], group)
