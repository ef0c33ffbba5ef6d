"""Whole runs with tools and dialogues, on tiny models."""

import itertools
import random

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import rlexp
from rlexp.doctor.examination import examine
from rlexp.errors import UsageError
from rlexp.modeling.caches.paged import PagedCache
from rlexp.plan.compose import compose_config
from rlexp.report.diff import show_diff
from tests import oracle, tiny
from tests.commands import plan, read_lines, small, train, write_lines
from tests.episodes.playing import AGENTS, call, tools
from tests.fixtures import agents

CHATTER = f"environment.dialogue={AGENTS}:Chatter", "dataset.reward=null"
SIZES = "sampling.max_new_tokens=60", "sampling.stop=[e,t,a,o,i,n,s,r]", "train.batch_size=2"
SIZES += ("algorithm.group_size=4", "dataset.eval_size=4")


def save_caller(folder, seed=0):
    """Some tokens are whole calls, so that a random model makes them."""
    words = tiny.tokenizer()
    words.add_tokens([call("late", a=9), call("late", a=99), call("late", a=999), "<tool_call>"])
    words.add_tokens([call("late", a="?"), call("absent")])
    return tiny.save(folder, "llama", seed=seed, words=words, max_position_embeddings=512)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


def run(folder, out, *overrides, **inputs):
    chosen = {each.partition("=")[0] for each in overrides}
    sizes = (each for each in SIZES if each.partition("=")[0] not in chosen)
    return train(out, *small(folder, *sizes, *overrides), **inputs)


def turns_of(sample):
    mask = sample["loss_mask"]
    return sum(now > before for before, now in zip([0, *mask], mask, strict=False))


