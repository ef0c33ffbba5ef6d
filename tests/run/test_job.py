"""Whole runs, in this process."""

import json
import math
from contextlib import nullcontext
from statistics import fmean

import pytest
import torch
from tensorboardX.proto.event_pb2 import Event
from transformers import AutoTokenizer

from rlexp.errors import RunError
from rlexp.modeling.logprobs import tempered
from rlexp.report.findings import Result
from rlexp.report.runs import read_runs
from rlexp.report.verdicts import judge
from rlexp.runtime.trainer_client import ScorerClient
from tests import oracle, tiny
from tests.commands import DIGITS, read_lines, small, train, write_lines

PAIRS = [
    {"prompt": "Say ab. ", "chosen": "abab xab", "rejected": "no"},
    {"prompt": "And again?", "chosen": "xx ab", "rejected": "never ab"},
]


def column(metrics, name):
    return [step[name] for step in metrics if name in step]


def pairs_run(folder, tmp_path, *overrides):
    data = f"dataset.path={write_lines(tmp_path / 'pairs.jsonl', PAIRS)}"
    options = ("algorithm=dpo", "dataset=file", data, "eval.every=0", "train.batch_size=2")
    return train(tmp_path / "run", *small(folder, *options, *overrides))


@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "mixtral", pytest.param("minimax", marks=pytest.mark.slow)]
)
def test_grpo_raises_reward_with_no_mismatch(model_folder, tmp_path, family):
    metrics = train(tmp_path, *small(model_folder(family), "train.steps=12", "eval.every=5"))
    assert [step["step"] for step in metrics if "validation/reward" in step] == [0, 5, 10, 12]
    rewards = column(metrics, "train/reward")
    assert fmean(rewards[-3:]) > rewards[0] + 0.2
    assert 1 < max(column(metrics, "train/token_mult_prob_error")) < 1.0001


def test_the_kl_penalty_starts_at_zero_and_later_updates_are_clipped(model_folder, tmp_path):
    penalty = column(
        train(tmp_path / "a", *small(model_folder(), "algorithm.kl_coef=0.1")), "train/kl_penalty"
    )
    assert penalty[0] < 1e-9 < 1e-3 < penalty[-1]
    metrics = train(tmp_path / "b", *small(model_folder(), "algorithm.updates_per_rollout=3"))
    assert min(column(metrics, "train/clip_fraction")) > 0
    assert max(column(metrics, "train/token_mult_prob_error")) < 1.0001


def test_a_seed_repeats_and_another_differs(model_folder, tmp_path):
    def completions(name, seed):
        train(tmp_path / name, *small(model_folder(), f"seed={seed}", "dataset.shuffle=false"))
        return column(read_lines(tmp_path / name / "samples.jsonl"), "completion_ids")

    assert completions("a", 0) == completions("b", 0) != completions("c", 1)


def test_many_steps_with_no_variance_get_a_warning(model_folder, tmp_path, capsys):
    options = ("dataset.reward=exact", "train.steps=10", "eval.every=0")
    assert set(column(train(tmp_path, *small(model_folder(), *options)), "train/grad_norm")) == {0}
    assert "rewards have not varied" in capsys.readouterr().err


