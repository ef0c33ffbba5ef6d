"""model.chat_template, its arguments, and model.revision."""

import json
import os
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
from transformers import AutoTokenizer

import rlexp
from rlexp.errors import UsageError
from rlexp.modeling.source import fetch_weights
from rlexp.tracking.commentary import Commentary
from tests import tiny
from tests.chat import templates
from tests.commands import plan, read_lines, small, train


def first_prompt(found):
    return "".join(found.policy.reader.chat.spell(found.dataset.train[0].ids))


def test_a_given_template_is_trained_with_scored_with_and_exported(tmp_path):
    base = tiny.save(tmp_path / "base", "llama", words=tiny.tokenizer(template=None))
    (file := tmp_path / "mine.jinja").write_text(tiny.TEMPLATE, encoding="utf-8-sig")
    train(tmp_path / "run", *small(base, "algorithm=sft", f"model.chat_template={file}"))
    file.write_text(tiny.TEMPLATE + "!")
    with pytest.raises(UsageError, match="config or tokenizer differ"):
        train(tmp_path / "run", f"resume={tmp_path}/run", "train.steps=4")
    file.unlink()
    out = rlexp.export_model(tmp_path / "run", tmp_path / "out", dtype="float32")
    words = AutoTokenizer.from_pretrained(out)
    assert words.chat_template == tiny.TEMPLATE
    ends = json.loads((out / "generation_config.json").read_text())["eos_token_id"]
    assert words.convert_tokens_to_ids("<end>") in ends
    config = rlexp.load_config(f"model.name={tmp_path}/run", "logger=none")
    sample = read_lines(rlexp.evaluate(config, out=tmp_path / "scored").path / "samples.jsonl")[0]
    assert words.decode(sample["prompt_ids"]).endswith("<end>\n<assistant>")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jinja", None, "there is no file"),
        ("a.json", json.dumps({"chat_template": tiny.TEMPLATE}), "is not a chat template"),
        ("a.jinja", "{% for m in messages %}", "the chat template in .*a.jinja .*endfor"),
    ],
)
def test_a_file_that_is_no_template_is_refused(model_folder, tmp_path, name, text, message):
    if text:
        (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        plan(*small(model_folder(), f"model.chat_template={tmp_path / name}"))


def test_the_qwen3_preset_does_not_think_unless_asked_to(tmp_path):
    words = templates.tokenizer("qwen3")
    overrides = small(
        tiny.save(tmp_path, "llama", words=words, vocab_size=len(words)), "model=qwen3_0_6b"
    )
    assert first_prompt(plan(*overrides)).endswith("<think>\n\n</think>\n\n")
    asked = plan(*overrides, "+dataset.chat_template_kwargs.enable_thinking=true")
    assert first_prompt(asked).endswith("assistant\n")


@pytest.mark.parametrize(
    ("step", "share", "warns"), [(1, 0.95, True), (1, 0.5, False), (2, 1, False)]
)
def test_completions_that_are_nearly_all_cut_off_get_a_warning(capsys, step, share, warns):
    Commentary(3).log(step, {"train/truncation_rate": share})
    assert ("were cut off at sampling.max_new_tokens" in capsys.readouterr().err) == warns


def test_a_revision_chooses_the_weights_and_the_tokenizer(tmp_path, monkeypatch):
    """The hub's cache is laid out by hand, and read offline."""
    repository = tmp_path / "hub/models--org--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, branch in enumerate(("main", "old")):
        words = tiny.tokenizer(branch + tiny.TEMPLATE)
        tiny.save(repository / "snapshots" / (str(seed) * 40), "llama", seed=seed, words=words)
        (repository / "refs" / branch).write_text(str(seed) * 40)
    shutil.copytree(repository / "snapshots" / ("1" * 40), tmp_path / "copy")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def loss(out, model, *more):
        return train(tmp_path / out, *small(model, "algorithm=sft", *more))[-1]["validation/loss"]

    old = loss("a", "org/tiny", "model.revision=old")
    assert old == loss("b", tmp_path / "copy") != loss("c", "org/tiny")
    config = rlexp.load_config(f"model.name={tmp_path}/a", "algorithm=sft", "logger=none")
    assert rlexp.evaluate(config, out=tmp_path / "d").metrics[0][
        "validation/loss"
    ] == pytest.approx(old)
    with pytest.raises(UsageError, match="model.revision=gone"):
        plan(*small("org/tiny", "model.revision=gone"))
    with pytest.raises(UsageError, match="is a folder"):
        plan(*small(tmp_path / "copy", "model.revision=old"))


def test_a_cached_model_that_lacks_its_weights_or_a_shard_says_so(tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--org--tiny"
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    (snapshot / "config.json").write_text("{}")
    index = '{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}'
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in ("model.safetensors.index.json", "one.safetensors", "two.safetensors"):
        with pytest.raises(UsageError, match="Check the name and the network"):
            fetch_weights("org/tiny")
        (snapshot / name).write_text(index)
    assert fetch_weights("org/tiny") == snapshot


CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class, branch = OwnConfig, "{}"
"""


def test_a_revision_chooses_the_models_own_code(tmp_path):
    repository = tmp_path / "hub/models--org--own"
    (repository / "refs").mkdir(parents=True)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    for number, branch in enumerate(("main", "old")):
        (snapshot := repository / "snapshots" / (str(number) * 40)).mkdir(parents=True)
        config = tiny.config("llama").to_dict() | {"model_type": "own", "auto_map": classes}
        (snapshot / "config.json").write_text(json.dumps(config))
        (snapshot / "own.py").write_text(CODE.format(branch))
        (repository / "refs" / branch).write_text(snapshot.name)
    program = (
        "from rlexp.modeling.loading import ModelSpec, skeleton\n"
        "spec = ModelSpec('org/own', False, trust_remote_code=True, revision='old')\n"
        "print(skeleton(spec).branch, skeleton(spec).branch)"
    )
    variables = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    variables["HF_HUB_CACHE"] = str(tmp_path / "hub")
    assert subprocess.check_output([sys.executable, "-c", program], env=variables) == b"old old\n"


def test_sft_teaches_tools_as_text_and_the_export_writes_them_so(tmp_path):
    words = templates.tokenizer("smollm2")
    base = tiny.save(
        tmp_path / "base", "llama", words=words, vocab_size=len(words), max_position_embeddings=1024
    )
    tool = {"type": "function", "function": {"name": "depth", "parameters": {}}}
    call = {"type": "function", "function": {"name": "depth", "arguments": {}}}
    turns = [
        {"role": "user", "content": "How deep?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    rows = [{"messages": turns, "tools": [tool]}]
    train(tmp_path / "run", *small(base, "algorithm=sft", "eval.every=0"), dataset=rows)
    exported = AutoTokenizer.from_pretrained(rlexp.export_model(tmp_path / "run", tmp_path / "out"))
    text = exported.apply_chat_template(turns, tools=[tool], tokenize=False)
    assert "You can use these tools" in text and '<tool_call>{"name": "depth"' in text
