"""How tensor parallelism cuts each kind of block: attention, feed-forward and recurrent.

A block is known by the names that transformers gives its parts, so no model is listed. These are
only proposals. The probe tries each on a miniature, and a block that comes out wrong stays whole.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from rlexp.parallel.cuts import Cut, HeadShare

_BY_QUERY_HEAD = ("q_proj", "q_b_proj", "kv_b_proj", "query_key_value", "gate_proj", "g_proj")
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "dense")
_FEED_FORWARD_OUTPUTS = ("down_proj", "w2", "fc2", "dense_4h_to_h", "c_proj", "output_linear")


@dataclass(frozen=True)
class BlockCut:
    """One rank's part of a block. What it does not name stays whole, and sees only that part."""

    output: str  # the row-parallel layer
    inner: Cut  # of that layer's inputs
    # The layers and parameters that are cut along dimension 0. A fused one has several parts.
    parts: dict[str, list[Cut]]
    norms: dict[str, Cut] = field(default_factory=dict)  # those that span several ranks' features
    sizes: dict[str, Any] = field(default_factory=dict)  # attributes that count what is cut
    heads: HeadShare | None = None  # of attention


def cut_of(block: nn.Module, rank: int, ranks: int) -> BlockCut | None:
    """Returns None for a block of no known kind, or with fewer units than there are ranks."""
    kind = _kind_of(block)
    return kind(block, rank, ranks) if kind else None


def _kind_of(block: nn.Module) -> Callable[[Any, int, int], BlockCut | None] | None:
    if _linear_among(block, ("out_proj",)):
        if hasattr(block, "conv1d") and hasattr(block, "num_k_heads"):
            return _delta_net
        if hasattr(block, "conv1d") and hasattr(block, "n_groups"):
            return _mamba2
        if hasattr(block, "conv") and hasattr(block, "in_proj"):
            return _short_convolution
    if "Attention" in type(block).__name__ and _linear_among(block, _ATTENTION_OUTPUTS):
        return _attention
    return _feed_forward if _linear_among(block, _FEED_FORWARD_OUTPUTS) else None


def _attention(block: Any, rank: int, ranks: int) -> BlockCut | None:
    """Cuts by whole heads, unevenly if need be."""
    output = _linear_among(block, _ATTENTION_OUTPUTS)
    names = ("v_head_dim", "head_dim", "head_size")
    width = next((getattr(block, name) for name in names if hasattr(block, name)), None)
    if not width or (count := getattr(block, output).in_features // width) < ranks:
        return None
    heads = HeadShare.of(count, count // getattr(block, "num_key_value_groups", 1), rank, ranks)
    query, key = heads.query, heads.key_value
    parts, norms = {"sinks": [query]}, {}
    for name, child in block.named_children():
        own = key if name.startswith(("k_", "v_")) else query
        if isinstance(child, nn.Linear) and name in (*_BY_QUERY_HEAD, "k_proj", "v_proj"):
            parts[name] = [own.in_rows(child.out_features)]
        elif name == "qkv_proj":
            parts[name] = [each.times(width) for each in (query, key, key)]
        elif (shape := _norm_shape(child)) == (own.total, width):
            parts[name] = [own]
        elif shape == (own.total * width,) and own.total > 1 and "_a_" not in name:
            norms[name] = own.times(width)
    sizes = dict.fromkeys(("num_heads", "num_attention_heads"), len(query.held))
    sizes["num_key_value_heads"] = len(key.held)
    return BlockCut(output, query.times(width), parts, norms, sizes, heads)


def _feed_forward(block: Any, rank: int, ranks: int) -> BlockCut | None:
    output = _linear_among(block, _FEED_FORWARD_OUTPUTS)
    if (width := getattr(block, output).in_features) < ranks:
        return None
    cut, parts, norms = Cut.even(width, rank, ranks), {}, {}
    for name, child in block.named_children():
        if isinstance(child, nn.Linear) and name != output:
            parts[name] = [cut] * (child.out_features // width)  # two where gate and up are fused
        elif _norm_shape(child) == (width,):
            norms[name] = cut
    return BlockCut(output, cut, parts, norms) if parts and all(parts.values()) else None


def _delta_net(block: Any, rank: int, ranks: int) -> BlockCut | None:
    """Cuts by key heads, each with the value heads that read it."""
    if block.num_k_heads < ranks:
        return None
    cut = Cut.even(block.num_k_heads, rank, ranks)
    heads, keys, values = map(cut.in_rows, (block.num_v_heads, block.key_dim, block.value_dim))
    parts = {
        name: [cut.in_rows(child.out_features)]
        for name, child in block.named_children()
        if name.startswith("in_proj")
    }
    parts |= {name: [keys, keys, values] for name in ("in_proj_qkv", "conv1d")}
    parts |= {"A_log": [heads], "dt_bias": [heads]}
    sizes = {"num_k_heads": cut, "num_v_heads": heads, "key_dim": keys, "value_dim": values}
    return BlockCut("out_proj", values, parts, sizes={n: len(c.held) for n, c in sizes.items()})


def _mamba2(block: Any, rank: int, ranks: int) -> BlockCut | None:
    """Cuts by groups of heads or, with too few of those, by heads that share their group's B, C."""
    count, groups = block.num_heads, block.n_groups
    shares = [HeadShare.of(count, groups, each, ranks) for each in range(ranks)]
    if groups >= ranks:
        group = Cut.even(groups, rank, ranks)
        heads = group.in_rows(count)
    elif count >= ranks and all(each.padding == (0, 0) for each in shares):
        heads, group = shares[rank].query, shares[rank].key_value
    else:
        return None
    inner, state = heads.times(block.head_dim), group.times(block.ssm_state_size)
    parts = {"in_proj": [inner, inner, state, state, heads], "conv1d": [inner, state, state]}
    parts |= {name: [heads] for name in ("A_log", "dt_bias", "D")}
    sizes = {
        "num_heads": len(heads.held),
        "n_groups": len(group.held),
        "intermediate_size": len(inner.held),
        "conv_dim": len(inner.held) + 2 * len(state.held),
    }
    return BlockCut("out_proj", inner, parts, {"norm": inner}, sizes)


def _short_convolution(block: Any, rank: int, ranks: int) -> BlockCut | None:
    cut = Cut.even(block.out_proj.in_features, rank, ranks)
    return BlockCut("out_proj", cut, {"in_proj": [cut] * 3, "conv": [cut]})


def _linear_among(block: nn.Module, names: tuple[str, ...]) -> str:
    return next((name for name in names if isinstance(getattr(block, name, None), nn.Linear)), "")


def _norm_shape(module: nn.Module) -> tuple[int, ...] | None:
    weight = getattr(module, "weight", None)
    return tuple(weight.shape) if "Norm" in type(module).__name__ and weight is not None else None
