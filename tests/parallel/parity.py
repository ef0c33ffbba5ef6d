"""Compares a cut model's gradients with those of stock transformers."""

import pytest
import torch

from tests import oracle
from tests.ranks import Rig, grpo_loss

LOSS = grpo_loss()


def assert_matches_stock(folder, found):
    outcome, gradients, norm = found
    stock = oracle.stock_model(folder)
    logprobs = oracle.stock_policy_gradient(stock, oracle.random_groups())
    for actual, expected in zip(outcome.logprobs, logprobs, strict=True):
        assert actual == pytest.approx(expected.tolist(), abs=1e-4)
    oracle.assert_same_gradients(gradients, {n: p.grad for n, p in stock.named_parameters()})
    expected_norm = torch.nn.utils.get_total_norm([p.grad for p in stock.parameters()])
    assert norm == pytest.approx(expected_norm.item(), rel=1e-4)


def gradients_on_threads(spec, tp_size):
    return Rig.on_threads(spec, tp_size).gradients(oracle.random_groups(), LOSS)
