"""Whole runs with an adapter: checkpoints, exports, evaluation and the doctor."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file

import rlexp
from rlexp.checkpoints.tensors import stored_blanks
from rlexp.doctor.examination import examine
from rlexp.doctor.worker import InspectedWorker
from rlexp.errors import UsageError
from rlexp.report.diff import show_diff
from tests import oracle
from tests.checkpoints.exports import assert_gives_the_trainers_logprobs, tensors_of
from tests.commands import plan, read_lines, small, train, write_lines
from tests.commands import rlexp as command

LORA = ("adapter=lora", "adapter.rank=4", "checkpoint.every=2")
PAIRS = [{"prompt": f"Q{n}", "chosen": f"{n}{n}", "rejected": "no"} for n in range(8)]


def results(metrics):
    return [{k: v for k, v in row.items() if k.startswith(("train", "valid"))} for row in metrics]


def assert_peft_gives_the_trainers_logprobs(model, run):
    samples = [s for s in read_lines(run / "samples.jsonl") if s["step"] == 3][::8]
    for sample in samples:
        logits = oracle.stock_logits(model.eval(), sample["prompt_ids"], sample["completion_ids"])
        expected = logits[:, :77].log_softmax(-1)[range(len(logits)), sample["completion_ids"]]
        assert sample["trainer_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert samples


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora") / "run"
    train(folder, *small(model_folder(), *LORA, "algorithm.kl_coef=0.01", "eval.every=3"))
    return folder


def score(out, model, *overrides):
    config = rlexp.load_config(*small(model, *overrides))
    return rlexp.evaluate(config, out=out).score


def test_the_kl_starts_at_zero_and_a_checkpoint_holds_only_the_adapter(run):
    steps = read_lines(run / "metrics.jsonl")[1:]
    assert steps[0]["train/kl_penalty"] == 0 < steps[-1]["train/kl_penalty"]
    assert all(step["train/token_mult_prob_error"] < 1.0001 for step in steps)
    for part, count in (("weights", 28), ("optimizer", 56)):
        names = stored_blanks(run / "checkpoints/step_3" / part)
        assert len(names) == count and all(".lora_" in name for name in names)


def test_a_resumed_run_is_the_unbroken_one(run, tmp_path):
    resumed = train(tmp_path, f"resume={run}/checkpoints/step_2")
    assert results(resumed) == results(read_lines(run / "metrics.jsonl"))


@pytest.mark.parametrize("change", ["adapter.rank=8", "adapter.targets=[q_proj]", "adapter=none"])
def test_a_resume_cannot_change_the_adapter(run, tmp_path, change):
    with pytest.raises(UsageError, match=r"adapter\.\w+ was .* cannot change"):
        train(tmp_path, f"resume={run}", "train.steps=4", change)


def test_a_resume_that_would_train_on_the_held_out_rows_names_the_setting(run, tmp_path):
    with pytest.raises(UsageError, match="It had eval.every=3, and 0 holds no rows out"):
        train(tmp_path, f"resume={run}", "train.steps=4", "eval.every=0")


def test_one_changed_value_of_the_base_is_noticed(model_folder, tmp_path):
    base = Path(shutil.copytree(model_folder(), tmp_path / "base"))
    train(run := tmp_path / "run", *small(base, *LORA, "train.steps=1", "eval.every=0"))
    tensors = {k: t.clone() for k, t in load_file(base / "model.safetensors").items()}
    tensors["model.layers.1.mlp.up_proj.weight"].view(-1)[400] += 1e-3  # no sample covers it
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(UsageError, match="The frozen base, .* is not the one"):
        train(run, f"resume={run}", "train.steps=2")
    with pytest.raises(UsageError, match="not those that the adapter was trained on"):
        rlexp.export_model(run, tmp_path / "merged")
    with pytest.raises(UsageError, match="not those that the adapter was trained on"):
        score(tmp_path / "score", run)
    shutil.rmtree(base)
    with pytest.raises(UsageError, match="is gone. --source names a copy"):
        rlexp.export_model(run, tmp_path / "merged")
    assert rlexp.export_model(run, tmp_path / "merged", source=model_folder()).is_dir()
    assert rlexp.export_model(run, tmp_path / "adapter", adapter=True).is_dir()


@pytest.mark.parametrize(
    ("family", "override"),
    [
        ("llama", "model.tie_word_embeddings=false"),
        ("llama_untied", "adapter.targets=[o_proj,0.mlp.up_proj]"),
        ("gpt2", "seed=0"),
        pytest.param("mixtral", "seed=0", marks=pytest.mark.slow),
        pytest.param("deepseek_v3", "seed=0", marks=pytest.mark.slow),
        pytest.param("gpt_neox", "seed=0", marks=pytest.mark.slow),
        pytest.param("deepseek_v3", "adapter.targets=[up_proj]", marks=pytest.mark.slow),
        pytest.param("gpt_oss", "seed=0", marks=pytest.mark.slow),
        pytest.param("granitemoe", "adapter.targets=[experts,router]", marks=pytest.mark.slow),
        pytest.param("mistral3", "seed=0", marks=pytest.mark.slow),
        pytest.param("lfm2", "seed=0", marks=pytest.mark.slow),
        pytest.param("mamba", "seed=0", marks=pytest.mark.slow),
    ],
)
def test_both_exports_give_the_trainers_logprobs(model_folder, tmp_path, family, override):
    base, run = model_folder(family), tmp_path / "run"
    train(run, *small(base, *LORA, "eval.every=0", override))
    saved = run / "checkpoints/step_2"
    assert_gives_the_trainers_logprobs(merged := rlexp.export_model(saved, tmp_path / "out"))
    before, after = tensors_of(Path(base)), tensors_of(merged)
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    adapter = rlexp.export_model(saved, tmp_path / "adapter", adapter=True)
    # A checkpoint stores each expert's matrices apart, and an adapter has them all in one.
    fused = {
        re.sub(r"experts\.\d+\.(w[13]|gate_proj|up_proj)|experts\.\d+", "", k) for k in changed
    }
    assert 2 * len(fused) == len(tensors_of(adapter))
    assert_peft_gives_the_trainers_logprobs(oracle.peft_model(base, adapter), run)


def test_a_run_its_adapter_and_its_merged_model_score_alike(run, tmp_path):
    assert command("export", run, tmp_path / "adapter", "--adapter").returncode == 0
    merged = rlexp.export_model(run, tmp_path / "merged")
    first, *_, last = (row.get("validation/reward") for row in read_lines(run / "metrics.jsonl"))
    assert first != last
    for number, model in enumerate((run, tmp_path / "adapter", merged)):
        assert score(tmp_path / str(number), model) == pytest.approx(last)
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert loaded.peft_config["default"].r == 4


def test_an_adapter_with_several_ranks_is_exported_as_it_is_trained(model_folder, tmp_path):
    options = {"use_rslora": True, "rank_pattern": {"v_proj": 2}}
    start = oracle.save_adapter(base := model_folder(), tmp_path / "start", **options)
    train(run := tmp_path / "run", *small(start, "adapter=lora", "checkpoint.every=2"))
    recorded = json.loads((run / "config.json").read_text())
    assert (recorded["model"]["name"], recorded["adapter"]["rank"]) == (base, 4)
    adapter = rlexp.export_model(run / "checkpoints/step_2", tmp_path / "out", adapter=True)
    assert_peft_gives_the_trainers_logprobs(oracle.peft_model(base, adapter), run)
    oracle.save_adapter(base, start, **options | {"init_lora_weights": True})
    with pytest.raises(UsageError, match="adapter.path, is not the one"):
        train(run, f"resume={run}", "train.steps=4")


def test_dpo_starts_level_with_its_starting_adapter_and_is_scored_against_it(
    model_folder, tmp_path
):
    base, rows = model_folder(), write_lines(tmp_path / "pairs.jsonl", PAIRS)
    data = ("algorithm=dpo", "dataset=file", f"dataset.path={rows}", f"dataset.eval_path={rows}")
    data += ("dataset.eval_pick=first",)
    start = ("adapter=lora", f"adapter.path={oracle.save_adapter(base, tmp_path / 'start')}")
    metrics = train(tmp_path / "run", *small(base, *data, *start, "train.steps=4"))
    assert metrics[1]["train/loss"] == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-5)
    assert metrics[-1]["validation/loss"] < 0.6
    config = rlexp.load_config(*small(tmp_path / "run", *data))
    (scored,) = rlexp.evaluate(config, out=tmp_path / "score").metrics
    assert scored["validation/loss"] == pytest.approx(metrics[-1]["validation/loss"], abs=1e-5)
    oracle.save_adapter(base, tmp_path / "start", init_lora_weights=True)
    with pytest.raises(UsageError, match="which has changed since"):
        rlexp.evaluate(config, out=tmp_path / "again")


def test_a_new_run_starts_from_the_merged_weights_of_a_lora_run(run, tmp_path):
    metrics = train(tmp_path, *small(run, "train.steps=1"))
    expected = read_lines(run / "metrics.jsonl")[-1]["validation/reward"]
    assert metrics[0]["validation/reward"] == pytest.approx(expected)


def test_overwrite_replaces_only_an_export_and_keeps_the_users_files(run, tmp_path):
    out = rlexp.export_model(run, tmp_path / "out")
    (out / "model_q4.safetensors").write_text("mine")
    with pytest.raises(UsageError, match="add --overwrite"):
        rlexp.export_model(run, out)
    rlexp.export_model(run, out, adapter=True, overwrite=True)
    assert (out / "model_q4.safetensors").read_text() == "mine"
    (out / "model_q4.safetensors").unlink()
    assert not (out / "config.json").exists()
    assert [file.name for file in out.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert list(tmp_path.iterdir()) == [out]
    with pytest.raises(UsageError, match="only an earlier export"):
        rlexp.export_model(run, run, overwrite=True)

    train(tmp_path / "further", *small(out, "adapter=lora", "train.steps=1", "eval.every=0"))
    with pytest.raises(UsageError, match="is this run's adapter.path"):
        rlexp.export_model(tmp_path / "further", out, adapter=True, overwrite=True)
    base = rlexp.export_model(run, out, overwrite=True)
    train(tmp_path / "next", *small(base, "train.steps=1", "eval.every=0"))
    with pytest.raises(UsageError, match="started from, and still needs"):
        rlexp.export_model(tmp_path / "next", base, overwrite=True)
    with pytest.raises(UsageError, match="has no adapter"):
        rlexp.export_model(tmp_path / "next", tmp_path / "other", adapter=True)


def test_a_diff_from_full_training_does_not_blame_the_model(run, model_folder, tmp_path, capsys):
    train(tmp_path, *small(model_folder(), "algorithm.kl_coef=0.01", "eval.every=3"))
    capsys.readouterr()
    assert show_diff(tmp_path, run)
    printed = capsys.readouterr().out
    assert "adapter.name" in printed.partition("Likely cause")[2]
    assert "starting model" not in printed


@pytest.mark.slow
def test_a_sweep_over_one_peft_folder_takes_another(model_folder, tmp_path):
    base, sweep = model_folder(), tmp_path / "sweep"
    first, second = (oracle.save_adapter(base, tmp_path / f"r{r}", r=r) for r in (4, 2))
    settings = small(base, "adapter=lora", f"adapter.path={first}", "train.steps=1", "seed=0,1")
    assert command("-m", *settings, f"hydra.sweep.dir={sweep}").returncode == 0
    result = command("-m", f"resume={sweep}", f"adapter.path={second}")
    assert result.returncode == 0, result.stderr
    configs = (json.loads(file.read_text()) for file in sorted(sweep.glob("*/config.json")))
    assert [config["adapter"]["rank"] for config in configs] == [4, 4, 2, 2]


def test_the_doctor_keeps_a_layer_that_has_an_adapter(model_folder):
    found = plan(*small(model_folder(layers=4), *LORA, "adapter.targets=[2.mlp.up_proj]"))
    with pytest.raises(UsageError, match="--layers can be 3 to 4"):
        next(examine(found, 2))
    assert all(check.passed for check in examine(found, 3))


class HalvedScale(InspectedWorker):
    def __init__(self, spec, group):
        super().__init__(spec, group)
        self.trainer.model.module.model.layers[1].mlp.up_proj.lora_scale /= 2


class DriftingBase(InspectedWorker):
    def replica_gaps(self):
        self.trainer.model.module.model.layers[0].mlp.up_proj.weight[0, 0] += 1e-6
        return super().replica_gaps()


@pytest.mark.parametrize(
    ("worker", "failure"),
    [
        (InspectedWorker, None),
        (HalvedScale, "first to diverge is model.layers.1.mlp.up_proj"),
        (DriftingBase, "model.layers.0.mlp.up_proj.weight changed"),
    ],
)
def test_the_doctor_checks_the_adapter_against_peft(model_folder, worker, failure):
    checks = list(examine(plan(*small(model_folder(), *LORA)), None, worker))
    causes = [check.cause for check in checks if not check.passed]
    assert len(checks) == 16
    assert failure in causes[0] if failure else causes == []
