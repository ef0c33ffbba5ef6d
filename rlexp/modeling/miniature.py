"""A tiny random model with the structure of a real one: the same heads and kinds of layer."""

import copy
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from rlexp.modeling.routing import TOP_K_KEYS
from rlexp.modeling.source import build_model

_VOCAB_SIZE = 101
_SPECIAL_IDS = 16  # A multimodal model's come first.
_SPECIAL_ID = re.compile(r"(?!pad|bos|eos)\w+_token_(id|index)")
_HEAD_DIM = 16

# Upper limits by how a config's key ends; the first that fits counts. Windows are short enough for
# a short sequence to cross them.
_LIMITS = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), _VOCAB_SIZE),
    **dict.fromkeys(("rope_head_dim", "nope_head_dim", "rotary_dim"), _HEAD_DIM // 2),
    **dict.fromkeys(("key_head_dim", "value_head_dim", "linear_head_dim", "mamba_head_dim"), 8),
    **dict.fromkeys(("head_dim", "lora_rank"), _HEAD_DIM),
    **dict.fromkeys(("sliding_window", "window_size", "attention_chunk_size"), 4),
    **dict.fromkeys(("floor_scale", "index_topk", "zero_expert_num"), 4),
    **dict.fromkeys(("state_size", "d_state", "hidden_size_per_layer_input"), 8),
    **dict.fromkeys(("chunk_size", "block_size"), 16),
}
_FEED_FORWARD_KEYS = ("intermediate_size", "intermediate_size_mlp", "n_inner", "ffn_dim")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
_DEPTH_KEYS = ("num_hidden_layers", "depth", "num_blocks")
_MIN_LAYERS = 6
_MOST_KINDS = 8  # A list with more values numbers the layers, and says nothing of their kind.
_MAX_PARAMETERS = 400_000_000


class TooLargeError(Exception):
    """The config has sizes that could not be shrunk."""


def miniature(config: PreTrainedConfig, *, trust_remote_code: bool = False) -> PreTrainedModel:
    config = copy.deepcopy(config)
    _narrow(config.get_text_config())
    _shorten(config.get_text_config())
    for name in config.sub_configs:  # for pictures or for sound
        if (tower := getattr(config, name, None)) not in (None, config.get_text_config()):
            _shrink_tower(vars(tower), config.get_text_config(), sees=name == "vision_config")
    if config.get_text_config() is not config:
        keys = [key for key in vars(config) if _SPECIAL_ID.fullmatch(key)]
        vars(config).update(zip(keys, range(1, _SPECIAL_IDS), strict=False))
        _limit(vars(config), {"vocab_size": _VOCAB_SIZE})

    def build() -> PreTrainedModel:
        return build_model(config, trust_remote_code=trust_remote_code)

    with torch.device("meta"):
        if (size := build().num_parameters()) > _MAX_PARAMETERS:
            raise TooLargeError(f"shrunk, it still has {size:,} parameters")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = build()
        # Stock initial values are so small, or so regular, that they would hide a wrong layer.
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # A state that is soon forgotten would hide a leak.
                parameter.normal_(-2, 0.5)
            elif parameter.ndim > 1:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    for module in model.modules():
        if vars(module).get("scaling") == 1:  # Unscaled scores of random weights magnify rounding.
            vars(module)["scaling"] = _HEAD_DIM**-0.5
    return model.eval()


def _shrink_tower(tower: dict[str, Any], text: Any, *, sees: bool) -> None:
    """Keeps a tower's patches as they are, so that the model's own processor still fits it."""
    taps = tower.get("deepstack_visual_indexes") or ()  # layers whose output the text model gets
    tower |= dict.fromkeys(tower.keys() & _DEPTH_KEYS, max(len(taps), 2 if sees else 1))
    tower |= {"deepstack_visual_indexes": list(range(len(taps)))} if taps else {}
    _limit(tower, dict.fromkeys((*_FEED_FORWARD_KEYS, "mlp_dim"), _HEAD_DIM))
    if sees:  # Where it has an embed_dim, its hidden_size is that of its output.
        inner = ("embed_dim" if "embed_dim" in tower else "hidden_size", "head_dim")
        sizes = dict.fromkeys(("hidden_size", "out_hidden_size"), getattr(text, "hidden_size", 1))
        sizes |= dict.fromkeys(inner, _HEAD_DIM)
        sizes |= dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 1)
        tower |= {key: size for key, size in sizes.items() if key in tower}


