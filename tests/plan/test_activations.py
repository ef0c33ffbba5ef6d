"""The count on fake tensors, against what real passes save."""

import pytest
from transformers import AutoConfig

from rlexp.modeling.base import LanguageModel
from rlexp.plan.memory.activations import bytes_per_token
from rlexp.plan.memory.rank_shapes import rank_shapes
from rlexp.types import Continuation, Example
from tests.ranks import Rig, worker_spec


def test_a_dense_layer_keeps_what_it_does_on_paper():
    """Two norms keep two values of each hidden unit, and the MLP three of each inner one."""
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}
    spec, config = worker_spec("none", packed=True).policy, AutoConfig.for_model("llama", **sizes)
    attention = 5 * 4096  # queries, keys, values, and the output before and after it is reordered
    expected = 4 * (2 * 2 * 4096 + attention + 3 * 11008)
    assert bytes_per_token(spec, config) == [pytest.approx(expected, rel=0.01)] * 32


@pytest.mark.parametrize(
    ("family", "tp_size"), [("llama", 1), ("llama", 2), ("mixtral", 1), ("qwen3_moe", 2)]
)
def test_the_count_is_what_a_real_pass_saves_for_each_further_token(model_folder, family, tp_size):
    def real(layers):
        folder = model_folder(family, num_hidden_layers=layers)
        rig = Rig.on_threads(spec := worker_spec(folder), tp_size)
        rows = ([Example((5,) * n, (Continuation((6,), advantage=1),))] for n in (64, 128))
        short, long = map(rig.saved_bytes, rows)
        return spec.policy, AutoConfig.from_pretrained(folder), (long - short) / 64

    (_, _, shallow), (spec, config, deep) = real(2), real(3)
    assert bytes_per_token(spec, config, 0, tp_size)[2] == pytest.approx(deep - shallow, rel=0.01)


def test_a_model_that_needs_its_data_is_counted_as_a_dense_one(model_folder, monkeypatch):
    folder = model_folder("llama", intermediate_size=72)
    spec, config = worker_spec(folder).policy, AutoConfig.from_pretrained(folder)
    counted = bytes_per_token(spec, config)[0]
    forward = LanguageModel.forward
    monkeypatch.setattr(
        LanguageModel, "forward", lambda m, *a: (m._head.weight.data_ptr(), forward(m, *a))[1]
    )
    assert bytes_per_token(spec, config) is None
    (shape,) = rank_shapes(spec, config, 1, 1)
    assert not shape.is_counted and counted / 2 < shape.activations[0] < 2 * counted
