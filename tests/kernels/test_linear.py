import pytest
import torch
import torch.nn.functional as F

from rlexp.kernels import copies
from rlexp.kernels import linear as kernel
from tests import oracle
from tests.generation.sampling import PLAIN, REQUESTS
from tests.parallel.parity import assert_matches_stock, gradients_on_threads
from tests.ranks import Rig, grpo_loss, worker_spec

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def on_any_processor_and_size(monkeypatch):
    monkeypatch.setattr(kernel, "HAS_AVX512", True)
    monkeypatch.setattr(kernel, "MKL_IS_TUNED", False)
    monkeypatch.setattr(kernel, "SMALLEST_WEIGHT", 0)


@pytest.fixture(params=[copies.Reordered, copies.Panels])
def products(request, monkeypatch):
    """Decodes in each layout, and lists the copy behind each product."""
    layout, made = request.param, []

    class Watched(layout):
        def __init__(self, weights, biases):
            super().__init__(weights, biases)
            self.nbytes = sum(weight.nbytes for weight in weights)

        def products(self, features):
            made.append(self)
            return super().products(features)

    monkeypatch.setattr(copies, "MKL_IS_TUNED", layout is copies.Panels)
    monkeypatch.setattr(copies, layout.__name__, Watched)
    return made


@pytest.mark.parametrize("rows", [1, 32, 200])
@pytest.mark.parametrize("shape", [(300, 130), (100, 400), (4101, 33)])
def test_a_product_and_its_gradients_match_float64(rows, shape):
    torch.manual_seed(0)
    inputs = [torch.randn(1, rows, 2 * shape[1]), torch.randn(shape), torch.randn(shape[0])]

    def results(function, dtype):
        features, weight, bias = leaves = [t.to(dtype, copy=True).requires_grad_() for t in inputs]
        output = function(features[..., ::2], weight, bias)
        assert output.is_contiguous()
        output = output + function(features[..., ::2], weight).mul_(2)
        return output.detach(), *torch.autograd.grad(output.square().sum() + output.sum(), leaves)

    assert kernel._takes_onednn(inputs[0], inputs[1])
    ours, theirs = results(kernel.linear, torch.float32), results(F.linear, torch.float64)
    assert max(map(oracle.relative_error, ours, theirs)) < 2e-6


@pytest.mark.parametrize("is_frozen", [False, True])
def test_without_instructions_for_bfloat16_float32_gives_autocasts_results(monkeypatch, is_frozen):
    monkeypatch.setattr(kernel, "HAS_BFLOAT16", False)
    torch.manual_seed(0)
    inputs = [torch.randn(2, 20, 70), torch.randn(90, 70), torch.randn(90)]

    def results(function):
        features, weight, bias = (t.clone().requires_grad_() for t in inputs)
        leaves = [features] if is_frozen else [features, weight, bias]
        with torch.autocast("cpu"):
            output = function(features, weight.detach() if is_frozen else weight, bias)
        return output, *torch.autograd.grad(output.float().square().sum(), leaves)

    with torch.profiler.profile(record_shapes=True) as profile:
        ours = results(kernel.linear)
    products = [event for event in profile.events() if event.name == "aten::mm"]
    assert [event.input_dtypes for event in products] == [["float", "float"]] * (3 - is_frozen)
    for own, expected in zip(ours, results(F.linear), strict=True):
        torch.testing.assert_close(own.bfloat16(), expected.bfloat16())


@pytest.mark.parametrize("has_avx512", [True, False])
def test_an_adapter_adds_in_place_on_any_processor_and_matches_float64(monkeypatch, has_avx512):
    monkeypatch.setattr(kernel, "HAS_AVX512", has_avx512)
    torch.manual_seed(0)
    weight = torch.randn(90, 40)
    inputs = [torch.randn(2, 7, 40), torch.randn(4, 40), torch.randn(90, 4)]

    def results(function, dtype):
        leaves = [t.to(dtype, copy=True).requires_grad_() for t in inputs]
        output = function(*leaves)
        return output.detach(), *torch.autograd.grad(output.square().sum(), leaves)

    with torch.profiler.profile() as profile:
        ours = results(
            lambda x, a, b: kernel.linear(x, weight, None, kernel.LowRank(a, b, 0.5)), torch.float32
        )
    theirs = results(lambda x, a, b: x @ (weight.double() + 0.5 * b @ a).T, torch.float64)
    assert max(map(oracle.relative_error, ours, theirs)) < 2e-6
    assert [event.name for event in profile.events()].count("aten::addmm_") == 2


