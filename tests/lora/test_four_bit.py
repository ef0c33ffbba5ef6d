"""A base in NF4 under each layout, against PEFT on the model that bitsandbytes quantises."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import rlexp
from rlexp.doctor.examination import examine
from rlexp.errors import UsageError
from rlexp.kernels.nf4 import bitsandbytes
from rlexp.types import Distribution, Sampling
from tests import oracle, tiny
from tests.commands import plan, read_lines, small, train
from tests.lora.parity import GROUPS, LOSS, assert_matches_peft
from tests.modeling.exact.histories import REQUESTS, history, history_on_threads
from tests.ranks import Rig, lora_spec, on_ranks

NF4 = "model.quantize=nf4"
# Rows of whole blocks, which tp 2 and 3 cut within a block. In RAGGED, the blocks of down_proj
# run from one row into the next.
WIDE = {"hidden_size": 64, "intermediate_size": 320, "num_attention_heads": 8, "head_dim": 8}
WIDE |= {"num_key_value_heads": 2}
RAGGED = WIDE | {"intermediate_size": 53}
ROUTED = {
    "qwen3_moe": WIDE | {"moe_intermediate_size": 192},
    "gpt_oss": WIDE | {"intermediate_size": 192},
}


@pytest.fixture
def nf4_spec(adapter_folder):
    return lambda base, *more, **options: lora_spec(
        base, NF4, f"adapter.path={adapter_folder(base)}", *more, **options
    )


def rounded_experts_too(folder):
    """transformers quantises no experts, so here bitsandbytes rounds each matrix by itself."""
    model, functional = oracle.stock_model(folder), bitsandbytes().functional
    for name, weight in model.named_parameters():
        if name.endswith(("_proj", "_proj.weight")):
            is_turned = weight.ndim == 3 and model.config.model_type == "gpt_oss"
            for matrix in (weight.mT if is_turned else weight.view(-1, *weight.shape[-2:])).data:
                codes, state = functional.quantize_4bit(matrix.contiguous(), quant_type="nf4")
                matrix.copy_(functional.dequantize_4bit(codes, state))
    return model


def assert_samples_what_it_trains(rig, tolerance=1.0001):
    for _ in range(2):
        groups = rig.generate(REQUESTS, Sampling(Distribution(), 6, frozenset()))
        outcome = rig.train(oracle.as_examples(REQUESTS, groups), LOSS, 1e-2)
        assert oracle.prob_error(groups, outcome) < tolerance


@pytest.mark.parametrize(
    ("family", "shape", "size", "exact"),
    [
        ("llama", WIDE, 1, False),
        ("llama", WIDE, 2, False),
        ("llama_untied", RAGGED, 3, False),
        ("llama_untied", WIDE, 3, True),
        ("gpt2", {"n_embd": 64, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}, 1, False),
    ],
)
def test_it_matches_peft(model_folder, adapter_folder, nf4_spec, family, shape, size, exact):
    rig = Rig.on_threads(nf4_spec(base := model_folder(family, **shape), exact=exact), size)
    assert_matches_peft(rig, base, adapter_folder(base), oracle.nf4_model)
    assert_samples_what_it_trains(rig)


@pytest.mark.parametrize("targets", ["all-linear", "q_proj"])
def test_the_kernels_for_wide_layers_match_peft(model_folder, tmp_path, monkeypatch, targets):
    """Decoding has room for dequantised copies of only some of the weights."""
    monkeypatch.setattr("rlexp.kernels.copies.COPIED_BYTES", 200_000)
    monkeypatch.setattr("rlexp.kernels.linear.HAS_AVX512", True)
    monkeypatch.setattr("rlexp.kernels.linear.MKL_IS_TUNED", False)
    monkeypatch.setattr("rlexp.kernels.linear.SMALLEST_WEIGHT", 1)
    base, names = model_folder(**WIDE), targets if targets == "all-linear" else [targets]
    adapter = oracle.save_adapter(base, tmp_path, target_modules=names)
    rig = Rig.alone(lora_spec(base, NF4, f"adapter.path={adapter}"))
    assert_matches_peft(rig, base, adapter, oracle.nf4_model)
    assert_samples_what_it_trains(rig)


@pytest.mark.parametrize(
    "layout", ["dp2", "pp2", "cp2", "dp2 tp2", pytest.param("tp2 cuda", marks=pytest.mark.gpu)]
)
def test_a_layout_matches_peft(ranks_of, model_folder, adapter_folder, nf4_spec, layout):
    base, recomputes = model_folder(**WIDE), f"train.activation_checkpointing={'tp' in layout}"
    rig = on_ranks(ranks_of, layout, nf4_spec(base, recomputes))
    assert_matches_peft(rig, base, adapter_folder(base), oracle.nf4_model)
    assert rig.digest() == Rig.alone(nf4_spec(base)).digest()
    assert_samples_what_it_trains(rig)


@pytest.mark.parametrize("family", ROUTED)
@pytest.mark.parametrize("size", [1, 2])
def test_experts_match_peft(model_folder, adapter_folder, nf4_spec, family, size):
    rig = Rig.on_threads(nf4_spec(base := model_folder(family, **ROUTED[family])), size)
    assert_matches_peft(rig, base, adapter_folder(base), rounded_experts_too)
    assert_samples_what_it_trains(rig)
    assert rig.ask(lambda w: w.model.module.model.layers[0].mlp.experts.down_proj.itemsize) == 1


@pytest.mark.parametrize("layout", ["ep2 tp2"])
def test_experts_under_a_layout(ranks_of, model_folder, adapter_folder, nf4_spec, layout):
    base = model_folder("gpt_oss", **ROUTED["gpt_oss"])
    rig = on_ranks(ranks_of, layout, nf4_spec(base))
    assert_matches_peft(rig, base, adapter_folder(base), rounded_experts_too)
    assert_samples_what_it_trains(rig)
    exact = nf4_spec(base, exact=True)
    assert history(on_ranks(ranks_of, layout, exact)) == history_on_threads(exact)


def test_bfloat16_rounds_the_same_values(model_folder, nf4_spec):
    spec = nf4_spec(model_folder(**WIDE))
    narrow = Rig.alone(replace(spec, policy=replace(spec.policy, dtype="bfloat16")))
    found, expected = (rig.gradients(GROUPS, LOSS)[1] for rig in (narrow, Rig.alone(spec)))
    oracle.assert_same_gradients(found, expected, tolerance=0.2)
    assert_samples_what_it_trains(narrow, tolerance=1.05)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_codes_take_under_30_percent_and_no_pass_keeps_their_values(model_folder, dtype):
    base = model_folder(**WIDE)
    plain, packed = (Rig.alone(lora_spec(base, *more, dtype=dtype)) for more in ((), (NF4,)))
    own = [p for n, p in packed.model.module.named_parameters() if "_proj.weight" in n]
    values = [p for n, p in plain.model.module.named_parameters() if "_proj.weight" in n]
    assert sum(p.nbytes for p in own) == 0.28125 * 2 * sum(p.numel() for p in values)
    assert packed.saved_bytes(GROUPS) <= plain.saved_bytes(GROUPS)


@pytest.fixture(scope="module")
def stored_in_nf4(model_folder, tmp_path_factory):
    """As such models are published: with absmax quantised again, and some layers spared."""
    folder, spared = tmp_path_factory.mktemp("nf4"), ["lm_head", "model.layers.1.mlp"]
    options = {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": spared}
    oracle.nf4_model(model_folder(**WIDE), **options).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("size", [1, 3])
def test_a_checkpoint_in_nf4_stays_so(stored_in_nf4, model_folder, adapter_folder, size):
    adapter = adapter_folder(model_folder(**WIDE))
    spec = lora_spec(stored_in_nf4, f"adapter.path={adapter}")
    assert len(spec.policy.four_bit.matrices) == 14 - 3
    assert_matches_peft(Rig.on_threads(spec, size), stored_in_nf4, adapter, oracle.nf4_model)


def test_the_doctor_quantises_its_baseline_alike(stored_in_nf4, model_folder):
    for settings in ((stored_in_nf4,), (model_folder(**WIDE), NF4)):
        checks = list(examine(plan(*small(*settings, "adapter=lora"))))
        assert len(checks) > 5 and [str(each) for each in checks if not each.passed] == []


def logprobs_of(model, samples):
    ids = [(each["prompt_ids"], each["completion_ids"]) for each in samples]
    return torch.cat([oracle.stock_logprobs(model, *each) for each in ids]).tolist()


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_run_is_scored_and_exported_with_its_own_base(
    model_folder, stored_in_nf4, tmp_path, is_stored
):
    base, run = stored_in_nf4 if is_stored else model_folder(**RAGGED), tmp_path / "run"
    last = train(run, *small(base, "adapter=lora", *[NF4] * (not is_stored)))[-1]
    assert json.loads((run / "checkpoints/step_3/checkpoint.json").read_text())["format"] == 6
    merged = rlexp.export_model(run, tmp_path / "merged")
    adapter = rlexp.export_model(run, tmp_path / "adapter", adapter=True)
    samples = read_lines(run / "samples.jsonl")
    expected = logprobs_of(oracle.peft_model(base, adapter, oracle.nf4_model), samples)
    assert logprobs_of(oracle.stock_model(merged), samples) == pytest.approx(expected, abs=1e-4)
    manifest = json.loads((merged / "export_manifest.json").read_text())
    assert (manifest["source"], manifest["quantize"]) == (
        Path(base).name,
        None if is_stored else "nf4",
    )
    assert not any(str(value).startswith("/") for value in manifest.values())
    assert "quantised to NF4" in (merged / "README.md").read_text()
    for model in (run, adapter):
        scored = train(tmp_path / f"of_{model.name}", *small(model, "train.steps=0"))[0]
        assert scored["validation/reward"] == last["validation/reward"] > 0
    assert not plan(*small(run, "adapter=lora")).policy.spec.four_bit  # It would undo the training.


def test_an_export_in_16_bits_warns_of_what_the_adapter_loses(model_folder, tmp_path, capsys):
    settings = "adapter=lora", NF4, "train.steps=1", "eval.every=0", "train.lr=1e-4"
    train(tmp_path / "run", *small(model_folder(**WIDE), *settings))
    rlexp.export_model(tmp_path / "run", tmp_path / "out", dtype="bfloat16")
    assert "rounds away" in capsys.readouterr().err
    chained = small(tmp_path / "run", NF4, "algorithm.kl_coef=0.1", "train.steps=1", "eval.every=0")
    assert train(tmp_path / "next", *chained)[0]["train/kl_penalty"] > 0  # The reference is in NF4.


def test_under_full_training_only_the_teacher_is_quantised(model_folder, tmp_path):
    base = model_folder(**WIDE)
    settings = small(base, NF4, "algorithm=distill", f"algorithm.teacher={base}", "train.steps=1")
    found = plan(*settings)
    assert found.reference.spec.four_bit and not found.policy.spec.four_bit
    rig = Rig.alone(found.worker_spec)
    expected = torch.cat(oracle.stock_policy_gradient(oracle.nf4_model(base), GROUPS)).tolist()
    assert sum(rig.score_reference(GROUPS, Distribution()), ()) == pytest.approx(expected, abs=1e-4)


def test_a_run_with_nothing_frozen_is_refused(model_folder):
    with pytest.raises(UsageError, match="trains them all. Add adapter=lora"):
        plan(*small(model_folder(), NF4))
