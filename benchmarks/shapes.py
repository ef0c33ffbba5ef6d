"""Models of real shapes with random weights, for where nothing can be downloaded."""

import json
import random
from pathlib import Path
from typing import Any

import torch
from tokenizers.pre_tokenizers import ByteLevel
from tokenizers.trainers import BpeTrainer
from transformers import AutoConfig, PreTrainedConfig, Qwen2Tokenizer

from benchmarks.workloads import prose
from rlexp.modeling.source import auto_class

_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)


def _hybrid(layers: int, key_heads: int, value_heads: int, width: int) -> dict[str, Any]:
    """Returns Qwen3.5's settings, with three layers of Gated DeltaNet to one of attention."""
    return {
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), width),
    }


def _experts(count: int, top_k: int, width: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": width}


_ROWS_AND_COLUMNS = {
    "head_dim": 32,
    "initializer_range": 0.1,
    "rope_parameters": {
        "rope_type": "default",
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2}
_TOWER |= {"out_hidden_size": 64, "num_position_embeddings": 64, "deepstack_visual_indexes": [0]}
_PICTURE_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
_SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "tiny": ("qwen3", (64, 128, 2, 4, 2, 2048, True), {"head_dim": 32, "initializer_range": 0.1}),
    "tiny experts": ("mixtral", (64, 128, 2, 4, 2, 2048, False), {"num_local_experts": 4}),
    "tiny hybrid": ("qwen3_5_text", (64, 128, 4, 4, 2, 2048, False), _hybrid(4, 2, 4, 32)),
    "tiny pictures": ("qwen3_vl_text", (64, 128, 2, 4, 2, 2048, False), _ROWS_AND_COLUMNS),
    "hybrid_77m": (
        "qwen3_5_text",
        (576, 1536, 12, 6, 2, 49152, True),
        _hybrid(12, 8, 8, 64) | {"head_dim": 96},
    ),
    "experts_166m": ("qwen3_moe", (576, 1536, 12, 9, 3, 49152, True), _experts(32, 4, 192)),
    "Qwen3.5-9B": (
        "qwen3_5_text",
        (4096, 12288, 32, 16, 4, 248320, False),
        _hybrid(32, 16, 32, 128),
    ),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        (2048, 6144, 48, 32, 4, 151936, False),
        _experts(128, 8, 768) | {"head_dim": 128},
    ),
    "14M": ("llama", (192, 512, 12, 3, 1, 49152, True), {}),
    "135M": ("llama", (576, 1536, 30, 9, 3, 49152, True), {}),  # SmolLM2
    "1.5B": ("qwen2", (1536, 8960, 28, 12, 2, 151936, True), {}),  # Qwen2.5
    "7B": ("qwen2", (3584, 18944, 28, 28, 4, 152064, False), {}),  # Qwen2.5
    "gemma-3-1b": (
        "gemma3_text",
        (1152, 6912, 26, 4, 1, 262144, True),
        {"head_dim": 256, "sliding_window": 512},
    ),
}
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_SPECIALS = ["<end>", "<user>", "<assistant>", "<system>"]


def config_of(shape: str) -> PreTrainedConfig:
    family, sizes, more = _SHAPES[shape]
    ids = {"eos_token_id": 0, "pad_token_id": 0, "bos_token_id": None}
    settings = dict(zip(_KEYS, sizes, strict=True)) | ids | more
    return AutoConfig.for_model(family, max_position_embeddings=32768, **settings)


def save_model(shape: str, folder: Path) -> None:
    config = config_of(shape)
    save_tokenizer(config, folder)
    if config.model_type == "qwen3_vl_text":
        config = _with_tower(config, folder)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        auto_class(config).from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def _with_tower(text: PreTrainedConfig, folder: Path) -> PreTrainedConfig:
    """Returns Qwen3-VL's whole config, and writes its tokens and its processor into the folder."""
    tokenizer, tokens = Qwen2Tokenizer.from_pretrained(folder), list(_PICTURE_TOKENS.values())
    tokenizer.add_tokens(tokens, special_tokens=True)
    parts = (
        "{% for part in ([{'text': m.content}] if m.content is string else m.content) %}"
        f"{{{{ part.text | default('{''.join(tokens[:3])}') }}}}{{% endfor %}}"
    )
    tokenizer.chat_template = _TEMPLATE.replace("{{ m.content }}", parts)
    tokenizer.save_pretrained(folder)
    pixels = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16}
    pixels |= {"processor_class": "Qwen3VLProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    ids = dict(zip(_PICTURE_TOKENS, tokenizer.convert_tokens_to_ids(tokens), strict=True))
    return AutoConfig.for_model("qwen3_vl", text_config=text.to_dict(), vision_config=_TOWER, **ids)


def save_tokenizer(config: PreTrainedConfig, folder: Path) -> None:
    """Writes a byte-level BPE that cuts the workloads' prose as real tokenizers do.

    It is of Qwen's class, as which transformers loads any tokenizer beside a Qwen2 model. As in
    real models, the embedding has rows that the tokenizer lacks.
    """
    core = Qwen2Tokenizer().backend_tokenizer
    trainer = BpeTrainer(
        special_tokens=_SPECIALS, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    texts = [prose(random.Random(seed), 2) for seed in range(100)]
    core.train_from_iterator([*texts, "Go on. What is"], trainer)
    learned = json.loads(core.to_str())["model"]
    vocab, merges = learned["vocab"], [tuple(pair) for pair in learned["merges"]]
    vocab |= {f"#{i}": i for i in range(len(vocab), config.vocab_size - 300)}
    ends = dict.fromkeys(("eos_token", "pad_token", "unk_token"), _SPECIALS[0])
    tokenizer = Qwen2Tokenizer(vocab, merges, extra_special_tokens=_SPECIALS[1:], **ends)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
