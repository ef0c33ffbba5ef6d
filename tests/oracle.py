"""Stock transformers, unsharded, one sequence at a time: what rlexp has to agree with."""

import random
from dataclasses import replace
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from rlexp.modeling.source import auto_class
from rlexp.types import Continuation, Example


def stock_model(folder):
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    kind = auto_class(AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, experts_implementation="eager", **options).eval()


def save_adapter(base, folder, **options):
    """Has PEFT save a random adapter. B is not zero, or A would have no gradient."""
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    model = stock_model(base)
    if matrices := [name for name, each in model.named_parameters() if ".experts." in name]:
        settings["target_parameters"] = [name for name in matrices if name.endswith("_proj")]
    if model.config.model_type == "nemotron_h":  # PEFT takes none on Mamba's out_proj.
        settings["target_modules"] = ["in_proj", "q_proj", "k_proj", "v_proj", "o_proj", "up_proj"]
    get_peft_model(model, LoraConfig(**settings | options)).save_pretrained(folder)
    return str(folder)


def peft_model(base, adapter, load=stock_model):
    is_training = (model := load(base)).training
    return PeftModel.from_pretrained(model, adapter, is_trainable=True).train(is_training)


def nf4_model(folder, **options):
    """Has transformers load it with bitsandbytes. Only in train mode does that keep to float32."""
    if "quantization_config" not in (Path(folder) / "config.json").read_text():
        options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32} | options
        options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **options)}
    options |= {"attn_implementation": "eager", "dtype": torch.float32, "device_map": "cpu"}
    return AutoModelForCausalLM.from_pretrained(folder, **options).train()


def adapter_gradients(model):
    return {
        name.removeprefix("base_model.model.").replace(".default.", "."): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def stock_logits(model, prompt, ids):
    sequence = torch.tensor([[*prompt, *ids]])
    return model(sequence, use_cache=False).logits[0, len(prompt) - 1 : -1]


def stock_logprobs(model, prompt, ids, temperature=1.0):
    logprobs = (stock_logits(model, prompt, ids) / temperature).log_softmax(-1)
    return logprobs[range(len(ids)), list(ids)]


def stock_policy_gradient(model, examples):
    """Leaves the on-policy GRPO gradient on the model, and returns each sequence's logprobs."""
    pairs = [(e.prompt, c) for e in examples for c in e.continuations]
    logprobs = [stock_logprobs(model, prompt, c.ids) for prompt, c in pairs]
    total = sum(c.advantage * each.sum() for (_, c), each in zip(pairs, logprobs, strict=True))
    (-total / sum(map(len, logprobs))).backward()
    return [each.detach() for each in logprobs]


def random_groups(seed=0, vocabulary=77):
    """Groups longer than the tiny models' window, with the awkward cases among them."""
    rng = random.Random(seed)

    def tokens(count):
        return tuple(rng.randrange(vocabulary) for _ in range(count))

    start = tokens(4)
    prompts = [start + tokens(9), start, start, start + tokens(2), tokens(1)]
    return [
        Example(
            prompt,
            tuple(
                Continuation(tokens(length), advantage=0.0 if index == 3 else rng.gauss(0, 1))
                for length in (1, rng.randint(2, 6), rng.randint(7, 12))
            ),
        )
        for index, prompt in enumerate(prompts)
    ]


def annotate(examples, **columns):
    """Sets fields of the continuations, from one value for each in order."""
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return [
        Example(example.prompt, tuple(replace(c, **next(rows)) for c in example.continuations))
        for example in examples
    ]


def as_examples(requests, groups):
    """Generated groups, with advantages that vary whatever the model wrote."""
    return [
        Example(
            request.prompt,
            tuple(Continuation(c.ids, kept=c.kept, advantage=i - 1.5) for i, c in enumerate(group)),
        )
        for request, group in zip(requests, groups, strict=True)
    ]


def prob_error(groups, outcome):
    generated = [logprob for group in groups for c in group for logprob in c.logprobs]
    trained = [logprob for sequence in outcome.logprobs for logprob in sequence]
    return float((torch.tensor(generated) - torch.tensor(trained)).abs().exp().mean())


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def assert_same_gradients(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    largest = max(gradient.norm() for gradient in expected.values())
    assert largest > 1e-3
    for name, gradient in expected.items():
        if gradient.norm() < 1e-6 * largest:  # zero but for rounding
            assert actual[name].norm() < 1e-6 * largest, name
        else:
            assert relative_error(actual[name], gradient) < tolerance, name
