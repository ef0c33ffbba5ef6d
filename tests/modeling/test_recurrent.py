"""Recurrent layers in packs and in the cache. tests/parallel/test_roster.py has whole models."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.qwen3_5 import modeling_qwen3_5

from rlexp.batching.batch import Batch
from rlexp.batching.packing import pack_batch
from rlexp.modeling.inputs import Recurrence
from rlexp.modeling.probe import Architecture, find_fault
from rlexp.modeling.recurrent.pack_scan import PackScan
from rlexp.types import Continuation, Example
from tests import tiny

# Runs of one token, of which there are two, so that sequences share long and short starts.
TEXTS = st.lists(
    st.tuples(st.integers(1, 2), st.sampled_from([1, 2, 20, 40])), min_size=1, max_size=4
)
TEXTS = TEXTS.map(lambda runs: tuple(token for token, count in runs for _ in range(count)))


def running_sum(values, valid, state):
    sums = (values * valid[..., None]).cumsum(1) + (0 if state is None else state[:, None])
    return sums, sums[:, -1]


@given(st.lists(st.tuples(TEXTS, st.lists(TEXTS, min_size=1, max_size=3)), min_size=1, max_size=3))
def test_each_sequence_is_scanned_as_if_it_were_alone(groups):
    pack = pack_batch(Batch.of([Example(p, tuple(map(Continuation, own))) for p, own in groups]))
    values = torch.arange(1.0, len(pack.ids) + 1)[:, None]
    ends = [int(rows[-1]) for rows in pack.prompt_rows]
    scan = PackScan(pack.segments, torch.device("cpu"), ends)
    sums, states = scan.with_states(Recurrence("sum", running_sum, None), [values], None)
    for rows in pack.sequence_rows:
        assert torch.equal(sums[rows], values[rows].cumsum(0))
    assert torch.equal(torch.stack(states), sums[ends])


@pytest.mark.parametrize(("prompt", "calls"), [(100, [(1, 100), (8, 9)]), (5, [(8, 14)])])
def test_a_long_prompt_is_scanned_once_and_its_branches_together(prompt, calls):
    def run(values, valid, state):
        shapes.append(tuple(valid.shape))
        return running_sum(values, valid, state)

    replies = tuple(Continuation(tuple(np.arange(n, n + 10))) for n in range(8))
    pack, shapes = pack_batch(Batch.of([Example((9,) * prompt, replies)])), []
    PackScan(pack.segments, torch.device("cpu"))(
        Recurrence("", run, None), torch.ones(len(pack.ids), 1)
    )
    assert shapes == calls


def test_an_installed_cuda_kernel_does_not_keep_a_model_from_being_packed(monkeypatch, fresh_probe):
    found = getattr(modeling_qwen3_5, name := "torch_chunk_gated_delta_rule")

    @functools.wraps(getattr(found, "installed", found))
    def for_cuda_only(*_, **__):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")

    monkeypatch.setattr(modeling_qwen3_5, name, for_cuda_only)
    assert find_fault(Architecture.of(tiny.config("qwen3_5"), trust_remote_code=False)) is None
