"""Whole runs with agents, on tiny models."""

import itertools
import json
from importlib import import_module

import pytest
import torch
from safetensors.torch import load_file

import rlexp
from rlexp.errors import UsageError
from rlexp.modeling.decoder import PackedDecoder
from rlexp.modeling.packed import PackedModel
from rlexp.plan.compose import compose_config
from rlexp.plan.memory.summary import show_plan
from rlexp.report.diff import show_diff
from rlexp.tracking.folder import read_object
from tests import oracle, tiny
from tests.agents.stage import PLAYERS
from tests.commands import read_lines, results, small, train
from tests.fixtures import players
from tests.runtime.refits import EVEN

FORKING = f"environment.agent={PLAYERS}:forking"
SIZES = "train.batch_size=2", "algorithm.group_size=4", "dataset.eval_size=2", "train.steps=2"
ONE_STEP = "train.steps=1", "eval.every=0", "logger.samples_per_step=null"
NO_BOS = tiny.TEMPLATE.removeprefix("{{ bos_token }}")  # Contexts then share no first token.


@pytest.fixture(scope="module")
def folder(model_folder):
    return model_folder(max_position_embeddings=512)


def run(folder, out, *overrides, **inputs):
    chosen = {each.partition("=")[0] for each in overrides}
    sizes = (each for each in SIZES if each.partition("=")[0] not in chosen)
    return train(out, *small(folder, *sizes, *overrides), **inputs)


def episodes_of(file):
    lines = itertools.groupby(read_lines(file), lambda line: (line["step"], line["episode"]))
    return [list(contexts) for _, contexts in lines]


