"""Reads an export, and compares it with the trainer."""

import pytest
from safetensors.torch import load_file
from transformers import AutoConfig

from rlexp.modeling.source import auto_class
from tests import oracle
from tests.commands import read_lines


def tensors_of(folder):
    return {k: t for file in folder.glob("*.safetensors") for k, t in load_file(file).items()}


def assert_gives_the_trainers_logprobs(out):
    model, found = auto_class(AutoConfig.from_pretrained(out)).from_pretrained(
        out, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    assert not found["missing_keys"]
    assert not found["mismatched_keys"]
    samples = [s for s in read_lines(out.parent / "run/samples.jsonl") if s["step"] == 3]
    for sample in samples[::8]:
        logits = oracle.stock_logits(model.eval(), sample["prompt_ids"], sample["completion_ids"])
        expected = logits[:, :77].log_softmax(-1)[range(len(logits)), sample["completion_ids"]]
        assert sample["trainer_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert samples
    return model