def _narrow(text: Any) -> None:
    heads, settings = getattr(text, "num_attention_heads", None) or 4, vars(text)
    # Every rank needs at least one row of each feed-forward layer.
    limits = _LIMITS | dict.fromkeys((*_FEED_FORWARD_KEYS, "ffn_hidden_size"), max(heads, 24))
    limits |= dict.fromkeys(_EXPERT_KEYS, _few_experts(settings))
    head_dim = _head_dim(text)
    width = text.attribute_map.get("hidden_size", "hidden_size")
    # Where the heads' size does not follow from the width, the width can shrink further.
    is_free = settings.get("head_dim") and settings["head_dim"] * heads != settings.get(width)
    hidden = heads * (4 if is_free and heads >= 16 else _HEAD_DIM)
    limits |= dict.fromkeys((width, "word_embed_proj_dim"), hidden)
    for each in (settings, *_overrides(text).values()):
        _limit(each, limits)
    if "mamba_d_head" in settings and not settings.get("mamba_d_ssm"):  # The heads fill its width.
        inner = settings["mamba_expand"] * settings[width]
        text.mamba_n_heads = math.gcd(text.mamba_n_heads, inner)
        text.mamba_d_head = inner // text.mamba_n_heads
    if {"expand", "num_heads", "head_dim"} <= settings.keys():  # So do those of a pure Mamba 2.
        settings[width] = text.num_heads * text.head_dim // text.expand
    if "qk_head_dim" in vars(text):
        text.qk_head_dim = text.qk_nope_head_dim + text.qk_rope_head_dim
        text.head_dim = text.qk_rope_head_dim
    for key in ("pad_token_id", "bos_token_id", "eos_token_id"):
        if getattr(text, key, None) is not None:
            setattr(text, key, 0)
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # its factors are listed per dimension
        rope["rope_type"] = "default"
    if sections := rope.get("mrope_section"):  # The axes of position share out a head's dimensions.
        ends = np.cumsum([0, *sections]) * _head_dim(text) // head_dim
        rope["mrope_section"] = np.diff(ends).tolist()


def _head_dim(text: Any) -> int:
    heads = getattr(text, "num_attention_heads", None) or 1
    return vars(text).get("head_dim") or getattr(text, "hidden_size", heads) // heads


def _limit(settings: dict[str, Any], limits: dict[str, int]) -> None:
    for key, value in settings.items():
        if limit := next((most for end, most in limits.items() if key.endswith(end)), None):
            if isinstance(value, int):
                settings[key] = min(value, limit)
            elif isinstance(value, list):
                settings[key] = [
                    min(each, limit) if isinstance(each, int) else each for each in value
                ]


def _few_experts(settings: dict[str, Any]) -> int:
    """Returns a count of experts that leaves a choice, also within the groups that are chosen."""
    top_k = max(n for n in map((settings | {"top_k": 8}).get, TOP_K_KEYS) if isinstance(n, int))
    groups, chosen = (settings.get(key) or 1 for key in ("n_group", "topk_group"))
    return groups * 2 * -(-top_k // chosen)


def _shorten(text: Any) -> None:
    """Keeps the first layers, up to where each per-layer setting has shown all its values."""
    depth, lists = _per_layer(text)
    kinds = [values for values in lists.values() if len(set(map(repr, values))) <= _MOST_KINDS]
    needed = max([_MIN_LAYERS, *(values.index(kind) + 1 for values in kinds for kind in values)])
    if shared := vars(text).get("num_kv_shared_layers"):
        if 2 * needed < depth:  # Each kind of layer comes once with keys of its own, once without.
            _select_layers(text, [*range(needed)] * 2)
            text.num_kv_shared_layers = min(shared, needed)
    # Without a list of layer types, a hybrid's pattern follows from rules that are not known here.
    elif needed < depth and ("layer_types" in lists or not _has_layer_rules(text)):
        keep_layers(text, needed)


def text_ids(module: PreTrainedModel) -> range:
    """Returns the ids that a miniature reads as plain text."""
    is_multimodal = module.config.get_text_config() is not module.config
    return range(_SPECIAL_IDS if is_multimodal else 1, module.get_input_embeddings().num_embeddings)


def unnumbered(name: str) -> str:
    """Returns a name in a form that is the same in a model and in its miniature."""
    return re.sub(r"\.\d+\b", ".*", name)


def keep_layers(text: Any, count: int) -> None:
    if shared := vars(text).get("num_kv_shared_layers"):
        text.num_kv_shared_layers = max(0, shared - text.num_hidden_layers + count)
    _select_layers(text, range(count))


def _select_layers(text: Any, layers: Sequence[int]) -> None:
    lists, overrides = _per_layer(text)[1], _overrides(text)
    vars(text).update({key: [values[n] for n in layers] for key, values in lists.items()})
    selected = {place: dict(overrides[n]) for place, n in enumerate(layers) if n in overrides}
    overrides.clear()
    overrides |= selected
    text.num_hidden_layers = len(layers)


def _overrides(text: Any) -> dict[int, dict[str, Any]]:
    """Returns the settings that some layers have of their own, as Gemma 4's wider heads."""
    return text._heterogeneity_spec.per_layer_overrides if text.is_heterogeneous else {}


def _per_layer(text: Any) -> tuple[int, dict[str, list[Any]]]:
    """Returns the number of layers, and the settings that have a value for each layer."""
    depth = vars(text).get(text.attribute_map.get("num_hidden_layers", "num_hidden_layers"), 0)
    return depth, {k: v for k, v in vars(text).items() if isinstance(v, list) and len(v) == depth}


def _has_layer_rules(text: Any) -> bool:
    words = ("period", "pattern", "indices", "idxs", "interval", "block_type")
    return any(word in key for key in vars(text) for word in words)
