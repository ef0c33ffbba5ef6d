"""Episodes' tokens in the generator and in the trainer, against stock transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rlexp.algorithms.mismatch import batch_mismatch
from rlexp.types import Distribution
from tests import oracle
from tests.episodes.playing import interleaved
from tests.generation.test_engine import feeds_of
from tests.ranks import Rig, grpo_loss, parse, worker_spec

PROMPTS = [tuple(range(6, 19)), tuple(range(6, 9)), (30,)]
WARM = Distribution(0.8)


def with_advantages(batch):
    advantages = np.linspace(-1, 2, len(batch.lengths), dtype=np.float32)
    return replace(batch, advantages=advantages.repeat(batch.lengths))


def check_against_stock(rig, folder):
    batch, stock = with_advantages(interleaved(rig, PROMPTS, WARM)), oracle.stock_model(folder)
    outcome, gradients, _ = rig.gradients(batch, grpo_loss(WARM))
    loss, mask = 0, torch.tensor(batch.loss_mask)
    assert 0.2 < batch.observed.mean() < 0.6
    for index, tokens in enumerate(batch.token_slices):
        prompt, ids = batch.prompt(batch.example_of[index]).tolist(), batch.ids[tokens].tolist()
        expected = oracle.stock_logprobs(stock, prompt, ids, 0.8) * mask[tokens]
        assert batch.generator_logprobs[tokens] == pytest.approx(expected.tolist(), abs=1e-4)
        assert outcome.logprobs[index] == pytest.approx(expected.tolist(), abs=1e-4)
        ratios = (expected - expected.detach()).exp()[mask[tokens]]
        loss -= float(batch.advantages[tokens][0]) * ratios.sum() / mask.sum()
    loss.backward()
    assert outcome.metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    oracle.assert_same_gradients(gradients, {n: p.grad for n, p in stock.named_parameters()})


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma4", "deepseek_v3", "gpt2", "lfm2"])
def test_three_turns_have_stocks_loss_and_gradient_on_the_joined_ids(model_folder, family):
    rig = Rig.alone(worker_spec(model_folder(family), packed=family != "lfm2"))
    check_against_stock(rig, model_folder(family))


@pytest.mark.parametrize("layout", ["tp2", "dp2", "cp2", "pp2", "dp2 tp2", "pp2 cp2"])
def test_they_do_under_every_layout(ranks_of, model_folder, layout):
    spec = worker_spec(model_folder("qwen2"), layout=parse(layout))
    check_against_stock(Rig.on(ranks_of(parse(layout).ranks), spec), model_folder("qwen2"))


@pytest.mark.parametrize("limit", ["max_sequences=256", "max_sequences=4", "cache_tokens=150"])
def test_under_exact_numerics_both_sides_have_the_same_bits_whatever_waits(model_folder, limit):
    rig = Rig.alone(worker_spec(model_folder("gemma2"), f"backend.{limit}", exact=True))
    batch = interleaved(rig, PROMPTS, cut := Distribution(0.8, top_k=20))
    scored = rig.clients.trainer.logprobs(batch, cut).result()
    assert np.array_equal(scored, batch.generator_logprobs) and scored[batch.loss_mask].all()
    assert batch_mismatch(batch, scored)["token_mult_prob_error"] == 1


def test_no_token_is_fed_twice_and_observations_get_no_logits(model_folder):
    rig, rows = Rig.alone(worker_spec(model_folder(), "train.micro_batch_tokens=999")), []
    feeds = feeds_of(rig)
    batch = interleaved(rig, PROMPTS[:1], WARM)
    once = len(PROMPTS[0]) + sum(batch.lengths - 1)
    assert sum(feeds) == once

    feeds.clear()
    rig.model.module.lm_head.register_forward_hook(lambda _, a, out: rows.append(out.shape[-2]))
    rig.clients.trainer.logprobs(batch, WARM).result()
    assert sum(feeds) <= once and sum(rows) == batch.loss_mask.sum()
