import json

import pytest
import torch

from rlexp.algorithms.grpo import GRPO
from rlexp.errors import UsageError
from rlexp.plan.compose import compose_config
from rlexp.plan.memory.checks import estimate_run
from rlexp.plan.planner import plan_training
from rlexp.plan.rows import read_training_rows
from rlexp.run import start
from rlexp.run.start import Job, plan_sweep
from tests import tiny
from tests.commands import plan, rlexp, small, write_lines


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", ["parallelism.tp_size=10"], "tp_size can be 1 to 9"),
        ("minimax", ["parallelism.pp_size=2"], r"\(minimax\) cannot run"),
        ("llama", ["parallelism.ep_size=2"], "it has no experts"),
        ("llama", ["train.router_loss_coef=0.1"], "it has no experts"),
        ("mixtral", ["parallelism.ep_size=5"], "it has 4 experts"),
        ("mixtral", ["parallelism.ep_size=2", "parallelism.world_size=3"], "a multiple of 2"),
        ("minimax", ["parallelism.cp_size=2"], r"\(minimax\) cannot run at parallelism.cp_size=2"),
        ("llama", ["parallelism.pp_size=3"], "pp_size can be 1 to 2"),
        ("llama", ["parallelism.cpu_offload=true"], "only on CUDA"),
        ("llama", ["backend.tp_size=2"], "shares the trainer's 1 ranks"),
        ("llama", ["backend=vllm", "backend.tp_size=2"], "It can take 1."),
        ("gemma2", ["backend=vllm", "model.tie_word_embeddings=false"], "no head of its own"),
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
    found = plan(*small(model_folder("minimax")))
    assert not found.policy.spec.packed
    assert "one sequence at a time" in found.notes[0]


def test_grpo_takes_another_reference_only_with_the_same_tokenizer(model_folder, tmp_path):
    penalised = small(model_folder(), "algorithm.kl_coef=0.1")
    assert plan(*penalised, f"algorithm.reference={model_folder('qwen3')}").reference.spec.packed
    other = tiny.save(tmp_path, "llama", words=tiny.tokenizer(characters=tiny.CHARACTERS[::-1]))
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
    strict = "{% if 'Hello' in messages[0].content %}{{ raise_exception('No system') }}{% endif %}"
    folder = tiny.save(tmp_path, "llama", words=tiny.tokenizer(strict + tiny.TEMPLATE))
    with pytest.raises(UsageError, match=r"arithmetic, row \d+: the chat template .* No system"):
        plan(*small(folder, "dataset.system_prompt=Hello"))


def test_vllm_gets_a_tp_size_that_it_can_take(model_folder):
    folder = model_folder(vocab_size=192, intermediate_size=54)
    for trainer, expected in ((2, (1, 2)), (3, (3, 1))):
        found = plan(*small(folder, "backend=vllm", f"parallelism.tp_size={trainer}"))
        layout = found.placement.generator
        assert (layout.tp_size, layout.replicas) == expected
        assert ("runs at backend.tp_size=1" in " ".join(found.notes)) == (trainer == 2)


@pytest.mark.slow
def test_a_70b_run_is_sized_from_a_config_alone(tmp_path):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    shape |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
    (tmp_path / "config.json").write_text(json.dumps(shape | {"model_type": "llama"}))
    sizes = (f"parallelism.{size}" for size in ("tp_size=4", "pp_size=2", "world_size=64"))
    lines = rlexp("plan", f"model.name={tmp_path}", *sizes).stdout.splitlines()
    assert lines[1] == "Layout: dp 8 x cp 1 x pp 2 x tp 4 = 64 cuda ranks"
    # 70.55 billion parameters at 16 bytes each, over 64 ranks
    assert " ".join(lines[-4].split()).startswith("35, 39, ..., 63 40-79 48-63 6-7 16.4 GiB")
    assert lines[-1] == "Needs 64 GPUs: 8 nodes of 8."


def test_exact_numerics_add_4_bytes_to_16_and_replicas_share_them(model_folder):
    def state(numerics):
        found = plan(*small(model_folder(), "parallelism.world_size=4", f"numerics={numerics}"))
        return estimate_run(found).holdings[0].state

    assert state("exact") == 20 / 16 * state("fast")


def test_replicas_give_a_pipeline_a_generator_of_its_own(model_folder):
    assert plan(*small(model_folder(), "parallelism=pp2")).placement.generator is None
    found = plan(*small(model_folder(), "parallelism=pp2", "backend.replicas=2"))
    assert found.placement.generator.replicas == 2


def test_a_sweep_reads_and_tokenises_only_the_rows_that_its_jobs_do_not_share(
    model_folder, tmp_path, monkeypatch
):
    encode, encoded = GRPO.encode, []
    monkeypatch.setattr(GRPO, "encode", lambda item, *a: encoded.append(item) or encode(item, *a))
    alike = "seed=0", "seed=1", "train.lr=1", "parallelism.world_size=2"
    configs = [
        compose_config(small(model_folder(), e)) for e in (*alike, "dataset.system_prompt=Hi")
    ]
    with plan_sweep([Job("", config, tmp_path) for config in configs]) as fetchers:
        plans = [fetch().plan for fetch in fetchers]
    assert len(encoded) == 2 * 800  # The task has so many rows.
    for config, shared in zip(configs, plans, strict=True):
        alone = plan_training(config, read_training_rows(config))
        assert [p.ids for p in shared.dataset.batch(2)] == [p.ids for p in alone.dataset.batch(2)]
        assert shared.notes == alone.notes


def test_a_job_that_is_planned_from_another_gets_the_plan_that_it_would_alone(
    model_folder, tmp_path, monkeypatch
):
    changes = (
        ["seed=0"],
        ["seed=1", "train.lr=0.5", "train.betas=[0.1,0.2]"],
        ["train.batch_size=3"],
    )
    fixed = "adapter=lora", "algorithm.kl_coef=0.1"
    configs = [compose_config(small(model_folder(), *fixed, *each)) for each in changes]
    whole, planned = start.plan_job, []
    monkeypatch.setattr(start, "plan_job", lambda job, **k: planned.append(job) or whole(job, **k))
    with plan_sweep([Job("", config, tmp_path) for config in configs]) as fetchers:
        ours = fetchers[1]().plan
    assert [job.config for job in planned] == [configs[0], configs[2]]
    alone = plan_training(configs[1], read_training_rows(configs[1]))
    for name in ("config", "worker_spec", "placement", "fingerprints", "notes", "rows"):
        assert getattr(ours, name) == getattr(alone, name), name
    assert ours.policy.spec.adapter.seed == 1 and ours.reference is ours.policy
