"""Models of real shapes with random weights, for where nothing can be downloaded."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast

_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
_SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "tiny": ("qwen3", (64, 128, 2, 4, 2, 2048, True), {"head_dim": 32, "initializer_range": 0.1}),
    "tiny experts": ("mixtral", (64, 128, 2, 4, 2, 2048, False), {"num_local_experts": 4}),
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
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
_SPECIALS = ["<end>", "<unknown>", "<user>", "<assistant>", "<system>"]


def config_of(shape: str) -> PreTrainedConfig:
    family, sizes, more = _SHAPES[shape]
    ids = {"eos_token_id": 0, "pad_token_id": 0, "bos_token_id": None}
    settings = dict(zip(_KEYS, sizes, strict=True)) | ids | more
    return AutoConfig.for_model(family, max_position_embeddings=16384, **settings)


def save_model(shape: str, folder: Path) -> None:
    """Writes random weights, and a tokenizer whose words are the numbers.

    As in real models, the embedding has rows that the tokenizer lacks.
    """
    config = config_of(shape)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = [*_SPECIALS, *map(str, range(config.vocab_size - 300))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unknown>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.add_special_tokens(_SPECIALS)
    ends = {"eos_token": "<end>", "pad_token": "<end>", "chat_template": _TEMPLATE}
    PreTrainedTokenizerFast(tokenizer_object=core, **ends).save_pretrained(folder)
