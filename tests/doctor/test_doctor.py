"""Each planted fault must be the first failure, and be named."""

import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.numpy import save

from rlexp.chat.endings import Ending, EndingFinder
from rlexp.chat.format import ChatFormat
from rlexp.doctor.examination import examine
from rlexp.doctor.stock import Bfloat16Products
from rlexp.doctor.training import TOLERANCES, Tolerance
from rlexp.doctor.worker import tracing
from rlexp.errors import UsageError
from tests import oracle, tiny
from tests.commands import plan, rlexp, small, write_lines
from tests.doctor import faults
from tests.doctor.faults import failures


@pytest.mark.parametrize(
    ("family", "override"),
    [
        ("llama", "numerics=exact"),
        ("llama", "model.tie_word_embeddings=false"),
        ("llama", "algorithm=dpo"),
        ("gemma2", "sampling.top_p=0.8"),
        ("gpt2", "sampling.temperature=1.3"),
        ("mixtral", "train.activation_checkpointing=true"),
        ("nemotron_h", "adapter=lora"),
        ("mistral3", "seed=1"),
        ("minimax", "seed=1"),
    ],
)
def test_a_sound_model_passes(model_folder, family, override):
    assert failures(model_folder(family), override) == []


@pytest.mark.parametrize(
    ("worker", "check", "cause"),
    [
        (faults.LostTie, "head tied after loading", "The tie is lost"),
        (faults.StaleGenerator, "generator after an update", "The generator is stale"),
        (
            faults.GeneratorIgnoresTemperature,
            "decoding",
            "generator samples at temperature 1, not 0.7",
        ),
        (
            faults.BothApplyTemperatureTwice,
            "log-prob",
            "trainer scores at temperature 0.49, not 0.7",
        ),
        (faults.GeneratorNeverStops, "generator stops", "past a stop token"),
        (faults.ShiftedPositions, "log-prob", "positions, so those are shifted"),
        (faults.ShiftedInTheCache, "decoding", "part at new token 2. Suspect shifted positions"),
        (faults.WrongWeight, "log-prob", "is model.layers.1.post_attention_layernorm, by 10.0%"),
        (faults.FrozenWeights, "the update", "do not reach the weights"),
    ],
)
def test_a_fault_in_the_model_is_named(model_folder, worker, check, cause):
    first, *_ = failures(model_folder(), worker=worker)
    assert first.name.startswith(check) and cause in first.cause


@pytest.mark.parametrize(
    ("family", "worker", "check", "cause"),
    [
        ("qwen3_moe", faults.ExpertGradientsGrowWithEachPass, "gradients", "experts.down_proj"),
        ("qwen3_moe", faults.GarbageInAnUnusedRow, "gradients", "experts.down_proj, with nan"),
        ("qwen3_moe", faults.RouterGradientNotSummed, "gradients", "mlp.gate.weight, with 0.5"),
        ("deepseek_v3", faults.RouterBiasIn16Bits, "log-prob", "is model.layers.1.mlp"),
        ("qwen3_moe", faults.RoutesShiftedByAToken, "generator's routes", "a shift by a token"),
        ("qwen3_moe", faults.RoutesOfOtherLayers, "generator's routes", "numbered otherwise"),
        ("qwen3_moe", faults.RoutesShiftedByAnMtpLayer, "generator's routes", "numbered otherwise"),
        ("qwen3_5", faults.StateLeaks, "log-prob", "through a recurrent state"),
        ("qwen3_5", faults.ConvolutionLeaks, "log-prob", "through a recurrent state"),
    ],
)
def test_a_fault_of_experts_or_recurrent_layers_is_named(
    model_folder, family, worker, check, cause
):
    first, *_ = failures(model_folder(family), worker=worker)
    assert first.name.startswith(check) and cause in first.cause


def test_routes_that_a_checkpoint_loses_are_named(model_folder, monkeypatch):
    def lossy(arrays):
        return save({name: each for name, each in arrays.items() if "routes" not in name})

    monkeypatch.setattr("rlexp.rollouts.stored.save", lossy)
    assert [check.name for check in failures(model_folder("qwen3_moe"))] == [
        "routes after a resume"
    ]


def test_an_adapter_that_the_generator_drops_on_experts_is_named(model_folder):
    worker = faults.GeneratorDropsTheExpertsAdapter
    first, *_ = failures(model_folder("qwen3_moe"), "adapter=lora", worker=worker)
    assert first.name.startswith("decoding") and "the weights" in first.cause


