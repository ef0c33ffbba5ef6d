"""Tensor parallelism: cuts a transformers model in place, a block at a time.

A block's input is whole on every rank, and its output is summed over them. So a block that cannot
be cut can simply stay whole.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Conv1D, PreTrainedModel

from rlexp.parallel.blocks import BlockCut, cut_of
from rlexp.parallel.collectives import fan_out, sum_parts
from rlexp.parallel.cuts import Cut, HeadShare
from rlexp.parallel.experts import is_experts
from rlexp.parallel.groups import Group
from rlexp.parallel.linear import ParallelLinear, input_cuts
from rlexp.parallel.sharding import Shard
from rlexp.parallel.stages import layers_of

VOCABULARY = "vocabulary"  # the kind of the embedding and the head; a block's is its class's name


def apply_tp(model: PreTrainedModel, group: Group, whole: Collection[str]) -> dict[Tensor, Shard]:
    """Shards all but the `whole` kinds, and leaves the experts to their own module.

    Returns a Shard for each parameter that is cut or needs a gradient sum.
    """
    shards: dict[Tensor, Shard] = {}
    if group.size == 1:
        return shards
    for block in list(blocks_of(model)):
        if type(block).__name__ not in whole and (cut := cut_of(block, group.rank, group.size)):
            shards |= _cut_block(block, cut, group)
    if VOCABULARY not in whole:
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        shards |= _cut_vocabulary(*ends, group)
    return shards


def block_kinds(model: PreTrainedModel, ranks: int) -> dict[str, bool]:
    """Says for each kind of block in a model whether a cut over so many ranks is known."""
    kinds = {VOCABULARY: True}
    return kinds | {
        type(block).__name__: bool(cut_of(block, 0, ranks)) for block in blocks_of(model)
    }


def head_share(config: Any, rank: int, ranks: int) -> HeadShare:
    kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return HeadShare.of(config.num_attention_heads, kv_heads, rank, ranks)


def blocks_of(model: PreTrainedModel) -> Iterator[nn.Module]:
    """Yields the blocks in the layers: the modules that hold several linear layers."""
    waiting = [block for layer in layers_of(model.get_decoder()) for block in layer.children()]
    while waiting:
        block = waiting.pop()
        linears = [each for each in block.children() if isinstance(each, nn.Linear | Conv1D)]
        if isinstance(block, nn.Linear | Conv1D) or is_experts(block):
            continue
        if len(linears) > 1 and not any(map(is_experts, block.children())):
            yield block
        else:
            waiting += block.children()


def _cut_block(block: Any, cut: BlockCut, group: Group) -> dict[Tensor, Shard]:
    shards = _cut_inputs(getattr(block, cut.output), cut.inner, group)
    for name, part in (*block.named_children(), *block.named_parameters(recurse=False)):
        parameters = [part] if isinstance(part, Tensor) else list(part.parameters())
        if name in cut.parts and isinstance(part, ParallelLinear):
            shards |= _cut_outputs(part, cut.parts[name], group)
        elif name in cut.parts:
            shards |= {each: _cut(each, 0, *cut.parts[name]) for each in parameters}
        elif name != cut.output:
            shards |= {each: _summed_whole(each, group) for each in parameters}
            for layer in () if isinstance(part, Tensor) else part.modules():
                if isinstance(layer, ParallelLinear):
                    layer.output_group = group
        if name in cut.norms:
            part.register_forward_pre_hook(partial(_gather_features, cut.norms[name], group))
            part.register_forward_hook(partial(_own_features, cut.norms[name]))
    vars(block).update({name: size for name, size in cut.sizes.items() if name in vars(block)})
    if cut.heads:
        block.head_share = cut.heads
    if cut.heads and hasattr(block, "config"):  # Some read their count of heads from there.
        block.config = copy.copy(block.config)
        vars(block.config).update(cut.sizes)
    on_block_input(block, partial(fan_out, group=group))
    return shards


def _cut_outputs(layer: ParallelLinear, parts: list[Cut], group: Group) -> dict[Tensor, Shard]:
    """Makes a layer column-parallel. LoRA's B is cut alike, so ranks share A's gradient."""
    layer.output_group = group
    shards: dict[Tensor, Shard] = {p: _cut(p, 0, *parts) for p in layer.parameters(recurse=False)}
    if layer.lora_scale is not None:
        shards |= _cut_outputs(layer.lora_B, parts, group)
        shards[layer.lora_A.weight] = _summed_whole(layer.lora_A.weight, group)
    return shards


def _cut_inputs(layer: ParallelLinear, cut: Cut, group: Group) -> dict[Tensor, Shard]:
    """Makes a layer row-parallel. LoRA's A is cut alike, and each rank has B's whole gradient."""
    layer.input_group = group
    cuts = {getattr(layer, name): own for name, own in input_cuts(layer, "weight", cut).items()}
    shards = {parameter: _cut(parameter, 1, own) for parameter, own in cuts.items()}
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


def _cut(parameter: Tensor, dim: int, *parts: Cut) -> Shard:
    return keep_part(parameter, Shard.cut(parameter.shape, dim, *parts))


def keep_part(parameter: Tensor, shard: Shard) -> Shard:
    """Cuts a parameter's data in place, so that a tied weight stays tied."""
    if (shape := tuple(map(len, shard.held))) != parameter.shape:
        part = parameter.new_empty(shape) if parameter.is_meta else shard.held_part(parameter.data)
        parameter.data = part.clone(memory_format=torch.contiguous_format)
    return shard


def on_block_input(block: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    block.register_forward_pre_hook(partial(_with_changed_input, change), with_kwargs=True)


def _with_changed_input(
    change: Callable[[Tensor], Tensor],
    _block: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (change(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": change(kwargs["hidden_states"])}


def _gather_features(
    cut: Cut, group: Group, _norm: nn.Module, args: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """Gives a norm the features of all ranks, so that its own formula can stay as it is."""
    skipped, around = cut.owned.start - cut.held.start, (cut.owned.start, cut.total - cut.held.stop)
    placed = (F.pad(part[..., skipped:], around) for part in args)
    return tuple(fan_out(sum_parts(part, group), group) for part in placed)


def _own_features(cut: Cut, _norm: nn.Module, _args: Any, output: Tensor) -> Tensor:
    return output[..., cut.held.start : cut.held.stop].contiguous()


def _embed(lookup: Callable[[Tensor], Tensor], held: range, group: Group, ids: Tensor) -> Tensor:
    """Embeds this rank's ids and sums over ranks. `lookup` may scale, as Gemma's does."""
    here = (ids >= held.start) & (ids < held.stop)
    return sum_parts(lookup((ids - held.start) * here) * here[..., None], group)
