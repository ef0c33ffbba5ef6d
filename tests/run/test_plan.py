import pytest
import torch

from rlexp.errors import UsageError
from tests import tiny
from tests.commands import plan, small, write_lines


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", ["parallelism.tp_size=10"], "tp_size can be 1 to 9"),
        ("gpt2", ["parallelism.tp_size=2"], r"\(gpt2\) cannot run at parallelism.tp_size=2"),
        ("lfm2", ["parallelism.tp_size=2"], r"\(lfm2\) cannot run"),
        ("llama", ["train.max_length=129"], "its context is 128 tokens"),
        ("llama", ["sampling.max_new_tokens=128"], "at most 127"),
        ("llama", ["sampling.max_new_tokens=120"], "No training row is usable: 784 too long"),
        ("llama", ["model.name=./absent"], "no model folder ./absent"),
    ],
)
def test_what_the_model_cannot_take_is_refused(model_folder, family, overrides, message):
    with pytest.raises(UsageError, match=message):
        plan(*small(model_folder(family), *overrides))


def test_gpus_are_counted(model_folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    with pytest.raises(UsageError, match="needs 4 GPUs.* sees 3"):
        plan(*small(model_folder(), "cluster.device=auto", "parallelism=tp4"))
    two = plan(*small(model_folder(), "cluster.device=auto", "parallelism=tp2"))
    assert (two.placement.device, two.policy.spec.dtype) == ("cuda", "bfloat16")
    assert "leaves 1 of this machine's 3 GPUs idle" in two.notes[0]


def test_a_hybrid_takes_the_plain_path_and_says_so(model_folder):
    found = plan(*small(model_folder("lfm2")))
    assert not found.policy.spec.packed
    assert "one sequence at a time" in found.notes[0]


def test_grpo_takes_another_reference_only_with_the_same_tokenizer(model_folder, tmp_path):
    penalised = small(model_folder(), "algorithm.kl_coef=0.1")
    assert plan(*penalised, f"algorithm.reference={model_folder('qwen3')}").reference.spec.packed
    other = tiny.save(tmp_path, "llama", words=tiny.tokenizer(merges=[("a", "b")]))
    with pytest.raises(UsageError, match="no meaning across tokenizers"):
        plan(*penalised, f"algorithm.reference={other}")


def test_rows_that_are_cut_or_left_out_are_reported(model_folder, tmp_path):
    fine = {"prompt": "Q", "chosen": "a", "rejected": "b"}
    rows = [
        fine,
        fine | {"prompt": "Q" * 200},
        fine | {"chosen": "a" * 200},
        fine | {"chosen": "b"},
    ]
    data = f"dataset.path={write_lines(tmp_path / 'rows.jsonl', rows)}"
    found = plan(*small(model_folder(), "algorithm=dpo", "dataset=file", data, "eval.every=0"))
    assert found.rows["skipped"] == {"too long": 1, "chosen equals rejected": 1}
    assert found.rows["truncated"] == 1
    assert all(part in " ".join(found.notes) for part in ("line 2", "line 4", "1 of the 3"))


def test_a_template_that_refuses_a_row_names_the_row(tmp_path):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    folder = tiny.save(tmp_path, "llama", words=tiny.tokenizer(strict + tiny.TEMPLATE))
    with pytest.raises(UsageError, match=r"arithmetic, row \d+: the chat template .* No system"):
        plan(*small(folder, "dataset.system_prompt=Hello"))
