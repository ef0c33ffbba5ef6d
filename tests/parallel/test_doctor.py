"""The doctor on several ranks."""

import pytest

from tests.doctor import faults
from tests.doctor.faults import failures


@pytest.fixture
def found(on_layout, model_folder):
    return lambda worker: failures(model_folder("qwen3"), *on_layout, worker=worker)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp2", "dp2", "cp2", "pp2"])
def test_a_sound_layout_passes_and_a_wrong_weight_is_found_in_it(found):
    assert found(faults.Faulty) == []
    assert "is model.layers.1.post_attention_layernorm," in found(faults.WrongWeight)[0].cause


@pytest.mark.parametrize("layout", ["tp2"])
@pytest.mark.parametrize(
    ("worker", "causes"),
    [
        (faults.MissingSum, ["is model.layers.1.mlp.down_proj,", "(all-reduce) is missing"]),
        (faults.MissingBackwardSum, ["is model.layers.1.post_attention_layernorm.", "all-reduce"]),
        (faults.NormCountsCopies, ["several ranks hold is counted wrongly"]),
        (faults.OtherEnvironment, ["but 4.0 on rank 1"]),
    ],
)
def test_a_fault_between_ranks_is_named(found, worker, causes):
    first, *_ = found(worker)
    assert [cause for cause in causes if cause not in first.cause] == [], first.cause


@pytest.mark.parametrize("layout", ["pp2"])
def test_a_tie_lost_between_stages_is_named(found):
    assert "The tie is lost" in found(faults.HeadOfItsOwn)[0].cause


@pytest.mark.parametrize("layout", ["tp2"])
def test_replicas_that_drift_are_named(found):
    last = found(faults.UnsummedReplicas)[-1]
    assert "copies of model.layers.0.self_attn.q_norm.weight have drifted" in last.cause
