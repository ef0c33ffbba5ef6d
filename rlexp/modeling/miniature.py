"""A tiny random model with the structure of a real one: the same heads and kinds of layer."""

import copy
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from rlexp.modeling.source import build_model

_VOCAB_SIZE = 101
_HEAD_DIM = 16

# Upper limits by config key. Windows are short enough for a short sequence to cross them.
_LIMITS = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), _VOCAB_SIZE),
    **dict.fromkeys(("head_dim", "global_head_dim", "v_head_dim"), _HEAD_DIM),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "moe_intermediate_size"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim"), _HEAD_DIM // 2),
    **dict.fromkeys(("sliding_window", "window_size", "attention_chunk_size"), 4),
    **dict.fromkeys(("floor_scale", "index_topk", "keep_window_size"), 4),
}
_FEED_FORWARD_KEYS = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
_MIN_LAYERS = 6
_MAX_PARAMETERS = 400_000_000


class TooLargeError(Exception):
    """The config has sizes that could not be shrunk."""


def miniature(config: PreTrainedConfig, *, trust_remote_code: bool = False) -> PreTrainedModel:
    config = copy.deepcopy(config)
    _narrow(config.get_text_config())
    _shorten(config.get_text_config())
    for name in config.sub_configs:  # an image or audio tower, which text never reaches
        tower = getattr(config, name, None)
        if tower is not config.get_text_config() and hasattr(tower, "num_hidden_layers"):
            tower.num_hidden_layers = 1  # type: ignore[union-attr]

    def build() -> PreTrainedModel:
        return build_model(config, trust_remote_code=trust_remote_code)

    with torch.device("meta"):
        if (size := build().num_parameters()) > _MAX_PARAMETERS:
            raise TooLargeError(f"shrunk, it still has {size:,} parameters")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = build()
        # Stock initial values are so small, or so regular, that they would hide a wrong layer.
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def _narrow(text: Any) -> None:
    heads = getattr(text, "num_attention_heads", None) or 4
    limits = _LIMITS | {"hidden_size": heads * _HEAD_DIM, "word_embed_proj_dim": heads * _HEAD_DIM}
    # Every rank needs at least one row of each feed-forward layer.
    limits = {key: 4 * heads for key in vars(text) if key.endswith(_FEED_FORWARD_KEYS)} | limits
    for key, limit in limits.items():
        value = vars(text).get(text.attribute_map.get(key, key))
        if isinstance(value, int) and value > limit:
            setattr(text, key, limit)
    if "qk_head_dim" in vars(text):
        text.qk_head_dim = text.qk_nope_head_dim + text.qk_rope_head_dim
        text.head_dim = text.qk_rope_head_dim
    for key in ("pad_token_id", "bos_token_id", "eos_token_id"):
        if getattr(text, key, None) is not None:
            setattr(text, key, 0)
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # its factors are listed per dimension
        rope["rope_type"] = "default"


def _shorten(text: Any) -> None:
    """Keeps the first layers, up to where each per-layer setting has shown all its values."""
    depth, lists = _per_layer(text)
    needed = max([_MIN_LAYERS, *(v.index(kind) + 1 for v in lists.values() for kind in v)])
    # Without a list of layer types, a hybrid's pattern follows from rules that are not known here.
    if needed < depth and ("layer_types" in lists or not _has_layer_rules(text)):
        keep_layers(text, needed)


def keep_layers(text: Any, count: int) -> None:
    vars(text).update({key: values[:count] for key, values in _per_layer(text)[1].items()})
    text.num_hidden_layers = count


def _per_layer(text: Any) -> tuple[int, dict[str, list[Any]]]:
    """Returns the number of layers, and the settings that have a value for each layer."""
    depth = vars(text).get(text.attribute_map.get("num_hidden_layers", "num_hidden_layers"), 0)
    return depth, {k: v for k, v in vars(text).items() if isinstance(v, list) and len(v) == depth}


def _has_layer_rules(text: Any) -> bool:
    words = ("period", "pattern", "indices", "idxs", "interval", "block_type")
    return any(word in key for key in vars(text) for word in words)
