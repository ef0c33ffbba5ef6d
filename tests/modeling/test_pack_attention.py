"""Attention on segments that are longer than a band."""

import random

import pytest
import torch

from rlexp.batching.batch import Batch
from rlexp.batching.packing import Segment, pack_batch
from rlexp.modeling import pack_attention
from rlexp.modeling.attention import masked_attention
from rlexp.modeling.inputs import Layer
from rlexp.modeling.pack_attention import BAND, PackAttention
from rlexp.types import Continuation, Example
from tests import oracle
from tests.ranks import Rig, grpo_loss, worker_spec

CPU = torch.device("cpu")


def long_segments():
    """Replies that share a bucket, though their prompts and their own lengths differ."""
    rng = random.Random(0)

    def tokens(count):
        return tuple(rng.randrange(10**6) for _ in range(count))

    lengths = {3: (2 * BAND + 9, 2 * BAND - 2, 1), 14: (2 * BAND + 1, 2 * BAND), BAND + 1: (5,)}
    examples = [
        Example(tokens(prompt), tuple(Continuation(tokens(reply)) for reply in replies))
        for prompt, replies in lengths.items()
    ]
    return pack_batch(Batch.of(examples)).segments


def by_formula(layer, segments, query, key, value):
    """Attends from one query at a time, to the keys that it may see."""
    key, value = (each.repeat_interleave(2, 1) for each in (key, value))
    outputs = []
    for segment in segments:
        for position, row in enumerate(segment.rows, segment.first_position):
            seen = segment.key_rows[: position + 1][-(layer.window or 0) :]
            scores = torch.einsum("hd,khd->hk", query[row], key[seen]) * layer.scale
            if layer.softcap:
                scores = (scores / layer.softcap).tanh() * layer.softcap
            outputs.append(torch.einsum("hk,khd->hd", scores.softmax(-1), value[seen]))
    return torch.stack(outputs)


@pytest.mark.parametrize(("softcap", "window"), [(None, None), (None, 50), (2.0, BAND + 7)])
def test_outputs_and_gradients_follow_the_formula(softcap, window):
    segments, layer = long_segments(), Layer(torch.nn.Identity(), 0.3, softcap, window)
    torch.manual_seed(0)
    rows = segments[-1].rows.stop
    inputs = [torch.randn(rows, heads, 4, requires_grad=True) for heads in (4, 2, 2)]
    actual = PackAttention(segments, CPU)(layer, *inputs)
    expected = by_formula(layer, segments, *(each.double() for each in inputs)).float()
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(actual)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, upstream),
        torch.autograd.grad(expected, inputs, upstream),
    )


def test_few_of_the_scores_that_causality_hides_are_computed(monkeypatch):
    computed, length = [], 10 * BAND

    def counting(layer, query, key, value, mask):
        computed.append(query.shape[2] * key.shape[2])
        return masked_attention(layer, query, key, value, mask)

    monkeypatch.setattr(pack_attention, "masked_attention", counting)
    attend = PackAttention([Segment(range(length), ())], CPU)
    attend(Layer(torch.nn.Identity(), 1.0, None, None), *torch.zeros(3, length, 1, 4))
    assert sum(computed) == BAND**2 * sum(range(1, 11))  # 55% of the square


@pytest.mark.parametrize(("family", "tp_size"), [("llama", 1), ("gemma2", 2)])
def test_a_model_in_bands_has_stocks_gradients(model_folder, monkeypatch, family, tp_size):
    monkeypatch.setattr(pack_attention, "BAND", 3)
    rig = Rig.on_threads(worker_spec(model_folder(family)), tp_size)
    _, gradients, _ = rig.gradients(oracle.random_groups(), grpo_loss())
    stock = oracle.stock_model(model_folder(family))
    oracle.stock_policy_gradient(stock, oracle.random_groups())
    oracle.assert_same_gradients(gradients, {n: p.grad for n, p in stock.named_parameters()})