@pytest.mark.parametrize(
    ("layout", "worker", "cause"),
    [
        ("ep2", faults.ExpertGradientsTimesRanks, "experts.down_proj, with 2 times"),
        ("tp2", faults.ExpertsNotSummed, "(all-reduce) is missing"),
    ],
)
def test_a_fault_in_how_experts_are_shared_out_is_named(model_folder, on_layout, worker, cause):
    assert cause in failures(model_folder("qwen3_moe"), *on_layout, worker=worker)[0].cause


def test_gradients_that_are_not_finite_do_not_end_the_visit(model_folder):
    *_, last = failures(model_folder(), worker=faults.GradientsNotFinite)
    assert "skipped as not finite" in last.cause


def test_plain_texts_serve_as_prompts(tmp_path):
    words = tiny.tokenizer()
    words.backend_tokenizer.post_processor = None  # no BOS, so nothing comes before a text
    rows = write_lines(tmp_path / "rows.jsonl", [{"text": f"{n} and {n}"} for n in range(9)])
    data = ("algorithm=sft", "dataset=file", f"dataset.path={rows}", "eval.every=0")
    found = plan(*small(tiny.save(tmp_path / "model", "llama", words=words), *data))
    assert found.policy.reader.chat.prompt_ids(found.corpus.train[0].prompt) == ()
    assert [check.passed for check in examine(found)] == [True] * 14


def test_a_module_that_serves_two_kinds_of_layer_is_traced_for_each(model_folder):
    model = oracle.stock_model(model_folder("gemma3"))
    with tracing(model) as outputs:
        model(torch.tensor([[5, 6, 7]]))
    assert {f"model.rotary_emb({kind}_attention)" for kind in ("full", "sliding")} < set(outputs)


def test_a_doubled_bos_is_named_wherever_it_comes_from(model_folder, monkeypatch, tmp_path):
    words = tiny.tokenizer("{{ bos_token }}" + tiny.TEMPLATE)
    (found,) = failures(tiny.save(tmp_path, "llama", words=words))
    assert "BOS is doubled" in found.cause
    monkeypatch.setattr(ChatFormat, "start_ids", lambda s, _, t: tuple(s.tokenizer.encode(t)))
    first, second = failures(model_folder())
    assert "BOS is doubled" in first.cause and "From token 1" in second.cause


def test_a_lost_end_of_turn_is_named(model_folder, monkeypatch):
    monkeypatch.setattr(EndingFinder, "of_reply", lambda *_: Ending(0, "<end>\n"))
    (found,) = failures(model_folder())
    assert "['<end>'] end a turn" in found.cause


def test_a_model_that_does_not_fit_is_compared_on_a_few_layers(model_folder, monkeypatch):
    folder = model_folder("gemma2", layers=6)
    names = [check.name for check in examine(plan(*small(folder)), 2) if check.passed]
    assert {"log-probabilities against stock", "gradients against stock, 2 layers"} < set(names)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=0, total=2**34))
    names = [check.name for check in examine(plan(*small(folder))) if check.passed]
    assert len(names) == 15 and "log-probabilities against stock, 4 layers" in names
    with pytest.raises(UsageError, match="--layers can be 1 to 6"):
        failures(folder, layers=7)


@pytest.mark.slow
def test_the_command_exits_1_on_a_failure(tmp_path):
    folder = tiny.save(tmp_path, "llama", words=tiny.tokenizer("{{ bos_token }}" + tiny.TEMPLATE))
    result = rlexp("doctor", *small(folder), cwd=tmp_path)
    assert result.returncode == 1, result.stderr
    assert result.stdout.count("\nPASS") == 14
    assert "1 of 15 checks failed. Start with BOS: BOS is doubled" in result.stdout


def test_bfloat16_may_err_about_as_much_as_stock_does_and_no_more(model_folder, monkeypatch):
    monkeypatch.setitem(TOLERANCES, "bfloat16", Tolerance(1e-6, 1e-6, 0.05))
    found = partial(failures, model_folder(), "model.dtype=bfloat16")
    assert found() == []
    assert found(worker=faults.WrongWeight)[0].name == "log-probabilities against stock"
    cause = found(worker=faults.HalvedGradient)[0].cause
    assert round(float(re.findall(r"up_proj.weight, with (0\.\d+)", cause)[0]), 2) == 0.5


@torch.no_grad()
def test_rounded_products_are_those_of_autocast():
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(64, 64, bias=False), torch.randn(8, 64)
    with torch.autocast("cpu", torch.bfloat16):
        expected = layer(rows).float()
    with Bfloat16Products():
        actual = layer(rows)
    assert (
        oracle.relative_error(actual, expected) < oracle.relative_error(layer(rows), expected) / 10
    )
