"""A tiny run with exact numerics, whose final weights have one hash on every processor.

The model has experts, Gated DeltaNet and attention. Its starting weights come from integers, since
torch's random normal numbers differ between processors.
"""

import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Tokenizer

import rlexp
from benchmarks import workloads
from rlexp.tracking.folder import read_status

# By `model.dtype`. A change of the method changes them, and `EXACT_METHOD` with them.
HASHES = {
    "float32": "4bec63fc079a89ecfc5a313dbba0b9604551f2d33285491307c85524cf48569c",
    "bfloat16": "69ca2e276da2ad17b5716dee19ffd577d823fb44d366fb682def857110d3a16d",
}
_MODEL = {
    "vocab_size": 260,
    "hidden_size": 40,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
    "eos_token_id": 0,
}
_SETTINGS = (
    "numerics=exact train.steps=2 train.batch_size=2 train.minibatches=1 train.lr=1e-2 "
    "train.router_loss_coef=0.1 train.weight_decay=0.1 algorithm.group_size=4 "
    "algorithm.kl_coef=0.1 algorithm.entropy_coef=0.01 "
    "sampling.max_new_tokens=6 sampling.temperature=0.7 "
    "sampling.top_k=100 sampling.top_p=0.9 eval.every=0 checkpoint.every=0 logger=none"
)


def final_hash(device: str, dtype: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        _save_model(model := Path(folder, "model"))
        own = f"model.name={model}", f"model.dtype={dtype}", f"cluster.device={device}"
        reward = f"dataset.reward={workloads.__file__}:never_flat"
        run = rlexp.train(
            rlexp.load_config(*_SETTINGS.split(), *own, reward), out=model.parent / "run"
        )
        return str(read_status(run.path)["weights"]["sha256"])


def _save_model(folder: Path) -> None:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_next", **_MODEL))
    for name, weight in model.state_dict().items():
        integers = np.random.default_rng(zlib.crc32(name.encode())).integers(
            2**20, size=weight.shape
        )
        weight.copy_(torch.from_numpy(integers / 2**21 - 0.25))
    model.save_pretrained(folder)
    tokens = {token: id_ for id_, token in enumerate(["<end>", *sorted(ByteLevel.alphabet())])}
    ends = dict.fromkeys(("eos_token", "pad_token", "unk_token"), "<end>")
    tokenizer = Qwen2Tokenizer(tokens, [], **ends)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tokenizer.save_pretrained(folder)
