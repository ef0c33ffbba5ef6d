"""The fused kernels against transformers' own code in float64, and which layers get them."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.cohere.modeling_cohere import CohereConfig, CohereDecoderLayer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from rlexp.kernels.norm import rms_norm
from rlexp.kernels.rotary import rotate
from rlexp.kernels.swiglu import swiglu
from rlexp.modeling.attention import masked_attention
from rlexp.modeling.fused_layers import fuse_layers
from rlexp.modeling.inputs import Layer
from tests import oracle
from tests.ranks import Rig, worker_spec

GENERATOR = torch.Generator().manual_seed(0)
COS, SIN, MASK = (torch.randn(1, 7, n, generator=GENERATOR) for n in (12, 12, 7))
LAYER = Layer(torch.nn.Identity(), 0.3, None, None)
HEADS = 1, 4, 7, 12


def errors(ours, theirs, shapes, dtype=torch.float32):
    """Returns the relative errors of the output and of each gradient. Inputs are not centred."""
    inputs = [(torch.randn(shape, generator=GENERATOR) + 1).to(dtype) for shape in shapes]
    weights = torch.randn(shapes[0], generator=GENERATOR) + 1

    def results(function, dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        output = function(*leaves)
        with torch.no_grad():
            plain = function(*leaves)
        return output.detach(), plain, *torch.autograd.grad((output * weights).sum(), leaves)

    found = results(ours, dtype)
    assert all(each.dtype == dtype for each in found)
    return list(map(oracle.relative_error, found, results(theirs, torch.float64)))


def test_rms_norm():
    def theirs(x, weight):
        return x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight

    assert max(errors(lambda x, w: rms_norm(x, w, 0.1), theirs, [HEADS, (12,)])) < 1e-6


def test_swiglu():
    assert max(errors(swiglu, lambda gate, up: F.silu(gate) * up, [HEADS, HEADS])) < 1e-6


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-8)])
def test_rotation(dtype, most):
    def theirs(x):
        return apply_rotary_pos_emb(x, x, COS, SIN)[0]

    assert (
        max(errors(lambda x: rotate(x, COS[:, None], SIN[:, None]), theirs, [HEADS], dtype)) < most
    )


def test_attention_of_few_16_bit_queries():
    def theirs(*tensors):
        mask = MASK.bfloat16().double()
        return F.scaled_dot_product_attention(*tensors, mask, scale=0.3, enable_gqa=True)

    def ours(*tensors):
        return masked_attention(LAYER, *tensors, MASK[None].bfloat16())

    assert max(errors(ours, theirs, [HEADS, *[(1, 2, 7, 12)] * 2], torch.bfloat16)) < 2**-6


@pytest.mark.parametrize(
    ("family", "fused"),
    [
        ("llama", {"self_attn", "mlp", "input_layernorm", "post_attention_layernorm"}),
        (
            "gemma2",
            {
                "self_attn",
                "input_layernorm",
                "post_attention_layernorm",
                "pre_feedforward_layernorm",
                "post_feedforward_layernorm",
            },
        ),
    ],
)
def test_only_code_that_is_known_is_replaced(model_folder, family, fused):
    layer = Rig.alone(worker_spec(model_folder(family))).model.module.model.layers[0]
    assert {name for name, part in layer.named_children() if "forward" in vars(part)} == fused


def test_a_rotation_with_the_usual_name_that_turns_neighbours_is_left():
    config = CohereConfig(hidden_size=16, num_attention_heads=2, intermediate_size=16)
    fuse_layers(layer := CohereDecoderLayer(config, 0))
    assert [name for name, part in layer.named_children() if "forward" in vars(part)] == ["mlp"]