@pytest.mark.parametrize(("family", "tp_size"), [("llama", 1), ("llama_untied", 2)])
def test_a_model_trains_the_same_through_it(model_folder, family, tp_size):
    folder = model_folder(family)
    assert_matches_stock(folder, gradients_on_threads(worker_spec(folder), tp_size))


@pytest.mark.parametrize("room", [2**14, 2**31])
def test_decoding_copies_what_fits_and_never_uses_a_stale_copy(
    model_folder, monkeypatch, products, room
):
    monkeypatch.setattr(copies, "COPIED_BYTES", room)
    worker = Rig.alone(worker_spec(model_folder("qwen2")))  # It has biases.
    before = worker.generate(REQUESTS, PLAIN)
    assert 0 < sum(copy.nbytes for copy in set(products)) <= room

    objective = grpo_loss(PLAIN.distribution)
    worker.train(oracle.as_examples(REQUESTS, before), objective, 0.01)
    after = worker.generate(REQUESTS, PLAIN)
    for groups, current in ((before, False), (after, True)):
        outcome = worker.measure(oracle.as_examples(REQUESTS, groups), objective)
        assert (oracle.prob_error(groups, outcome) < 1.0001) == current


def test_siblings_share_one_product_only_for_the_same_input(model_folder, products):
    attention = Rig.alone(worker_spec(model_folder())).model.module.model.layers[0].self_attn
    layers = attention.q_proj.siblings
    for inputs, count in (([torch.randn(2, 36)] * 3, 1), (list(torch.randn(3, 2, 36)), 3)):
        products.clear()
        with copies.fixed_weights():
            for layer, features in zip(layers, inputs, strict=True):
                torch.testing.assert_close(layer(features), F.linear(features, layer.weight))
        assert len(products) == count


@pytest.mark.parametrize(
    ("mkl_is_tuned", "has_avx512", "in_training", "in_decoding"),
    [(True, True, False, False), (False, True, True, True), (False, False, False, True)],
)
def test_the_processor_decides_when_onednn_multiplies(
    monkeypatch, mkl_is_tuned, has_avx512, in_training, in_decoding
):
    monkeypatch.setattr(kernel, "MKL_IS_TUNED", mkl_is_tuned)
    monkeypatch.setattr(kernel, "HAS_AVX512", has_avx512)

    def takes_onednn():
        with torch.profiler.profile() as profile:
            kernel.linear(torch.randn(4, 8), torch.randn(6, 8))
        return "mkldnn::_linear_pointwise" in [event.name for event in profile.events()]

    assert takes_onednn() == in_training
    with copies.fixed_weights():
        assert takes_onednn() == in_decoding


@pytest.mark.parametrize("smallest", [0, 2**40])
def test_a_16_bit_copy_gives_autocasts_products(model_folder, monkeypatch, smallest):
    monkeypatch.setattr(copies, "SMALLEST_WEIGHT", smallest)
    model = Rig.alone(worker_spec(model_folder("qwen2"), dtype="bfloat16")).model
    layers = model.module.model.layers[0].self_attn.q_proj.siblings
    features = torch.randn(1, 5, layers[0].in_features)
    for layer in layers:
        layer.bias.data.normal_()
    with model.decoder(8):
        for layer in layers:
            torch.testing.assert_close(
                layer(features), F.linear(features, layer.weight, layer.bias)
            )
        assert len(layers) == 3 and copies._copies.get().of(layers[0], features)
