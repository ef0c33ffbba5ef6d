"""Tiny random models and tokenizers, saved as a user's would be."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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
    "lfm2": ("lfm2", _SMALL_GQA | {"layer_types": ["conv", "full_attention"]}),
    "mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
}
SHARDABLE = ["llama", "llama_untied", "qwen2", "qwen3", "mistral", "gemma2", "gemma3"]
UNPACKABLE = ["lfm2", "mamba"]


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
    return AutoConfig.for_model(model_type, **common | ids | shape | changes)


def save(folder, family, *, seed=0, words=None, layers=None, **changes):
    if layers:
        kinds = FAMILIES[family][1].get("layer_types")
        changes |= {"num_hidden_layers": layers} | (
            {"layer_types": kinds * (layers // 2)} if kinds else {}
        )
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config(family, **changes))
    with torch.no_grad():
        for parameter in model.parameters():  # large enough that every layer matters
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    model.save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return str(folder)
