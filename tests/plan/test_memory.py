"""`rlexp plan`'s estimate, its verdict and its remedies."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import memory, workloads
from benchmarks.shapes import config_of
from rlexp import load_config
from rlexp.errors import UsageError
from rlexp.generation.vllm.limits import kv_values_per_token, takes_tp_size
from rlexp.modeling.caches.reads import PAGE
from rlexp.plan.memory.checks import check_room, estimate_run
from rlexp.plan.memory.estimate import GIB
from rlexp.plan.memory.lengths import Lengths
from rlexp.plan.memory.summary import show_plan
from tests import tiny
from tests.commands import plan, rlexp, small, train, write_lines
from tests.ranks import Rig, worker_spec

QWEN = {"model_type": "qwen2", "num_hidden_layers": 28, "max_position_embeddings": 32768}
SHAPES = {
    "1.5B": {"hidden_size": 1536, "intermediate_size": 8960, "vocab_size": 151936}
    | {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True},
    "7B": {"hidden_size": 3584, "intermediate_size": 18944, "vocab_size": 152064}
    | {"num_attention_heads": 28, "num_key_value_heads": 4, "tie_word_embeddings": False},
    "14B": {"hidden_size": 5120, "intermediate_size": 13824, "vocab_size": 152064}
    | {"num_attention_heads": 40, "num_key_value_heads": 8, "num_hidden_layers": 48},
}


@pytest.fixture
def shaped(tmp_path_factory):
    """Makes a folder that has only a model's config."""

    def folder(shape, **changes):
        file = tmp_path_factory.mktemp("shape") / "config.json"
        file.write_text(json.dumps(QWEN | SHAPES[shape] | changes))
        return file.parent

    return folder


@pytest.fixture
def planned(shaped, capsys):
    """Plans GRPO on a model's shape. Returns whether it fits, and what was printed."""

    def show(shape, *overrides, **hardware):
        model = f"model.name={shaped(shape)}"
        config = load_config(model, "sampling.max_new_tokens=1024", *overrides)
        return show_plan(config, 8, tokens=512, **hardware), capsys.readouterr().out

    return show


def state_and_peak(printed):
    return tuple(map(float, re.search(r"([\d.]+) GiB +([\d.]+) GiB\n", printed).groups()))


@pytest.mark.parametrize(
    ("shape", "backend", "card"),
    [("1.5B", "vllm", 24), pytest.param("7B", "vllm", 80, marks=pytest.mark.slow)],
)
def test_every_remedy_fits_when_it_is_followed(planned, shape, backend, card):
    fits, printed = planned(shape, f"backend={backend}", gpu_memory=card)
    remedies = [line.split() for line in re.findall(r"Add:\n(.*)", printed)]
    assert not fits and len(remedies) == 4
    assert ["adapter=lora"] in remedies
    for remedy in remedies:
        assert planned(shape, f"backend={backend}", *remedy, gpu_memory=card)[0]


@pytest.mark.extra
def test_grpo_on_14b_is_fitted_in_24_gb_by_a_4_bit_base(planned):
    fits, printed = planned("14B", "adapter=lora", gpu_memory=24 / 1.074)
    remedy = re.search(r"4-bit base.*Add:\n(.*)", printed)[1].split()
    assert not fits and "model.quantize=nf4" in remedy and "offload" not in str(remedy)
    fits, printed = planned("14B", "adapter=lora", *remedy, gpu_memory=24 / 1.074)
    # 13.2B parameters in 4.5 bits, 1.56B in 16, and 69M of the adapter at 16 bytes.
    assert fits and state_and_peak(printed)[0] == pytest.approx(6.92 + 2.9 + 1.03, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "new"), [("Qwen3.5-9B", 16384), ("Qwen3-30B-A3B", 1024)])
def test_a_hybrid_and_a_mixture_of_experts_are_fitted_on_one_node(tmp_path, capsys, shape, new):
    def show(*overrides):
        settings = f"sampling.max_new_tokens={new}", "parallelism.world_size=8", *overrides
        return show_plan(load_config(f"model.name={tmp_path}", *settings), 8, 80, tokens=1024)

    config_of(shape).save_pretrained(tmp_path)
    if not show():
        remedy = re.search(r"Add:\n(.*)", capsys.readouterr().out)[1]
        assert "world_size" not in remedy and show(*remedy.split())


def test_the_state_is_as_on_paper_and_the_peak_follows_the_completions(planned):
    """The model has 1,543.7 million parameters, and rank 16 adds 18.5 million."""
    short, long = (
        state_and_peak(planned("1.5B", "adapter=lora", f"sampling.max_new_tokens={n}")[1])
        for n in (512, 30_000)
    )
    assert short[0] == long[0] == round((2 * 1543.7e6 + 16 * 18.5e6) / GIB, 1)
    assert long[1] > 5 * short[1]
    with_kl = state_and_peak(planned("1.5B", "adapter=lora", "algorithm.kl_coef=0.1")[1])
    assert with_kl[0] < short[0] + 0.15