@pytest.mark.parametrize("average", ["token", "sequence"])
def test_the_loss_and_gradient_of_a_fork_and_a_fresh_context_are_stocks(tmp_path, average):
    """With a huge epsilon, AdamW's first update is the gradient, scaled."""
    merges = list(itertools.product("0123456789", repeat=2))
    words = tiny.tokenizer(NO_BOS if average == "token" else tiny.TEMPLATE, merges)
    folder = tiny.save(tmp_path / "model", "llama", words=words, vocab_size=len(words))
    plain = "train.eps=1e3", "train.lr=1e3", "train.warmup_steps=0", "train.max_grad_norm=null"
    chosen = FORKING, f"algorithm.average={average}", "train.micro_batch_tokens=200"
    (metrics,) = run(folder, tmp_path / "run", *ONE_STEP, *plain, *chosen)
    episodes, stock = episodes_of(tmp_path / "run/samples.jsonl"), oracle.stock_model(folder)
    assert [sorted(each["fork"] for each in contexts)[0] for contexts in episodes] == [""] * 8
    assert (metrics["train/contexts"], metrics["train/turns"]) == (3, 4)
    assert metrics["train/forks/branch"] == 1 and metrics["train/token_mult_prob_error"] < 1.0001

    rewards = torch.tensor([contexts[0]["reward"] for contexts in episodes]).view(2, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    counts, loss = [sum(sum(each["loss_mask"]) for each in contexts) for contexts in episodes], 0
    for contexts, advantage, count in zip(episodes, advantages.flatten(), counts, strict=True):
        for each in contexts:
            logprobs = oracle.stock_logprobs(stock, each["prompt_ids"], each["completion_ids"])
            logprobs = logprobs[(mask := torch.tensor(each["loss_mask"]).bool())]
            assert torch.tensor(each["trainer_logprobs"])[mask].allclose(logprobs, atol=1e-4)
            ratios = (logprobs - logprobs.detach()).exp()
            loss -= advantage * ratios.sum() / (sum(counts) if average == "token" else 8 * count)
    loss.backward()
    assert metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    assert metrics["train/mean_gen_tokens_per_sample"] == sum(counts) / 8
    norm = torch.cat([each.grad.flatten() for each in stock.parameters()]).norm()
    assert metrics["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-4) and norm > 0
    export = rlexp.export_model(tmp_path / "run", tmp_path / "out")
    trained = load_file(next(export.glob("*.safetensors")))
    updates = {
        n: (p.detach() - trained[n]) * (1 + p.grad.abs() / 1e3) for n, p in stock.named_parameters()
    }
    oracle.assert_same_gradients(updates, {name: p.grad for name, p in stock.named_parameters()})


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_shared_beginnings_are_computed_once_on_both_sides(
    model_folder, tmp_path, monkeypatch, family
):
    prefilled, packed = [], []
    prefill, pack = PackedDecoder._prefill, PackedModel._pack
    monkeypatch.setattr(
        PackedDecoder,
        "_prefill",
        lambda s, ids, *a: prefilled.append(len(ids)) or prefill(s, ids, *a),
    )
    monkeypatch.setattr(PackedModel, "_pack", lambda s, b: packed.append(pack(s, b)) or packed[-1])
    rows = [{"prompt": "Read all of this. " * 20}]
    chosen = *ONE_STEP, FORKING, "train.batch_size=1", "train.micro_batch_tokens=900"
    folder = model_folder(family, max_position_embeddings=512)
    (metrics,) = run(folder, tmp_path / "run", *chosen, dataset=rows)
    lines = read_lines(tmp_path / "run/samples.jsonl")
    whole = [(*each["prompt_ids"], *each["completion_ids"]) for each in lines]
    distinct = len({ids[:end] for ids in whole for end in range(1, len(ids))})
    assert sum(map(len, whole)) > 4 * distinct and metrics["train/token_mult_prob_error"] < 1.0001
    assert len(packed[-1].ids) == distinct and sum(prefilled) < distinct


@pytest.fixture(scope="module")
def exact(folder, tmp_path_factory):
    def exact(*overrides):
        out = tmp_path_factory.mktemp("exact") / "run"
        run(
            folder, out, FORKING, "numerics=exact", "checkpoint.every=1", "eval.every=0", *overrides
        )
        return out

    return exact(), exact


def test_exact_runs_with_parallel_calls_repeat_across_a_resume_and_in_a_small_cache(
    exact, tmp_path
):
    out, _ = exact
    metrics, samples, _ = results(out)
    assert all(m["train/token_mult_prob_error"] == 1 and m["train/grad_norm"] > 0 for m in metrics)
    assert [each["context"] for each in samples] == [0, 1, 2] * (len(samples) // 3)
    train(tmp_path / "fork", f"resume={out}/checkpoints/step_1", "backend.max_sequences=3")
    assert results(tmp_path / "fork") == results(out) and not show_diff(out, tmp_path / "fork")


@pytest.mark.parametrize(
    "layout", ["tp2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("dp2", "pp2"))]
)
def test_they_have_one_hash_under_a_layout(exact, on_layout):
    alone, run = exact
    other = run(*on_layout)
    assert results(other)[1] == results(alone)[1]
    hashes = {read_object(each / "status.json")["weights"]["sha256"] for each in (alone, other)}
    assert len(hashes) == 1


@pytest.mark.parametrize("layout", ["tp1", pytest.param("cp2", marks=pytest.mark.slow)])
def test_faults_and_groups_that_never_call_lose_no_step(model_folder, tmp_path, on_layout):
    folder = model_folder("qwen3_moe", max_position_embeddings=512)
    chosen = "train.steps=4", "train.minibatches=2", "sampling.top_k=40", "adapter=lora"
    chosen += "algorithm.kl_coef=0.1", "logger.samples_per_step=null", "eval.every=0"
    metrics = run(folder, tmp_path / "run", *chosen, *on_layout, agent=players.patchy)
    episodes = episodes_of(tmp_path / "run/samples.jsonl")
    assert len(episodes) == 32 and {m["train/contexts"] for m in metrics} >= {0, 0.5}
    assert sum(m["train/agent_faults"] for m in metrics) == sum(
        bool(e["fault"]) for (e,) in episodes
    )
    assert {
        (e["reward"], len(e["completion_ids"])) for (e,) in episodes if "never" in e["fault"]
    } == {(None, 0)}
    assert any("No luck" in each["fault"] and each["reward"] <= 0 for (each,) in episodes)
    assert all(m.get("train/token_mult_prob_error", 1) < 1.0001 for m in metrics)
    assert any(m["train/grad_norm"] > 0 for m in metrics)
    assert any("raised, hung or never" in v.text for v in rlexp.compare(tmp_path / "run").verdicts)


@pytest.mark.slow
def test_a_stale_run_resumes_to_the_same_bits_and_is_scored_and_sampled_again(folder, tmp_path):
    chosen = FORKING, "numerics=exact", "train.staleness=1", "checkpoint.every=1", "train.steps=3"
    metrics = run(folder, out := tmp_path / "run", *chosen)
    assert [m["train/lag"] for m in metrics[1:]] == [0, 1, 1]
    train(tmp_path / "fork", f"resume={out}/checkpoints/step_2")
    assert results(tmp_path / "fork") == results(out)
    config = rlexp.load_config(f"model.name={out}", "logger=none", "numerics=exact")
    (scored,) = rlexp.evaluate(config, out=tmp_path / "score").metrics
    assert all(scored[n] == metrics[-1][n] for n in ("validation/reward", "validation/contexts"))
    rows = [{"prompt": "What is 1 + 1?"}]
    (line,) = read_lines(
        rlexp.generate(config, out=tmp_path / "a.jsonl", dataset=rows, agent=players.forking)
    )
    assert line["prompt"].startswith("Sum up") and line["completion"][0]["role"] == "assistant"


def test_custom_advantages_get_no_token_of_a_prompt(folder, tmp_path):
    def advantages(lengths, loss_mask, completion_ids):
        (tmp_path / "seen").write_text(json.dumps([lengths, completion_ids, loss_mask]))
        return [[1.0] * length for length in lengths]

    chosen = *ONE_STEP, FORKING, "train.batch_size=1"
    run(folder, tmp_path / "run", *chosen, advantages=advantages)
    episodes = episodes_of(tmp_path / "run/samples.jsonl")
    ids, masks = (
        [[value for each in contexts for value in each[name]] for contexts in episodes]
        for name in ("completion_ids", "loss_mask")
    )
    assert json.loads((tmp_path / "seen").read_text()) == [list(map(len, ids)), ids, masks]


def test_an_evaluation_says_on_how_many_prompts_the_agent_has_a_score(folder, tmp_path, capsys):
    def evaluate(*hows):
        chosen = f"environment.agent={PLAYERS}:as_told", "dataset.eval_size=null"
        config = rlexp.load_config(*small(folder, *chosen))
        rows = [{"id": n, "how": how, "value": 0} for n, how in enumerate(hows)]
        rlexp.evaluate(config, out=tmp_path / hows[0], dataset=rows)

    evaluate("works", "raises", "raises at once")
    assert "failed in 2 of the episodes.\nMean reward 0.000 on 2 prompts" in capsys.readouterr().out
    with pytest.raises(UsageError, match="failed in every episode"):
        evaluate("silent", "raises")


def test_a_function_from_python_may_have_a_client_in_its_module(folder, tmp_path, monkeypatch):
    (tmp_path / "with_client.py").write_text(
        "import openai\nclient = openai.OpenAI()\n"
        "def solve(prompt): return client.responses.create(model='', input=prompt).output_text"
    )
    monkeypatch.setenv("OPENAI_API_KEY", "the user's own")
    monkeypatch.syspath_prepend(tmp_path)
    (metrics,) = run(folder, tmp_path / "run", *ONE_STEP, agent=import_module("with_client").solve)
    assert (metrics["train/agent_faults"], metrics["train/contexts"]) == (0, 1)


@pytest.mark.vllm
def test_vllm_plays_agents(model_folder, tmp_path):
    folder = model_folder(**EVEN)
    metrics = run(folder, tmp_path / "run", FORKING, "backend=vllm", "eval.every=0")
    assert [m["train/contexts"] for m in metrics] == [3, 3]
    assert all(m["train/token_mult_prob_error"] < 1.0001 and m["train/grad_norm"] for m in metrics)


def test_the_plan_counts_the_processes_and_an_agent_takes_no_tools(folder, capsys):
    show_plan(compose_config(small(folder, FORKING, "dataset.eval_size=300")), 8)
    assert "up to 256 processes, which take 6.3 GiB" in capsys.readouterr().out
    with pytest.raises(UsageError, match="set dataset=lookup"):
        compose_config(["environment=lookup", FORKING])
