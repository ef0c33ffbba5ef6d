"""Tiny random vision-language models with their processors, and stock transformers on them."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from tests import tiny

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{% if m.content is string %}"
    "{{ m.content }}{% else %}{% for part in m.content %}{% if part.type == 'image' %}PICTURE"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 96}
_TEXT |= {"max_position_embeddings": 2048, "eos_token_id": 0, "bos_token_id": 1, "pad_token_id": 0}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 32, "num_position_embeddings": 16, "patch_size": 4}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_MROPE |= {"mrope_interleaved": True}
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_QWEN_KEYS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
_QWEN_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
_QWEN_PIXELS |= {"size": {"shortest_edge": 128, "longest_edge": 1024}}
_QWEN = {"processor_class": "Qwen3VLProcessor"}, _QWEN_PIXELS
_DELTA = {"linear_key_head_dim": 4, "linear_value_head_dim": 6, "linear_num_key_heads": 2}
_DELTA |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
_DELTA |= {"head_dim": 16, "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5}}
_WINDOWED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]

FAMILIES = ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "mistral3"]


def _family(name, first):
    """Returns the config's settings, the special tokens, a picture in the template, and the
    processor's two files. `first` is the id of the first special token."""
    qwen = dict(zip(_QWEN_KEYS, range(first, first + 4), strict=True))
    in_qwen = "<|vision_start|><|image_pad|><|vision_end|>"
    if name == "qwen3_vl":
        tower = _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}
        text = _TEXT | {"rope_parameters": _MROPE}
        return qwen | {"text_config": text, "vision_config": tower}, _QWEN_TOKENS, in_qwen, *_QWEN
    if name == "qwen3_5":
        settings = qwen | {"text_config": _TEXT | _DELTA, "vision_config": _QWEN_TOWER}
        return settings, _QWEN_TOKENS, in_qwen, *_QWEN
    if name == "idefics3":
        settings = {"text_config": _TEXT, "vision_config": _TOWER, "image_token_id": first}
        tokens = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
        pixels = {"image_processor_type": "Idefics3ImageProcessor"}
        pixels |= {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        own = {"processor_class": "Idefics3Processor", "image_seq_len": 4}
        return settings | {"pad_token_id": 0}, tokens + _TILES, "<image>", own, pixels
    if name == "gemma3":
        ids = {"image_token_index": first, "boi_token_index": first + 1}
        settings = {"text_config": _TEXT | _WINDOWED, "vision_config": _TOWER} | ids
        settings |= {"eoi_token_index": first + 2, "mm_tokens_per_image": 16}
        tokens = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
        pixels = {"image_processor_type": "Gemma3ImageProcessor"}
        pixels["size"] = {"height": 16, "width": 16}
        own = {"processor_class": "Gemma3Processor", "image_seq_length": 16}
        return settings, tokens, "<boi>", own, pixels
    tower = _TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 32}
    settings = {"text_config": _TEXT | {"model_type": "mistral"}, "vision_config": tower}
    pixels = {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 32}}
    pixels["patch_size"] = {"height": 8, "width": 8}
    own = {"auto_map": {"AutoProcessor": "processing_rows.RowsProcessor"}}
    own["processor_class"] = "RowsProcessor"
    tokens = ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    return settings | {"image_token_index": first}, tokens, "[IMG]", own, pixels


def _widen(settings):
    text = settings["text_config"] = settings["text_config"] | {"head_dim": 32}
    if rope := text.get("rope_parameters"):
        sections = [4, 2, 2] if "partial_rotary_factor" in rope else [8, 4, 4]
        text["rope_parameters"] = rope | {"mrope_section": sections}
    if "linear_key_head_dim" in text:
        text |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}


def save(folder, family, seed=0, more_tokens=(), *, wide=False):
    """A `wide` model has heads that vLLM's kernels take."""
    folder, words = Path(folder), tiny.tokenizer()
    words.add_tokens(list(more_tokens))
    settings, tokens, picture, processor, pixels = _family(family, len(words))
    if wide:
        _widen(settings)
    words.add_tokens(list(tokens.values() if isinstance(tokens, dict) else tokens), True)
    words.chat_template = _TEMPLATE.replace("PICTURE", picture)
    words.save_pretrained(folder)
    if isinstance(tokens, dict):
        file = folder / "tokenizer_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | tokens))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    if "auto_map" in processor:
        shutil.copy(Path(__file__).parents[1] / "fixtures/processing_rows.py", folder)
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():  # large enough that every layer matters
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
            if name.endswith("A_log"):
                parameter.normal_(-2, 0.5)
    model.save_pretrained(folder)
    return str(folder)


def in_tower(name):
    return not any(word in name for word in ("language_model", "text_model", "lm_head"))


class _Qwen(transformers.Qwen3VLProcessor):
    """Has no part for video, which needs torchvision."""

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]


class Stock:
    """transformers' own processor and model, on one whole conversation at a time."""

    def __init__(self, folder):
        options = {"attn_implementation": "eager", "dtype": torch.float32}
        self.model = AutoModelForImageTextToText.from_pretrained(folder, **options).eval()
        kind = _Qwen if "qwen" in self.model.config.model_type else AutoProcessor
        self.processor = kind.from_pretrained(folder, trust_remote_code=True)

    def inputs(self, messages, images, more="", reply_follows=True):
        text = self.processor.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=reply_follows
        )
        given = {"images": [images]} if images else {}
        return self.processor(
            text=[text + more], add_special_tokens=False, return_tensors="pt", **given
        )

    def logprobs(self, messages, images, reply, banned=()):
        """Returns those of a reply's tokens, which are given as ids."""
        inputs = self.inputs(messages, images)
        start, reply = inputs["input_ids"].shape[1], torch.tensor([reply])
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids", "attention_mask"}:
            more = torch.full_like(reply, name == "attention_mask")
            inputs[name] = torch.cat([inputs[name], more], 1)
        inputs["input_ids"] = torch.cat([inputs["input_ids"], reply], 1)
        logits = self.model(**inputs, use_cache=False).logits[0, start - 1 : -1]
        logits = logits.index_fill(1, torch.tensor(banned, dtype=torch.long), -torch.inf)
        return logits.log_softmax(-1).gather(1, reply.T)[:, 0]
