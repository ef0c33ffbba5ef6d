"""Plays episodes on a generator, and compares them with stock transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rlexp.types import Distribution
from tests import oracle
from tests.episodes.playing import interleaved
from tests.ranks import grpo_loss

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
