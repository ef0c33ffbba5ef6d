"""What vLLM can and cannot take, as far as it is known without importing it."""

from collections.abc import Mapping
from typing import Any, NoReturn

from rlexp.config.schema import VllmConfig
from rlexp.errors import UsageError
from rlexp.types import Distribution

# vLLM always ties these model types' heads. Any other such model is caught when vLLM starts.
ALWAYS_TIED = ("gemma", "gemma2")
_NO_KEYS = {"linear_attention", "conv", "mamba", "moe", "mlp"}  # among `layer_types`
_VOCABULARY_PADDING = 64
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def takes_tp_size(config: Any, size: int) -> bool:
    """Says whether vLLM can use this tp size. It must split or replicate everything evenly."""
    return all(_splits(layer, size) for layer in layer_configs(config))


def _splits(text: Any, size: int) -> bool:
    heads, kv_heads = _heads(text)
    padded = text.vocab_size + -text.vocab_size % _VOCABULARY_PADDING
    widths = (getattr(text, key, None) for key in ("intermediate_size", "moe_intermediate_size"))
    even = [heads, padded, *(width for width in widths if isinstance(width, int))]
    return not any(n % size for n in even) and not (kv_heads % size and size % kv_heads)


def with_engine_args(options: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Lays the user's arguments over rlexp's at every depth, so that one key drops no other."""
    merged = dict(options)
    for key, value in chosen.items():
        if key == "compilation_config" and isinstance(value, int):  # vLLM reads it as the mode.
            value = {"mode": value}
        if isinstance(own := options.get(key), Mapping):
            if not isinstance(value, Mapping | None):
                raise UsageError(f"In backend.engine_args, {key} must be a mapping, not {value!r}.")
            value = with_engine_args(own, value or {})
        merged[key] = value
    return merged


def sampling_arguments(distribution: Distribution, *, masked: bool) -> dict[str, Any]:
    """Returns vLLM's sampling parameters for a distribution.

    With its sampling mask on, vLLM takes only a temperature and a top-k above zero.
    """
    if masked and distribution.temperature == 0:
        return {"temperature": 1, "top_p": 1, "top_k": 1}
    top_k = distribution.top_k or 0
    if masked and not top_k:
        raise UsageError(
            "vLLM's sampling mask needs a top-k. Set sampling.top_k, or "
            "backend.engine_args='{return_sampling_mask:false}'."
        )
    return {"temperature": distribution.temperature, "top_p": distribution.top_p, "top_k": top_k}


def merges_adapter(backend: VllmConfig, dtype: str) -> bool:
    """Says whether vLLM gets merged weights, in place of the adapter.

    Merging is exact in float32, which vLLM's LoRA kernels for CUDA do not take. In bfloat16 it
    would round much of the update away.
    """
    return dtype == "float32" if backend.merge_adapter is None else backend.merge_adapter


def lora_slot_rank(rank: int) -> int:
    """Returns the smallest of vLLM's buffer sizes that holds an adapter of this rank."""
    if rank > _LORA_RANKS[-1]:
        raise UsageError(
            f"vLLM takes adapters up to rank {_LORA_RANKS[-1]}, and this one has {rank}. Lower "
            "adapter.rank, or set backend.merge_adapter=true."
        )
    return next(size for size in _LORA_RANKS if size >= rank)


def kv_values_per_token(config: Any, tp_size: int) -> int:
    """Returns one rank's KV-cache elements per token. Multiply by the dtype's size for bytes."""
    layers = layer_configs(config)
    kinds = getattr(layers[0], "layer_types", None) or [""] * len(layers)
    attending = (each for each, kind in zip(layers, kinds, strict=False) if kind not in _NO_KEYS)
    return max(1, sum(_kv_elements(layer, tp_size) for layer in attending))


def layer_configs(config: Any) -> list[Any]:
    """Returns each layer's settings. Where they differ, as in Gemma 4, the model's own raise."""
    text = config.get_text_config()
    return list(text.per_layer_config) if hasattr(text, "num_hidden_layers") else [text]


def _kv_elements(layer: Any, tp_size: int) -> int:
    heads, kv_heads = _heads(layer)
    if getattr(layer, "kv_lora_rank", None):  # transformers expands latent attention for each head.
        width = layer.qk_nope_head_dim + layer.qk_rope_head_dim + layer.v_head_dim
        return -(-heads // tp_size) * width
    width = getattr(layer, "head_dim", None) or getattr(layer, "hidden_size", 1) // heads
    return 2 * -(-kv_heads // tp_size) * width


def _heads(text: Any) -> tuple[int, int]:
    heads = getattr(text, "num_attention_heads", 1)
    return heads, getattr(text, "num_key_value_heads", None) or heads


def refuse_untied(name: str, config: Any) -> NoReturn:
    raise UsageError(
        f"vLLM cannot run {name} ({config.model_type}) with an untied head: its version of that "
        "model has no head of its own. Use backend=torch, or model.tie_word_embeddings=true."
    )