def test_dpo_starts_at_ln_2_and_learns(model_folder, tmp_path, capsys):
    metrics = train(
        tmp_path, *small(model_folder(), "algorithm=dpo", "train.steps=30", "train.lr=3e-3")
    )
    assert metrics[0]["validation/loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert metrics[1]["train/loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert metrics[1]["train/accuracy"] == 0
    assert fmean(column(metrics, "train/loss")[-10:]) < math.log(2)
    assert "saturate" not in capsys.readouterr().err


@pytest.mark.parametrize("layout", ["tp1", "tp2"])
def test_a_reference_scores_the_text_with_its_own_tokenizer(
    model_folder, tmp_path, capsys, on_layout
):
    words = tiny.tokenizer(template=None, merges=[("a", "b"), ("x", "x")])
    folder = tiny.save(tmp_path / "reference", "gpt2", words=words)
    options = (
        f"algorithm.reference={folder}",
        *on_layout,
        "algorithm.beta=1",
    )
    metrics = pairs_run(model_folder(), tmp_path, *options)

    stock, words = oracle.stock_model(folder), AutoTokenizer.from_pretrained(folder)
    for side in ("chosen", "rejected"):
        ids = [words.encode(pair[side] + "<eos>", add_special_tokens=False) for pair in PAIRS]
        prompts = [words.encode(pair["prompt"]) for pair in PAIRS]
        totals = [
            oracle.stock_logprobs(stock, *each).sum().item()
            for each in zip(prompts, ids, strict=True)
        ]
        assert column(metrics, f"train/ref_logp_{side}") == pytest.approx(
            [fmean(totals)] * 3, abs=1e-4
        )
    assert "starting margins already saturate" in capsys.readouterr().err


def test_the_reference_scores_each_pair_once_and_only_those_that_are_reached(
    model_folder, tmp_path, monkeypatch
):
    scored, score = [], ScorerClient.logprobs
    monkeypatch.setattr(
        ScorerClient, "logprobs", lambda *args: scored.extend(args[1].groups) or score(*args)
    )
    pairs_run(model_folder(), tmp_path, "train.steps=4")
    assert len(scored) == len(read_lines(tmp_path / "run" / "reference_logprobs.jsonl")) == 2
    train(tmp_path / "short", *small(model_folder(), "algorithm=dpo", "train.steps=2"))
    assert len(scored) == 2 + 2 * 4 + 16


def test_sft_lowers_the_held_out_loss(model_folder, tmp_path):
    metrics = train(tmp_path, *small(model_folder(), "algorithm=sft", "train.steps=20"))
    first, *_, last = column(metrics, "validation/loss")
    assert last < first / 2


def test_a_model_with_no_template_and_no_pad_token_trains(tmp_path):
    words = tiny.tokenizer(template=None)
    words.pad_token = None
    folder = tiny.save(tmp_path / "model", "llama", words=words, pad_token_id=None)
    assert min(column(train(tmp_path / "run", *small(folder)), "train/grad_norm")) > 0
    assert json.loads((tmp_path / "run" / "status.json").read_text())["state"] == "finished"


@pytest.mark.hub
@pytest.mark.parametrize("layout", [pytest.param("tp1", marks=pytest.mark.extra), "tp2"])
def test_smollm2_samples_what_stock_transformers_scores(tmp_path, on_layout):
    sizes = ("train.steps=3", "train.batch_size=2", "algorithm.group_size=4", "eval.every=0")
    options = ("dataset.reward=number+length", "cluster.device=cpu", "logger=none")
    metrics = train(tmp_path, *sizes, *options, *on_layout)
    assert max(column(metrics[:2], "train/grad_norm")) > 0
    assert max(column(metrics, "train/token_mult_prob_error")) < 1.0001
    stock = oracle.stock_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    for sample in read_lines(tmp_path / "samples.jsonl")[:8]:
        expected = oracle.stock_logprobs(stock, sample["prompt_ids"], sample["completion_ids"])
        assert sample["logprobs"] == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("action", ["warn", "stop"])
def test_a_mismatch_is_explained_and_its_worst_sequences_saved(
    model_folder, tmp_path, monkeypatch, capsys, action
):
    monkeypatch.setattr("rlexp.generation.engine.tempered", lambda *a: tempered(*a) / 0.7)
    with pytest.raises(RunError, match="Likely causes") if action == "stop" else nullcontext():
        train(tmp_path, *small(model_folder(), f"backend.on_mismatch={action}"))
    assert capsys.readouterr().err.count("Likely causes") == (action == "warn")
    metrics, worst = (
        read_lines(tmp_path / "metrics.jsonl"),
        read_lines(tmp_path / "mismatches.jsonl"),
    )
    assert metrics[-1]["step"] == worst[-1]["step"] == (1 if action == "stop" else 3)
    gaps = [
        abs(g - p) for g, p in zip(worst[0]["logprobs"], worst[0]["trainer_logprobs"], strict=True)
    ]
    assert fmean(map(math.exp, gaps)) > metrics[1]["train/token_mult_prob_error"] > 1.05


def test_forced_tying_collapses_a_learned_task_while_the_error_stays_at_1(
    model_folder, tmp_path, capsys
):
    model = oracle.stock_model(model_folder("llama_untied"))
    words, optimizer = tiny.tokenizer(), torch.optim.Adam(model.parameters(), 1e-2)
    for number in range(40):
        chat = [{"role": "user", "content": f"What is {number} + {number * 7 % 20}?"}]
        prompt = words.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        reply = words.encode("12<end>", add_special_tokens=False)
        (-oracle.stock_logprobs(model, prompt, reply).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "learned")
    words.save_pretrained(tmp_path / "learned")

    rewards = {}
    for tied in ("null", "true"):
        options = (f"model.tie_word_embeddings={tied}", "train.lr=1e-4")
        metrics = train(tmp_path / tied, *small(tmp_path / "learned", *options))
        assert max(column(metrics, "train/token_mult_prob_error")) < 1.0001
        assert ("Expect reward to collapse" in capsys.readouterr().err) == (tied == "true")
        rewards[tied] = fmean(column(metrics, "train/reward"))
    assert rewards["true"] < 0.4 < 0.8 < rewards["null"]


@pytest.mark.parametrize("algorithm", ["dr_grpo", "dapo", "gspo", "rloo", "cispo"])
def test_each_of_the_family_raises_reward(model_folder, tmp_path, algorithm):
    options = (f"algorithm={algorithm}", "algorithm.updates_per_rollout=2", "train.steps=8")
    rewards = column(train(tmp_path, *small(model_folder(), *options)), "train/reward")
    assert rewards[-1] > rewards[0] + 0.2


def test_dynamic_sampling_replaces_flat_groups_within_its_tries_and_resumes(model_folder, tmp_path):
    rows = [{"prompt": f"Row {n}", "hard": n % 3 != 0 or n > 8} for n in range(30)]
    data = f"dataset.path={write_lines(tmp_path / 'rows.jsonl', rows)}"
    options = (
        "dataset=file",
        data,
        f"{DIGITS}_unless_hard",
        "dataset.shuffle=false",
        "eval.every=0",
    )
    sizes = ("algorithm=dapo", "train.batch_size=2", "sampling.max_new_tokens=12", "train.lr=0.0")
    train(tmp_path / "run", *small(model_folder(), *options, *sizes, "train.steps=1"))
    metrics = train(tmp_path / "run", f"resume={tmp_path}/run", "train.steps=3")
    assert column(metrics, "train/rollouts") == [2, 3, 3]
    assert column(metrics, "train/flat_groups") == pytest.approx([2 / 4, 5 / 6, 1])
    samples = read_lines(tmp_path / "run/samples.jsonl")[::8]
    assert [(s["step"], s["prompt"][4:]) for s in samples] == [
        (1, "0"),
        (1, "3"),
        (2, "6"),
        (3, "10"),
        (3, "11"),
    ]


def test_truncated_completions_can_be_left_out(model_folder, tmp_path):
    options = ("algorithm.mask_truncated=true", "sampling.max_new_tokens=1", "train.steps=1")
    metrics = train(
        tmp_path,
        *small(model_folder(), *options, "algorithm.group_size=3", "eval.every=0", "seed=1"),
    )
    assert (metrics[0]["train/truncation_rate"], metrics[0]["train/grad_norm"]) == (1, 0)
    assert metrics[0]["train/flat_groups"] < 1


def test_a_run_of_no_steps_scores_every_row_with_pass_at_k(model_folder, tmp_path, capsys):
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": f"Row {n}"} for n in range(5)])
    options = ("dataset=file", f"dataset.path={data}", "dataset.eval_size=null", "train.steps=0")
    sampling = (
        "eval.samples=4",
        "eval.temperature=1",
        "eval.pass_reward=0.2",
        "sampling.max_new_tokens=8",
    )
    (found,) = train(tmp_path / "run", *small(model_folder(), *options, *sampling))
    samples = read_lines(tmp_path / "run/samples.jsonl")
    passes = [sample["reward"] >= 0.2 for sample in samples]
    assert len(samples) == 20
    assert found["validation/pass@1"] == pytest.approx(fmean(passes))
    assert found["validation/pass@4"] == fmean(any(passes[i : i + 4]) for i in range(0, 20, 4))
    assert "pass@2" in capsys.readouterr().out
    assert "".join(samples[0]["tokens"]) == tiny.tokenizer().decode(samples[0]["completion_ids"])


def test_tensorboard_gets_the_metrics(model_folder, tmp_path):
    metrics = train(tmp_path, *small(model_folder(), "logger=tensorboard"))
    data, logged = next(tmp_path.glob("tensorboard/events.*")).read_bytes(), {}
    while data:  # each record: its length, a checksum, the event, a checksum
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        logged |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    found = [logged["train/reward", step] for step in (1, 2, 3)]
    assert found == pytest.approx(column(metrics, "train/reward"))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["grpo", "dpo", "sft"])
def test_exact_runs_are_reported_as_bit_identical(model_folder, tmp_path, algorithm):
    for budget in (20, 2000):
        exact = ("numerics=exact", f"algorithm={algorithm}", f"train.micro_batch_tokens={budget}")
        sizes = ("dataset.eval_size=7", f"backend.max_sequences={budget // 7}")
        train(tmp_path / str(budget), *small(model_folder(), *exact, *sizes))
    passed = [v.text for v in judge(read_runs([tmp_path])) if v.result is Result.PASS]
    assert any("bit-identical" in text for text in passed)
