"""Which layers get an adapter, and which settings and folders are refused."""

import json
import shutil
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from rlexp import load_config
from rlexp.errors import UsageError
from tests import oracle, tiny
from tests.commands import plan, small

UP = "base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"


def test_the_preset_brings_its_rate_and_an_override_wins():
    assert load_config("adapter=lora").train.lr == 20 * load_config().train.lr
    assert load_config("train.lr=0.5", "adapter=lora_r64").train.lr == 0.5
    assert load_config("adapter=lora_r64").adapter.rank == 64
    with pytest.raises(UsageError, match="Add adapter=lora"):
        load_config("adapter.rank=8")


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama_untied", "all-linear"),
        ("gpt2", "all-linear"),
        ("llama", ["q_proj", "1.mlp.up_proj"]),
        ("llama", r".*\.0\.self_attn\..*"),
    ],
)
def test_targets_are_pefts(model_folder, family, targets):
    typed = f"[{','.join(targets)}]" if isinstance(targets, list) else f"'{targets}'"
    found = plan(*small(model_folder(family), "adapter=lora", f"adapter.targets={typed}"))
    peft = get_peft_model(
        oracle.stock_model(model_folder(family)), LoraConfig(target_modules=targets)
    )
    assert list(found.policy.spec.adapter.layers) == peft.base_model.targeted_module_names


@pytest.mark.parametrize(
    ("family", "override", "message"),
    [
        (
            "llama",
            "adapter.targets=[q_proj,vproj]",
            "'vproj' matches no layer.* Did you mean v_proj",
        ),
        ("llama", "adapter.targets=lm_head", "lm_head, which is the model's head"),
        ("llama_untied", "adapter.targets=[embed_tokens]", "the model's embedding"),
        ("llama", "adapter.targets=mlp", "is a LlamaMLP"),
        ("llama", "adapter.targets='(q'", "no regular expression"),
        ("mamba", "adapter.targets=dt_proj", "never called on text"),
        ("llama", "adapter.rank=0", "adapter.rank=0: it must be greater than 0"),
        ("llama", "adapter.path=/absent", "There is no /absent/adapter_config.json"),
        ("llama", "adapter.rank=513 backend=vllm model.dtype=bfloat16", "up to rank 512"),
    ],
)
def test_what_cannot_be_adapted_is_refused_by_name(model_folder, family, override, message):
    with pytest.raises(UsageError, match=message):
        plan(*small(model_folder(family), "adapter=lora", *override.split()))


def test_layers_that_are_left_out_are_named(model_folder):
    (note,) = plan(*small(model_folder("nemotron_h"), "adapter=lora")).notes
    assert "no adapter (out_proj)" in note


@pytest.mark.parametrize(
    ("targets", "ends"),
    [
        ("[experts]", {"adapters.gate_up_proj", "adapters.down_proj"}),
        ("[gate_proj,up_proj]", {"adapters.gate_up_proj"}),
        ("[down_proj,mlp.gate]", {"adapters.down_proj", "mlp.gate"}),
    ],
)
def test_targets_reach_experts_and_routers(model_folder, targets, ends):
    found = plan(*small(model_folder("qwen3_moe"), "adapter=lora", f"adapter.targets={targets}"))
    assert {".".join(name.split(".")[-2:]) for name in found.policy.spec.adapter.layers} == ends


@pytest.fixture
def folder(model_folder, adapter_folder, tmp_path):
    return Path(shutil.copytree(adapter_folder(model_folder()), tmp_path / "adapter"))


def edit(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora=true, which is more than plain LoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, 'bias="all"'),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"a_future_option": 3}, "a_future_option"),
        ({"peft_type": "IA3"}, 'peft_type="IA3"'),
        ({"r": 8}, r"in the shape \(4, 53\), and this model needs \(8, 53\)"),
        ({"r": "4"}, 'r="4": it must be a valid integer'),
        ({"lora_alpha": None}, "lora_alpha=null"),
        ({"target_modules": ["q_proj"]}, "does not call for"),
    ],
)
def test_a_folder_that_is_not_plain_lora_is_refused(model_folder, folder, changes, message):
    edit(folder, **changes)
    with pytest.raises(UsageError, match=message):
        plan(*small(model_folder(), "adapter=lora", f"adapter.path={folder}"))


def test_damaged_tensors_are_refused(model_folder, folder):
    def refused(message):
        with pytest.raises(UsageError, match=message):
            plan(*small(model_folder(), "adapter=lora", f"adapter.path={folder}"))

    file = folder / "adapter_model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file(tensors | {UP: tensors[UP] / 0}, file)
    refused("not finite")
    save_file({key: tensor for key, tensor in tensors.items() if key != UP}, file)
    refused("lacks model.layers.0.mlp.up_proj.lora_B.weight")
    file.write_bytes(file.read_bytes()[:500])
    refused("cannot be read")


def test_an_adapter_on_the_head_is_refused(model_folder, tmp_path):
    base = model_folder("llama_untied")
    oracle.save_adapter(base, tmp_path, target_modules=["q_proj", "lm_head"])
    with pytest.raises(UsageError, match="adapts lm_head, which is the model's head"):
        plan(*small(base, "adapter=lora", f"adapter.path={tmp_path}"))


def test_a_folder_overrules_no_choice_in_silence(model_folder, folder):
    start = ("adapter=lora", f"adapter.path={folder}")
    with pytest.raises(UsageError, match="adapter.rank=8 cannot be chosen.* has 4"):
        plan(*small(model_folder(), *start, "adapter.rank=8"))
    with pytest.raises(UsageError, match="is an adapter. Add adapter=lora"):
        plan(*small(folder))
    with pytest.raises(UsageError, match="is an adapter, and a whole model is needed"):
        plan(*small(model_folder(), "algorithm.kl_coef=1", f"algorithm.reference={folder}"))
    edit(folder, lora_dropout=0.1, base_model_name_or_path="some/other")
    (folder / "chat_template.jinja").write_text(template := "Own" + tiny.TEMPLATE)
    found = plan(*small(model_folder(), *start))
    assert all(part in " ".join(found.notes) for part in ("lora_dropout=0.1", "for some/other"))
    assert found.policy.source.tokenizer.chat_template == template