@pytest.mark.extra
def test_vllms_share_of_the_card_counts_and_must_hold_its_weights(planned):
    lora = ("adapter=lora", "backend=vllm")
    fits, printed = planned("1.5B", *lora, "backend.memory_fraction=0.9", gpu_memory=24)
    assert not fits and state_and_peak(printed)[1] > 0.9 * 24 + 3
    assert re.search(r"Add:\n +backend.memory_fraction=0.6\d?\n", printed)
    assert not planned("1.5B", *lora, "backend.memory_fraction=1", gpu_memory=24)[0]
    small_share = "backend.engine_args={gpu_memory_utilization:0.1}"
    fits, printed = planned("1.5B", *lora, small_share, gpu_memory=24)
    assert not fits and "the generator needs" in printed and "of its 2.4 GiB" in printed


def test_offloading_needs_host_memory(planned):
    fits, printed = planned("1.5B", "parallelism.cpu_offload=true", gpu_memory=24, host_memory=16)
    assert not fits and "host memory needs 26" in printed and "adapter=lora" in printed


def test_an_offloaded_reference_needs_host_memory_though_it_does_not_last(planned, shaped):
    """The reference has 6,526 million parameters in its layers, and 1,090 million outside."""
    dpo = "algorithm=dpo", "adapter=lora", "parallelism.cpu_offload=true"
    own, other = (
        float(re.search(r"Host memory: ([\d.]+)", planned("1.5B", *dpo, *more)[1])[1])
        for more in ([], [f"algorithm.reference={shaped('7B')}"])
    )
    assert other - own == pytest.approx((2 * 6526e6 + 4 * 1090e6) / GIB, abs=0.4)


def test_an_exact_teacher_keeps_no_copy_of_its_weights(planned, shaped):
    """The teacher has 7,616 million parameters."""
    teacher = "algorithm=distill", f"algorithm.teacher={shaped('7B')}"
    _, peak = state_and_peak(planned("1.5B", "adapter=lora", "numerics=exact", *teacher)[1])
    assert 4 * (1543.7e6 + 7616e6) / GIB < peak < (4 * 1543.7e6 + (4 + 3) * 7616e6) / GIB


def test_a_teacher_that_cannot_be_packed_makes_all_of_a_sequences_logits(planned, shaped):
    kinds = ["linear_attention", "full_attention"] * 14
    one = {"num_local_experts": 1, "num_experts_per_tok": 1}
    recurrent = shaped("1.5B", model_type="minimax", layer_types=kinds, **one)
    long = "algorithm=distill", "sampling.max_new_tokens=16000", "adapter=lora"
    long += ("train.activation_checkpointing=true",)
    packed, whole = (
        state_and_peak(planned("1.5B", *long, f"algorithm.teacher={teacher}")[1])[1]
        for teacher in (shaped("1.5B"), recurrent)
    )
    assert whole - packed > (2 + 4) * 16000 * 151936 / GIB


def test_a_reward_model_is_offered_a_gpu_of_its_own(planned, shaped):
    scorer = shaped("7B", architectures=["Qwen2ForSequenceClassification"], id2label={0: "score"})
    shared = "adapter=lora", f"dataset.reward=model:{scorer}", "dataset.reward_devices=0"
    fits, printed = planned("1.5B", *shared, gpu_memory=16)
    assert not fits and re.search(r"Add:\n +dataset.reward_devices=1\n", printed)


def test_a_plan_neither_passes_nor_offers_what_a_run_refuses(planned):
    with pytest.raises(UsageError, match="its context is 32768 tokens"):
        planned("1.5B", "sampling.max_new_tokens=40000")
    unmerged = "backend=vllm", "backend.dtype=float32", "backend.merge_adapter=false"
    fits, printed = planned("1.5B", *unmerged, gpu_memory=24)
    assert not fits and "Add:" in printed and "adapter=lora" not in printed


def test_the_command_exits_1_where_it_does_not_fit(model_folder):
    result = rlexp("plan", "--host-memory", "0.1", *small(model_folder()))
    assert result.returncode == 1 and "No settings that were tried fit" in result.stdout
    assert rlexp("plan", "--gpu-memory", "nan").returncode == 2
    with pytest.raises(UsageError, match="give --host-memory"):
        show_plan(load_config(*small(model_folder())), 8, gpu_memory=24)


def test_lengths_are_the_rows_own(model_folder, tmp_path):
    rows = [{"prompt": "Q" * n, "chosen": "a" * 2 * n, "rejected": "b"} for n in (5, 20, 1, 9)]
    data = f"dataset.path={write_lines(tmp_path / 'rows.jsonl', rows)}"
    settings = ("algorithm=dpo", "dataset=file", data, "eval.every=0", "dataset.shuffle=false")
    found = plan(*small(model_folder(), *settings, "train.batch_size=2"))
    # The template adds 5 tokens to a prompt, and 1 to a reply.
    assert Lengths.of(found.config, found.dataset) == Lengths(25, 41, (10 + 13) + (25 + 43), 2, 0)


