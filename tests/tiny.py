"""Tiny random models and tokenizers, saved as a user's would be."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, PreTrainedTokenizerFast

from rlexp.modeling.source import auto_class

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SPECIALS = ["<eos>", "<bos>", "<end>", "<user>", "<assistant>", "<system>"]
CHARACTERS = string.ascii_letters + string.digits + " \n+-=?.,!"
VOCAB_SIZE = 83  # prime, and 6 more than the tokenizer has

# 9 heads over 3 kv heads, as in SmolLM2, and sizes that no tp size divides.
_SHAPE = {
    "hidden_size": 36,
    "intermediate_size": 53,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 8,
}
_WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _SHAPE | _WINDOWED | {"query_pre_attn_scalar": 6}
_SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_SMALL_GQA = _SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2}
_LATENT = {"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8}
_LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
_EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 4, "n_group": 2, "topk_group": 1}
_EXPERTS |= {"moe_intermediate_size": 8, "first_k_dense_replace": 1}
# Its layers differ in their heads' size and number.
_GEMMA4 = _SMALL_GQA | _WINDOWED | {"head_dim": 8, "global_head_dim": 16, "attention_k_eq_v": True}
_GEMMA4 |= {"num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
_ROUTED = _SMALL_GQA | {"num_experts_per_tok": 2, "moe_intermediate_size": 12, "head_dim": 8}
_DELTA = {"linear_key_head_dim": 4, "linear_value_head_dim": 6, "linear_num_key_heads": 3}
_DELTA |= {"linear_num_value_heads": 6, "layer_types": ["linear_attention", "full_attention"]}
_DELTA |= _SMALL_GQA | {"head_dim": 16}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_MROPE |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
_NEMOTRON = {key: value for key, value in _ROUTED.items() if key != "num_hidden_layers"}
_NEMOTRON |= {"layers_block_type": ["mamba", "attention", "mamba", "moe"], "n_routed_experts": 5}
_NEMOTRON |= {"mamba_num_heads": 6, "mamba_head_dim": 4, "ssm_state_size": 4, "n_groups": 2}
_NEMOTRON |= {"chunk_size": 8, "moe_shared_expert_intermediate_size": 8}
_BAMBA = {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4}
_SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": _WINDOWED["layer_types"] * 2}
_SHARED_KEYS |= {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 4}
_SHARED_KEYS |= {"vocab_size_per_layer_input": VOCAB_SIZE, "attention_k_eq_v": False}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_PIXTRAL = _TOWER | {"model_type": "pixtral", "num_hidden_layers": 1, "head_dim": 8}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 32, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
_QWEN_VL = _SMALL_GQA | {"head_dim": 8, "rope_parameters": _MROPE | {"partial_rotary_factor": 1.0}}

FAMILIES = {
    "llama": ("llama", _SHAPE | {"tie_word_embeddings": True}),
    "llama_untied": ("llama", _SHAPE | {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", _SHAPE | _WINDOWED | {"use_sliding_window": True}),
    "qwen3": ("qwen3", _SHAPE | {"tie_word_embeddings": True}),
    "mistral": ("mistral", _SHAPE | {"sliding_window": 5}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA | {"num_key_value_heads": 1}),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4}),
    "gpt_neox": ("gpt_neox", _SMALL | {"num_attention_heads": 4}),
    "starcoder2": ("starcoder2", _SMALL_GQA | {"hidden_act": "gelu"}),
    "mixtral": ("mixtral", _SMALL_GQA | {"num_local_experts": 4}),
    "deepseek_v3": ("deepseek_v3", _SMALL | _LATENT | _EXPERTS),
    "deepseek_v2": ("deepseek_v2", _SMALL | _LATENT | _EXPERTS),
    "lfm2": ("lfm2", _SMALL_GQA | {"layer_types": ["conv", "full_attention"]}),
    "mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "phi3": ("phi3", _SHAPE | {"head_dim": 4, "original_max_position_embeddings": 128}),
    "olmo2": ("olmo2", _SHAPE),
    "gemma4_shared_keys": ("gemma4_text", _GEMMA4 | _SHARED_KEYS),
    "qwen3_moe": ("qwen3_moe", _ROUTED | {"num_experts": 5}),
    "granitemoe": ("granitemoe", _SMALL_GQA | {"num_local_experts": 4, "logits_scaling": 2.0}),
    "gpt_oss": ("gpt_oss", _SHAPE | _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_5": ("qwen3_5_text", _DELTA | {"rope_parameters": _MROPE}),
    "qwen3_next": (
        "qwen3_next",
        _ROUTED | _DELTA | {"num_experts": 4, "shared_expert_intermediate_size": 8},
    ),
    "nemotron_h": ("nemotron_h", _NEMOTRON),
    "bamba": ("bamba", _SMALL_GQA | _BAMBA | {"mamba_chunk_size": 8}),
    "mistral3": ("mistral3", _SMALL_GQA | {"model_type": "mistral", "vision_config": _PIXTRAL}),
    "qwen3_vl": ("qwen3_vl", _QWEN_VL | {"vision_config": _QWEN_TOWER}),
    "minimax": ("minimax", _SMALL_GQA | {"num_local_experts": 4, "block_size": 8}),
}
SHARDABLE = ["llama", "llama_untied", "qwen2", "qwen3", "mistral", "gemma2", "gemma3"]
UNPACKABLE = ["minimax", "mamba"]
WITH_EXPERTS = ["qwen3_moe", "granitemoe", "deepseek_v3", "gpt_oss", "qwen3_next", "nemotron_h"]
RECURRENT = ["qwen3_5", "qwen3_next", "lfm2", "nemotron_h", "bamba"]
OTHER_KINDS = ["phi3", "olmo2", "gemma4", "gemma4_shared_keys", "mistral3", "qwen3_vl"]


def tokenizer(template=TEMPLATE, merges=(), characters=CHARACTERS):
    """One token per character, but for `merges`. It adds BOS, and its pad token is its EOS."""
    tokens = [*SPECIALS, *characters, *(a + b for a, b in merges)]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, list(merges)))
    core.pre_tokenizer = pre_tokenizers.Split("\n", "isolated")
    core.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIALS)
    specials = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<eos>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **specials)


def config(family, **changes):
    model_type, shape = FAMILIES[family]
    common = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 128}
    ids = {"eos_token_id": 0, "bos_token_id": 1, "pad_token_id": 0}
    settings = common | ids | shape | changes
    if tower := settings.pop("vision_config", None):
        settings = {"text_config": settings, "vision_config": tower}
    return AutoConfig.for_model(model_type, **settings)


def save(folder, family, *, seed=0, words=None, layers=None, **changes):
    if layers:
        kinds = FAMILIES[family][1].get("layer_types")
        changes |= {"num_hidden_layers": layers} | (
            {"layer_types": kinds * (layers // 2)} if kinds else {}
        )
    torch.manual_seed(seed)
    model = auto_class(settings := config(family, **changes)).from_config(settings)
    with torch.no_grad():
        for parameter in model.parameters():  # large enough that every layer matters
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
        for name, tensor in model.state_dict().items():
            if name.endswith("A_log"):  # A state that is soon forgotten would hide a leak.
                tensor.normal_(-2, 0.5)
            elif name.endswith("e_score_correction_bias"):
                tensor.normal_(0, 0.1)
            elif family == "gemma4_shared_keys" and name.endswith("q_norm.weight"):
                tensor.mul_(0.25)  # Its scores are not scaled, and would magnify stock's rounding.
    model.save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return str(folder)
