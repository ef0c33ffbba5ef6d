"""Muon under each layout, against torch's on stock transformers."""

from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, parameters_to_vector

from rlexp.checkpoints.folder import Checkpoint, Manifest
from tests import oracle
from tests.modeling.exact.histories import history, history_on_threads
from tests.ranks import Rig, grpo_loss, lora_spec, on_ranks, worker_spec

MUON = ("train.optimizer=muon", "train.weight_decay=0.1", "train.eps=1e-4")
RATE, BATCHES = 3e-3, [oracle.random_groups(seed) for seed in range(3)]


@cache
def stock_updates(folder, *, in_float32):
    """Returns what three steps change. torch's iteration is in bfloat16, unless that is undone."""
    model = oracle.stock_model(folder)
    start = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    named = dict(model.named_parameters())
    hidden = [named.pop(name) for name in start if name.endswith(("_proj", "_proj.weight"))]
    # torch takes no stack of experts, so it gets a view of each one.
    matrices = [each for stack in hidden for each in stack.data.view(-1, *stack.shape[-2:])]
    optimizers = (
        torch.optim.Muon(matrices, RATE, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(named.values(), RATE, eps=1e-4, weight_decay=0.1),
    )
    cast = torch.Tensor.clone if in_float32 else torch.Tensor.bfloat16
    for batch in BATCHES:
        model.zero_grad()
        oracle.stock_policy_gradient(model, batch)
        clip_grad_norm_(model.parameters(), 1.0)
        gradients = (each for stack in hidden for each in stack.grad.view(-1, *stack.shape[-2:]))
        for matrix, gradient in zip(matrices, gradients, strict=True):
            matrix.grad = gradient
        with mock.patch.object(torch.Tensor, "bfloat16", cast):
            for optimizer in optimizers:
                optimizer.step()
    return {name: weight.detach() - start[name] for name, weight in model.named_parameters()}


def assert_matches_torch(rig, folder):
    start = rig.weights()
    for batch in BATCHES:
        rig.train(batch, grpo_loss(), RATE)
    found = {name: weight - start[name] for name, weight in rig.weights().items()}
    oracle.assert_same_gradients(found, stock_updates(folder, in_float32=True), tolerance=1e-3)
    assert rig.replicas_agree()
    as_shipped = stock_updates(folder, in_float32=False)
    vectors = (parameters_to_vector(each[name] for name in found) for each in (found, as_shipped))
    assert oracle.relative_error(*vectors) < 0.05  # That is bfloat16's rounding.


@pytest.mark.parametrize(
    ("family", "size", "exact"),
    [
        ("llama", 1, False),
        ("llama", 2, False),
        ("llama_untied", 3, False),
        ("phi3", 3, False),
        ("qwen3_moe", 2, False),
        ("llama", 2, True),
    ],
)
def test_three_steps_match_torch(model_folder, family, size, exact):
    """At tp 2 two ranks share a kv head, and Phi-3's fused matrices are cut part by part."""
    folder = model_folder(family)
    assert_matches_torch(Rig.on_threads(worker_spec(folder, *MUON, exact=exact), size), folder)


@pytest.mark.parametrize(
    ("layout", "family"),
    [
        ("dp2 pp2", "llama"),
        ("dp4 sh2", "llama_untied"),
        ("ep2 tp2", "qwen3_moe"),
        pytest.param("dp2 cuda", "llama", marks=pytest.mark.gpu),
    ],
)
def test_a_layout_matches_torch_and_one_rank_goes_on_from_it(
    ranks_of, model_folder, tmp_path, layout, family
):
    spec = worker_spec(folder := model_folder(family), *MUON)
    assert_matches_torch(ranks := on_ranks(ranks_of, layout, spec), folder)
    (_, progress), alone, saved = ranks.save(tmp_path), Rig.alone(spec), ranks.weights()
    alone.restore(Checkpoint(tmp_path, Manifest(3, 0, progress, True, {}, {})))
    torch.testing.assert_close(ranks.state(), alone.state(), rtol=0, atol=0)
    for rig in (ranks, alone):
        rig.train(BATCHES[0], grpo_loss(), RATE)
    moves = ({name: w - saved[name] for name, w in rig.weights().items()} for rig in (ranks, alone))
    oracle.assert_same_gradients(*moves, tolerance=1e-3)


@pytest.mark.parametrize("layout", ["ep2 pp2"])
def test_exact_numerics_keep_every_bit(ranks_of, model_folder, layout):
    spec = lora_spec(model_folder("qwen3_moe"), *MUON, "adapter.rank=3", exact=True)
    spec = replace(spec, reference=None)
    assert history(on_ranks(ranks_of, layout, spec)) == history_on_threads(spec, 3)


def test_a_hidden_matrix_has_one_moment(model_folder):
    rig = Rig.alone(worker_spec(model_folder("llama_untied"), *MUON))
    first, second = map(rig.worker.trainer.moments, ("exp_avg", "exp_avg_sq"))
    assert first.keys() - second.keys() == {name for name in first if name.endswith("proj.weight")}
    assert "lm_head.weight" in second