@pytest.mark.parametrize("name", ["Chatter", "Unseeded"])
def test_a_runs_update_is_stocks_on_the_ids_as_sampled(tmp_path, name):
    """With a huge epsilon, AdamW's first update is the gradient, scaled."""
    words = tiny.tokenizer(merges=list(itertools.product("0123456789", repeat=2)))
    folder = tiny.save(tmp_path / "model", "llama", words=words, vocab_size=len(words))
    plain = "train.eps=1e3", "train.lr=1e3", "train.warmup_steps=0", "train.max_grad_norm=null"
    chosen = f"environment.dialogue={AGENTS}:{name}", "dataset.reward=null", "train.steps=1"
    more = "logger.samples_per_step=null", "algorithm.group_size=32", "eval.every=0"
    (metrics,) = run(folder, tmp_path / "run", *plain, *chosen, *more)
    samples, stock = read_lines(tmp_path / "run/samples.jsonl"), oracle.stock_model(folder)
    spelled = [words.encode("".join(s["tokens"]), add_special_tokens=False) for s in samples]
    assert any(ids != s["completion_ids"] for ids, s in zip(spelled, samples, strict=True))
    assert metrics["train/turns"] == sum(map(turns_of, samples)) / 64 > 2
    assert (len({tuple(s["prompt_ids"]) for s in samples}) > 2) == (name == "Unseeded")

    rewards = torch.tensor([s["reward"] for s in samples]).view(2, 32)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    count = sum(sum(s["loss_mask"]) for s in samples)
    for sample, advantage in zip(samples, advantages.flatten(), strict=True):
        logprobs = oracle.stock_logprobs(stock, sample["prompt_ids"], sample["completion_ids"])
        logprobs = logprobs * torch.tensor(sample["loss_mask"])
        assert sample["trainer_logprobs"] == pytest.approx(logprobs.tolist(), abs=1e-4)
        (-advantage * logprobs.sum() / count).backward()
    assert metrics["train/mean_gen_tokens_per_sample"] == count / 64
    norm = torch.cat([each.grad.flatten() for each in stock.parameters()]).norm()
    assert metrics["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    export = rlexp.export_model(tmp_path / "run", tmp_path / "out")
    trained = load_file(next(export.glob("*.safetensors")))
    name, weight = "model.layers.0.mlp.up_proj.weight", stock.model.layers[0].mlp.up_proj.weight
    assert oracle.relative_error(weight.detach() - trained[name], weight.grad) < 1e-3


@pytest.fixture(scope="module")
def exact(folder, tmp_path_factory):
    def exact(*overrides):
        out = tmp_path_factory.mktemp("exact") / "run"
        chosen = tools("late"), "numerics=exact", "sampling.max_new_tokens=100", "eval.every=0"
        metrics = run(
            folder, out, *chosen, "sampling.stop=[e,t,a]", "checkpoint.every=1", *overrides
        )
        return out, metrics

    return exact(), exact


def evidence(out):
    export = rlexp.export_model(
        out, out.parent / f"{out.name}_export", dtype="float32", overwrite=True
    )
    return read_lines(out / "samples.jsonl"), next(export.glob("*.safetensors")).read_bytes()


def test_exact_runs_with_delayed_tools_repeat_across_a_resume(exact, tmp_path):
    (out, metrics), _ = exact
    assert all(m["train/token_mult_prob_error"] == 1 and m["train/grad_norm"] > 0 for m in metrics)
    assert sum(m["train/tool_calls"] - m["train/tool_errors"] for m in metrics[1:]) > 0.2
    train(tmp_path / "fork", f"resume={out}/checkpoints/step_2")
    assert evidence(tmp_path / "fork") == evidence(out)


@pytest.mark.parametrize(
    "layout", ["tp2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("dp2", "pp2"))]
)
def test_they_have_the_same_bits_under_a_layout(exact, on_layout):
    (alone, _), run = exact
    assert evidence(run(*on_layout)[0]) == evidence(alone)


@pytest.mark.slow
def test_a_lora_run_is_scored_again_in_its_own_environment(folder, tmp_path):
    metrics = run(folder, tmp_path / "run", *CHATTER, "adapter=lora", "algorithm.kl_coef=0.1")
    assert all(m["train/token_mult_prob_error"] < 1.0001 for m in metrics[1:])
    assert metrics[-1]["train/kl_penalty"] > 0 and metrics[-1]["validation/turns"] > 1
    config = rlexp.load_config(f"model.name={tmp_path / 'run'}", "logger=none")
    (scored,) = rlexp.evaluate(config, out=tmp_path / "score").metrics
    for name in ("validation/reward", "validation/reward/Chatter", "validation/turns"):
        assert scored[name] == metrics[-1][name]
    held_out = read_lines(tmp_path / "run/held_out_samples.jsonl")
    assert any("<user>ab" in each["turns"][1] for each in held_out if "turns" in each)


@pytest.mark.slow
def test_a_teacher_scores_only_the_students_tokens(folder, tmp_path):
    teacher = save_caller(tmp_path / "teacher", seed=1)
    chosen = "algorithm=distill", f"algorithm.teacher={teacher}", "train.steps=1", "eval.every=0"
    (metrics,) = run(folder, tmp_path / "run", *CHATTER, *chosen, "logger.samples_per_step=null")
    models, gaps, ends = list(map(oracle.stock_model, (folder, teacher))), [], [0, 2]
    for s in read_lines(tmp_path / "run/samples.jsonl"):
        ids, scored = s["completion_ids"], []
        for model in models:
            logprobs = oracle.stock_logits(model, s["prompt_ids"], ids).detach().log_softmax(-1)
            logprobs[:, ends] = logprobs[:, ends].logsumexp(-1, keepdim=True)  # They count as one.
            scored.append(logprobs[range(len(ids)), ids])
        gaps.append((scored[0] - scored[1])[torch.tensor(s["loss_mask"]) == 1])
    assert metrics["train/teacher_kl"] == pytest.approx(torch.cat(gaps).mean().item(), rel=1e-4)


@pytest.mark.slow
def test_a_class_and_a_tool_can_come_from_python(folder, tmp_path):
    bonus = 5

    class Local:
        def reset(self, **row):
            self.bonus = bonus

    def reward(environments, completions, **_):
        assert all(isinstance(each, Local) for each in environments)
        return [
            each.bonus + len(turns) for each, turns in zip(environments, completions, strict=True)
        ]

    rows = [{"prompt": [{"role": "user", "content": f"{n}?"}]} for n in range(9)]
    given = {"tools": [agents.late], "environment_factory": Local, "rewards": [reward]}
    overrides = "train.steps=1", "eval.every=0", "sampling.max_new_tokens=150", "sampling.stop=null"
    (metrics,) = run(folder, tmp_path / "run", *overrides, dataset=rows, **given)
    assert metrics["train/reward"] >= 5 + 2 * metrics["train/turns"] - 1 > 6


def test_a_run_that_its_environment_stops_is_saved_and_an_edit_is_noticed(folder, tmp_path, capsys):
    code = "class Game:\n  def reset(self, n, **_): assert n < 2\n  def step(self, text): pass\n"
    (file := tmp_path / "game.py").write_text(code)
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": f"{n}?", "n": n} for n in range(4)])
    chosen = f"environment.dialogue={file}:Game", f"dataset.path={rows}", "dataset.shuffle=false"
    with pytest.raises(UsageError, match=r"Game\.reset raised AssertionError.*jsonl, line [34]"):
        run(folder, tmp_path / "run", *chosen, "eval.every=0")
    assert torch.is_grad_enabled()
    file.write_text(code.replace("n < 2", "True"))
    assert len(train(tmp_path / "run", f"resume={tmp_path / 'run'}")) == 3
    assert f"the environment have changed since step 1 ({file})" in capsys.readouterr().err


GAME = """
import pathlib, tempfile
from . import helper

class Game:
    def reset(self, number, **_):
        self.folder = tempfile.TemporaryDirectory(dir=pathlib.Path(__file__).parent)
        self.wrapper = helper.Wrapper()
        return f"Say {number}."

    def step(self, text):
        pathlib.Path(self.folder.name, "said").write_text(text)

    def get_reward(self):
        return 2

    def __del__(self):
        pathlib.Path(self.folder.name, "said").unlink()
"""
HELPER = """
class Wrapper:
    def __init__(self):
        self.inner = []

    def __getattr__(self, name):
        return getattr(self.inner, name)
"""
READER = """
import pathlib

def same(environments, completions, **_):
    said = [pathlib.Path(each.folder.name, "said").read_text() for each in environments]
    return [text == turns[-1]["content"] for text, turns in zip(said, completions)]
"""


def test_an_environment_supplies_prompt_and_reward_and_lives_until_it_is_graded(
    folder, tmp_path, monkeypatch
):
    (package := tmp_path / "games").mkdir()
    files = {
        "__init__": "from .game import Game",
        "game": GAME,
        "helper": HELPER,
        "../read": READER,
    }
    for name, code in files.items():
        (package / f"{name}.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    rows = write_lines(tmp_path / "rows.jsonl", [{"number": n} for n in range(4)])
    chosen = "environment.dialogue=games.game:Game", "dataset=file", f"dataset.path={rows}"
    assert compose_config(chosen).dataset.reward is None
    assert rlexp.load_config(*chosen, "dataset.reward=number").dataset.reward == "number"
    reward = f"dataset.reward={tmp_path}/read.py:same"
    metrics = run(folder, tmp_path / "run", *chosen, reward, "eval.every=0", "train.steps=2")
    assert [each["train/reward"] for each in metrics] == [3, 3]
    assert read_lines(tmp_path / "run/samples.jsonl")[0]["prompt"].startswith("Say ")
    assert not list(package.glob("tmp*"))


@pytest.mark.slow
def test_diff_blames_an_environment_that_does_not_repeat(folder, tmp_path, capsys):
    for name in "ab":
        chosen = f"environment.dialogue={AGENTS}:Fickle", "dataset.reward=null", "train.steps=1"
        run(folder, tmp_path / name, *chosen, "eval.every=0")
    assert show_diff(tmp_path / "a", tmp_path / "b")
    assert "at step 1, in what the environment answered" in capsys.readouterr().out


def test_the_doctor_finds_a_fault_that_only_later_turns_show(folder, monkeypatch):
    planned = plan(*small(folder, tools("multiply")))

    def failures():
        return [check.name for check in examine(planned) if not check.passed]

    assert failures() == []
    places = PagedCache._places

    def first_page_only(cache, sequences, spans):
        found = places(cache, sequences, spans)
        is_history = spans[0].stop < cache.lengths[sequences[0]]
        return found * torch.tensor([[0], [1]]) if is_history else found

    monkeypatch.setattr(PagedCache, "_places", first_page_only)
    assert failures() == ["generator over two turns"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["environment=lookup", "algorithm=sft"], "samples nothing"),
        (["dataset=lookup"], "Add environment=lookup"),
        (["environment.max_turns=3"], "needs something that answers"),
        (["environment.factory=a.py:A", "environment.dialogue=a.py:B"], "one class"),
        ([tools("late"), "dataset.reward=null"], "needs a reward"),
        (
            ["environment.factory=tests.fixtures.agents:Silent", "dataset.reward=null"],
            "no get_reward",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused(folder, overrides, message):
    with pytest.raises(UsageError, match=message):
        plan(*small(folder, *overrides))


@pytest.mark.hub
@pytest.mark.extra
def test_a_real_model_learns_to_look_up_and_is_at_chance_when_the_tool_is_noise(tmp_path):
    sizes = "train.steps=4", "dataset.eval_size=32", "logger=none", "cluster.device=cpu"
    metrics = train(tmp_path / "run", "environment=lookup", *sizes)
    assert metrics[-1]["validation/reward"] > metrics[0]["validation/reward"] + 0.3
    assert all(each["train/token_mult_prob_error"] < 1.0001 for each in metrics[1:])

    def lookup(item: str) -> int:
        """Finds the shelf that an item is on.

        Args:
            item: Its colour and name.
        """
        return random.randint(10, 99)

    config = rlexp.load_config(f"model.name={tmp_path / 'run'}", "logger=none")
    (noisy,) = rlexp.evaluate(config, out=tmp_path / "noise", tools=[lookup]).metrics
    assert noisy["validation/tool_calls"] > 0.5 and noisy["validation/reward"] < 0.1


def test_close_is_no_tool_and_is_called_for_every_episode(folder, tmp_path):
    rows = [{"prompt": "Count.", "log": str(log := tmp_path / "log")}]
    chosen = f"environment.factory={AGENTS}:Closing", "dataset.reward=null", "eval.every=0"
    run(folder, tmp_path / "run", *chosen, "train.steps=1", dataset=rows)
    assert log.read_text() == "closed\n" * 8
    prompt = read_lines(tmp_path / "run/samples.jsonl")[0]["prompt_ids"]
    shown = AutoTokenizer.from_pretrained(folder).decode(prompt)
    assert "increment" in shown and "close" not in shown
