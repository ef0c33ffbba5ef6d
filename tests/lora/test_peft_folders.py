"""Adapters to and from PEFT, on the class that a checkpoint was saved from."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

import rlexp
from rlexp.errors import UsageError
from tests import oracle, tiny
from tests.commands import small, train

ROW = {"prompt": "Which river?", "completion": "The river Tay."}
SFT = "algorithm=sft", "adapter=lora", "eval.every=0", "train.batch_size=1"
TEXT = {"vocab_size": 83, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
TOWER = {"hidden_size": 32, "intermediate_size": 32}


def gemma3():
    tower = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    config = transformers.Gemma3Config(
        text_config=TEXT | {"num_hidden_layers": 2},
        vision_config=tower | {"patch_size": 14},
        mm_tokens_per_image=4,
    )
    return transformers.Gemma3ForConditionalGeneration(config)


def qwen3_5():
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    linear = {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
    linear |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    text = TEXT | linear | {"num_hidden_layers": 4}
    config = transformers.Qwen3_5Config(
        text_config=text | {"rope_parameters": rope | {"mrope_section": [2, 1, 1]}},
        vision_config=TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
    )
    return transformers.Qwen3_5ForConditionalGeneration(config)


@pytest.fixture(params=[gemma3, qwen3_5])
def base(request, tmp_path):
    """Returns a folder, a function that loads it as its own class, and its tokenizer."""
    torch.manual_seed(0)
    (model := request.param()).save_pretrained(folder := tmp_path / "base")
    tiny.tokenizer().save_pretrained(folder)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    return folder, lambda path=folder: type(model).from_pretrained(path).eval(), words


def stock_loss(model, words):
    asked = [{"role": "user", "content": ROW["prompt"]}]
    start = words.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    reply = words.encode(ROW["completion"] + "<end>", add_special_tokens=False)
    logits = model(input_ids=torch.tensor([start + reply])).logits[0, len(start) - 1 : -1]
    return pytest.approx(
        torch.nn.functional.cross_entropy(logits, torch.tensor(reply)).item(), abs=1e-4
    )


def first_loss(out, model, *more):
    return train(out, *small(model, *SFT, *more), dataset=[ROW])[0]["train/loss"]


def test_an_exported_adapter_acts_on_the_checkpoints_own_class(base, tmp_path):
    folder, load, words = base
    untrained = first_loss(run := tmp_path / "run", folder, "adapter.targets=[q_proj,up_proj]")
    out = rlexp.export_model(run, tmp_path / "out", adapter=True)
    merged = stock_loss(load(rlexp.export_model(run, tmp_path / "merged")), words)
    assert (
        stock_loss(peft.PeftModel.from_pretrained(load(), out), words).expected
        == merged
        != untrained
    )
    assert stock_loss(peft.AutoPeftModelForCausalLM.from_pretrained(out), words).expected == merged
    assert first_loss(tmp_path / "again", out) == merged
    assert 2 in transformers.GenerationConfig.from_pretrained(out).eos_token_id


def test_pefts_adapter_is_read_with_its_tower_and_under_older_names(base, tmp_path):
    _, load, words = base
    config = peft.LoraConfig(target_modules=["q_proj", "qkv"], init_lora_weights=False)
    (adapted := peft.get_peft_model(load(), config)).save_pretrained(theirs := tmp_path / "theirs")
    if "Gemma" in type(load()).__name__:  # as transformers 4.50 named its layers
        factors = load_file(file := theirs / "adapter_model.safetensors")
        older = {
            k.replace("model.language_model.", "language_model.model."): v
            for k, v in factors.items()
        }
        save_file(older, file)
    assert first_loss(tmp_path / "run", theirs) == stock_loss(adapted, words)


def test_an_adapters_own_tokenizer_is_used(model_folder, tmp_path):
    folder = oracle.save_adapter(model_folder(), tmp_path / "adapter")
    (words := tiny.tokenizer()).add_tokens(["river"])
    words.save_pretrained(folder)
    expected = stock_loss(oracle.peft_model(model_folder(), folder), words)
    assert first_loss(tmp_path / "run", folder) == expected
    out = rlexp.export_model(tmp_path / "run", tmp_path / "out")
    assert "river" in transformers.AutoTokenizer.from_pretrained(out).get_added_vocab()


def test_an_adapters_tokenizer_takes_the_bases_template_and_moves_with_it(model_folder, tmp_path):
    folder = oracle.save_adapter(model_folder(), tmp_path / "adapter")
    tiny.tokenizer(template=None).save_pretrained(folder)
    expected = stock_loss(oracle.peft_model(model_folder(), folder), tiny.tokenizer())
    run = tmp_path / "run"
    assert first_loss(run, folder) == expected
    moved = f"adapter.path={(tmp_path / 'adapter').rename(tmp_path / 'moved')}"
    assert len(train(run, f"resume={run}", moved, "train.steps=4", dataset=[ROW])) == 4
    out = rlexp.export_model(run, tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == tiny.TEMPLATE


def test_a_tokenizer_that_only_the_config_names_loads_from_an_adapter(tmp_path):
    tiny.save(base := tmp_path / "base", "gpt2", vocab_size=300)
    for name in ("tokenizer.json", "chat_template.jinja"):
        (base / name).unlink()
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet()), "ab"]
    (base / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    (base / "merges.txt").write_text("#version: 0.2\na b\n")
    (base / "tokenizer_config.json").write_text("{}")
    first_loss(tmp_path / "run", base)
    out = rlexp.export_model(tmp_path / "run", tmp_path / "out", adapter=True)
    assert transformers.AutoTokenizer.from_pretrained(out).encode("ab") == [257]


def test_a_marker_that_the_frozen_head_cannot_write_is_refused(tmp_path):
    model = oracle.stock_model(folder := tiny.save(tmp_path / "base", "llama"))
    model.lm_head.weight.data[2:6] = model.lm_head.weight.data[2].clone()
    model.save_pretrained(folder)
    with pytest.raises(UsageError, match="<end>, whose row in the head .* was never trained"):
        first_loss(tmp_path / "run", folder)