def test_long_held_out_prompts_count(model_folder, tmp_path, capsys):
    def settings(length):
        trained, held_out = (
            write_lines(tmp_path / name, [{"prompt": f"{text}{n}"} for n in range(8)])
            for name, text in (("train.jsonl", "Q"), ("eval.jsonl", "Z" * length))
        )
        files = "dataset=file", f"dataset.path={trained}", f"dataset.eval_path={held_out}"
        folder = model_folder(max_position_embeddings=4096)
        return small(folder, *files, "sampling.max_new_tokens=2", "dataset.eval_size=8")

    short, long = (estimate_run(plan(*settings(length))).peak for length in (1, 3000))
    assert long - short > 8 * 3000 * 4 * kv_values_per_token(tiny.config("llama"), 1)
    show_plan(load_config(*settings(3000)), 8)
    assert "up to 7 + 2 tokens, or 3,006 + 2 in an evaluation" in capsys.readouterr().out


@pytest.mark.parametrize("samples", [1, 8])
def test_the_cache_is_counted_as_the_pages_that_decoding_fills(model_folder, samples):
    folder, prompts, length, new = model_folder(max_position_embeddings=4096), 4, 500, 40
    spec = worker_spec(folder)
    arrivals = {n: (5 + n // samples,) * length for n in range(prompts * samples)}
    with Rig.alone(spec).model.decoder(2048) as decoder:
        decoder.reserve(len(arrivals) * (length + new), length + new)
        for _ in range(new):
            decoder.step(arrivals, lambda running, _: [5] * len(running))
            arrivals = {}
        filled = decoder._cache._opened * PAGE
    _, counted = Lengths(length, new, 0, prompts, samples).in_cache(spec.backend, 1, PAGE)
    assert counted == filled


def test_an_environments_processes_count_and_its_text_is_said_not_to(model_folder, capsys):
    dialogue = f"environment.dialogue={workloads.__file__}:ThreeTurns", "train.batch_size=32"
    few, many = (
        estimate_run(plan(*small(model_folder(), *dialogue, f"environment.workers={n}"))).host
        for n in (56, 1000)
    )
    assert many - few == (32 * 8 - 56) * 2 * 2**20
    show_plan(load_config(*small(model_folder(), *dialogue)), 8)
    assert "reset may add up to 8,000 tokens" in capsys.readouterr().err


def test_a_run_that_cannot_fit_is_refused_and_one_that_may_not_is_warned(
    model_folder, tmp_path, monkeypatch
):
    found = plan(*small(model_folder()))
    host = estimate_run(found).host
    monkeypatch.setattr("rlexp.plan.memory.checks.machine_bytes", lambda: host - 1)
    assert "may not fit" in check_room(found, estimate_run(found))[0]
    monkeypatch.setattr("rlexp.plan.memory.checks.machine_bytes", lambda: int(host / 1.6))
    with pytest.raises(UsageError, match="cannot fit: a node's host memory.* rlexp plan"):
        train(tmp_path / "run", *small(model_folder()))
    assert not (tmp_path / "run").exists()


def test_a_gpu_that_cannot_hold_the_run_is_named(model_folder, monkeypatch):
    found = plan(*small(model_folder()))
    found = replace(found, placement=replace(found.placement, device="cuda"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    card = SimpleNamespace(total_memory=2 * GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    assert check_room(found, estimate_run(found)) == []
    card.total_memory = GIB // 4
    with pytest.raises(UsageError, match="cannot fit: a trainer's GPU needs"):
        check_room(found, estimate_run(found))


@pytest.mark.hub
@pytest.mark.xdist_group("real_peaks")
@pytest.mark.parametrize(
    ("case", "adapter"),
    [
        pytest.param(case, adapter, marks=() if adapter == usual else pytest.mark.extra)
        for case, usual in [
            ("SFT, 200 tokens", "lora"),
            ("GRPO, 40 + 16 tokens", "none"),
            ("SFT, 2,000 tokens", None),
        ]
        for adapter in ("none", "lora")
    ],
)
def test_the_estimate_is_within_a_fifth_of_the_measured_peak(tmp_path, case, adapter):
    estimated, measured = memory.compare(case, tmp_path, f"adapter={adapter}")
    assert estimated == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma4", "deepseek_v3"])
def test_the_cache_is_counted_as_the_keys_and_values_that_reach_attention(family, monkeypatch):
    attend, seen = torch.nn.functional.scaled_dot_product_attention, []

    def counting(query, key, value, *args, **kwargs):
        seen.append(key.numel() + value.numel())
        return attend(query, key, value, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counting)
    config = tiny.config(family)
    AutoModelForCausalLM.from_config(config)(torch.tensor([[7]]))
    assert kv_values_per_token(config, 1) == sum(seen)


def test_a_model_whose_layers_differ_is_planned_and_trained(model_folder, tmp_path):
    assert [takes_tp_size(tiny.config("gemma4"), size) for size in (2, 3)] == [True, False]
    last = train(tmp_path / "run", *small(model_folder("gemma4"), "eval.every=0"))[-1]
    assert last["train/token_mult_prob_error"] < 1.0001 and last["train/grad_norm"] > 0
