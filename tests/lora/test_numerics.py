"""LoRA under each layout, against PEFT on stock transformers and against one rank."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from rlexp.checkpoints.folder import Checkpoint, Manifest
from rlexp.types import Distribution, Sampling
from tests import oracle, tiny
from tests.lora.parity import GROUPS, LOSS, assert_matches_peft
from tests.modeling.exact.histories import REQUESTS, history, history_on_threads
from tests.ranks import Rig, lora_spec, on_ranks

ON_CUDA = [pytest.param(f"{n} cuda", marks=pytest.mark.gpu) for n in ("dp2", "cp2", "pp2", "tp2")]
LAYOUTS = ["dp2", "cp2", "pp2", "tp3", "dp2 tp2", "cp2 pp2", *ON_CUDA]
LAYOUTS.append(pytest.param("dp2 pp2 tp2", marks=pytest.mark.extra))


def frozen_weights(worker):
    sharding = worker.sharding
    frozen = [name for name, blank in sharding.catalogue.items() if not blank.requires_grad]
    return {name: sharding.whole(name, sharding.weights()).cpu() for name in frozen}


@pytest.mark.parametrize("family", ["llama", "llama_untied", "gpt2", "gpt_neox", "lfm2"])
def test_one_rank_matches_peft(model_folder, adapter_folder, family):
    adapter = adapter_folder(base := model_folder(family))
    spec = lora_spec(base, f"adapter.path={adapter}", packed=family not in tiny.UNPACKABLE)
    assert_matches_peft(Rig.alone(spec), base, adapter)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(("family", "size"), [("llama", 2), ("llama_untied", 3), ("gemma3", 4)])
def test_uneven_tensor_parallelism_matches_peft(model_folder, adapter_folder, family, size, exact):
    """At tp 2 two ranks share one of Llama's kv heads, and all ranks hold Gemma's only one."""
    adapter = adapter_folder(base := model_folder(family))
    rig = Rig.on_threads(lora_spec(base, f"adapter.path={adapter}", exact=exact), size)
    assert_matches_peft(rig, base, adapter)


@pytest.mark.parametrize("mkl_is_tuned", [False, True])
@pytest.mark.parametrize("size", [1, 2])
def test_the_kernels_for_wide_layers_match_peft(
    model_folder, adapter_folder, monkeypatch, size, mkl_is_tuned
):
    """Decoding has room for merged copies of only some of the weights."""
    monkeypatch.setattr("rlexp.kernels.copies.COPIED_BYTES", 25_000)
    monkeypatch.setattr("rlexp.kernels.linear.HAS_AVX512", True)
    monkeypatch.setattr("rlexp.kernels.linear.MKL_IS_TUNED", mkl_is_tuned)
    monkeypatch.setattr("rlexp.kernels.linear.SMALLEST_WEIGHT", 1)
    adapter = adapter_folder(base := model_folder())
    rig = Rig.on_threads(lora_spec(base, f"adapter.path={adapter}"), size)
    assert_matches_peft(rig, base, adapter)
    for _ in range(2):
        groups = rig.generate(REQUESTS, Sampling(Distribution(), 6, frozenset()))
        outcome = rig.train(oracle.as_examples(REQUESTS, groups), LOSS, 1e-2)
        assert oracle.prob_error(groups, outcome) < 1.0001


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "target_modules": r".*1\.self_attn\.(q|o)_proj"},
        {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.0.mlp.up_proj": 1}},
        {"target_modules": ["down_proj", "k_proj"], "layers_to_transform": [1], "r": 1},
    ],
)
def test_the_options_of_a_peft_folder_mean_the_same(model_folder, tmp_path, options):
    adapter = oracle.save_adapter(base := model_folder(), tmp_path, **options)
    assert_matches_peft(Rig.alone(lora_spec(base, f"adapter.path={adapter}")), base, adapter)


@pytest.mark.parametrize("family", ["llama", "llama_untied"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_matches_peft(ranks_of, model_folder, adapter_folder, layout, family):
    adapter = adapter_folder(base := model_folder(family, layers=4))
    recomputes = f"train.activation_checkpointing={family == 'llama'}"
    rig = on_ranks(ranks_of, layout, lora_spec(base, f"adapter.path={adapter}", recomputes))
    assert_matches_peft(rig, base, adapter)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_starts_trains_samples_and_saves_as_one_rank(
    ranks_of, model_folder, layout, tmp_path
):
    spec = lora_spec(base := model_folder("gemma3", layers=4), "adapter.rank=3")
    ranks, alone = on_ranks(ranks_of, layout, spec), Rig.alone(spec)
    torch.testing.assert_close(ranks.weights(), alone.weights(), rtol=0, atol=0)
    start = parameters_to_vector(alone.weights().values())
    untrained = alone.score_reference(GROUPS, Distribution())
    for _ in range(3):
        groups = ranks.generate(REQUESTS, Sampling(Distribution(), 6, frozenset()))
        examples = oracle.as_examples(REQUESTS, groups)
        reference = ranks.score_reference(GROUPS, Distribution())
        assert sum(reference, ()) == pytest.approx(sum(untrained, ()), abs=1e-4)
        assert oracle.prob_error(groups, ranks.train(examples, LOSS, 1e-2)) < 1.0001
        alone.train(examples, LOSS, 1e-2)
    moves = (parameters_to_vector(rig.weights().values()) - start for rig in (ranks, alone))
    assert oracle.relative_error(*moves) < 1e-3
    assert ranks.replicas_agree()
    stock = dict(oracle.stock_model(base).named_parameters())
    torch.testing.assert_close(ranks.ask(frozen_weights), stock, rtol=0, atol=0)

    _, progress = ranks.save(tmp_path)
    alone.restore(Checkpoint(tmp_path, Manifest(1, 0, progress, True, {}, {})))
    torch.testing.assert_close(ranks.state(), alone.state(), rtol=0, atol=0)


@pytest.mark.parametrize("layer", [0, 3])
@pytest.mark.parametrize("layout", ["pp2", "dp2", "dp2 pp2"])
def test_ranks_that_hold_no_factor_take_part(ranks_of, model_folder, tmp_path, layout, layer):
    base = model_folder(layers=4)
    adapter = oracle.save_adapter(
        base, tmp_path / "a", r=1, target_modules=[f"{layer}.mlp.up_proj"]
    )
    rig = on_ranks(ranks_of, layout, lora_spec(base, f"adapter.path={adapter}"))
    assert_matches_peft(rig, base, adapter)
    assert rig.train(GROUPS, LOSS, 1e-2).metrics["grad_norm"] > 0
    before, (_, progress) = rig.state(), rig.save(tmp_path)
    rig.train(GROUPS, LOSS, 1e-2)
    rig.restore(Checkpoint(tmp_path, Manifest(1, 0, progress, True, {}, {})))
    torch.testing.assert_close(rig.state(), before, rtol=0, atol=0)


def test_every_tp_size_gives_the_same_bits(model_folder):
    spec = lora_spec(model_folder(), "adapter.rank=3", exact=True)
    first, *others = (history_on_threads(spec, size) for size in (1, 2, 3))
    assert all(other == first for other in others)


@pytest.mark.parametrize("layout", ["dp2", "pp2", "dp2 tp2", "pp2 tp2"])
def test_under_exact_numerics_no_layout_changes_a_bit(ranks_of, model_folder, layout):
    spec = lora_spec(model_folder("qwen3"), "adapter.rank=3", exact=True)
    assert history(on_ranks(ranks_of, layout, spec)) == history_on_threads(spec)


def test_a_new_adapter_starts_as_pefts_does_and_follows_the_seed(model_folder):
    first, other = (Rig.alone(lora_spec(model_folder(), f"seed={s}")).weights() for s in (0, 1))
    assert len(first) == 2 * 7 * 2
    for name, factor in first.items():
        if "lora_B" in name:
            assert not factor.any()
        else:
            assert 0.9 < factor.abs().max() * factor.shape[1] ** 0.5 <= 1
            assert not torch.equal(factor, other[name])
    assert len({factor.sum().item() for factor in first.values()}) == 14 + 1


def test_the_reference_is_the_starting_adapter_on_the_same_base(model_folder, adapter_folder):
    adapter = adapter_folder(base := model_folder())
    rig = Rig.alone(lora_spec(base, f"adapter.path={adapter}"))
    rig.train(GROUPS, LOSS, 1e-2)
    trained, policy = rig.weights(), rig.measure(GROUPS, LOSS).logprobs
    expected = torch.cat(oracle.stock_policy_gradient(oracle.peft_model(base, adapter), GROUPS))
    found = sum(rig.score_reference(GROUPS, Distribution()), ())
    assert found == pytest.approx(expected.tolist(), abs=1e-4)
    assert found != pytest.approx(sum(policy, ()), abs=1e-2)
    torch.testing.assert_close(rig.weights(), trained, rtol=0, atol=0)
    assert rig.worker.reference is rig.model


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2", "mixtral", "lfm2", "mamba"])
def test_in_bfloat16_the_base_takes_half_and_has_no_state(model_folder, family):
    packed = family not in tiny.UNPACKABLE
    low, full = (
        Rig.alone(lora_spec(model_folder(family), "adapter.rank=1", dtype=dtype, packed=packed))
        for dtype in ("bfloat16", "float32")
    )
    ours, theirs = (sum(rig.train(GROUPS, LOSS, 1e-3).logprobs, ()) for rig in (low, full))
    assert 0 < (torch.tensor(ours) - torch.tensor(theirs)).abs().mean() < 0.05
    sizes = [sum(t.nbytes for t in rig.ask(frozen_weights).values()) for rig in (low, full)]
    assert sizes[0] < 0.6 * sizes[1]
    assert {weight.dtype for weight in low.weights().values()} == {torch.float32}
    assert len(low.worker.trainer.optimizer.state) == len(low.weights())
    assert all(parameter.grad is None for parameter in low.model.module.parameters())


@pytest.mark.parametrize("layout", ["dp2", "pp2", "tp2", *ON_CUDA])
def test_a_bfloat16_base_takes_a_layout(ranks_of, model_folder, adapter_folder, layout):
    base = model_folder()
    spec = lora_spec(base, f"adapter.path={adapter_folder(base)}", dtype="bfloat16")
    rigs = on_ranks(ranks_of, layout, spec), Rig.alone(spec)
    ours, theirs = (parameters_to_vector(rig.gradients(GROUPS, LOSS)[1].values()) for rig in rigs)
    assert oracle.relative_error(ours, theirs) < 0.1
    groups = rigs[0].generate(REQUESTS, Sampling(Distribution(), 6, frozenset()))
    outcome = rigs[0].train(oracle.as_examples(REQUESTS, groups), LOSS, 1e-2)
    assert oracle.prob_error(groups, outcome) < 1.05
