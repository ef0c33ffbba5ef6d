import pytest
import torch
import torch.nn.functional as F

from rlexp.kernels import linear as kernel
from tests import oracle
from tests.parallel.test_tensor import assert_matches_stock, gradients_on_threads
from tests.ranks import worker_spec

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.parametrize("rows", [1, 32, 200])
@pytest.mark.parametrize("shape", [(300, 130), (100, 400), (2001, 33)])
def test_a_product_and_its_gradients_match_float64(rows, shape):
    torch.manual_seed(0)
    inputs = [torch.randn(1, rows, 2 * shape[1]), torch.randn(shape), torch.randn(shape[0])]

    def results(function, dtype):
        features, weight, bias = leaves = [t.to(dtype, copy=True).requires_grad_() for t in inputs]
        output = function(features[..., ::2], weight, bias)
        assert output.is_contiguous()
        output = output + function(features[..., ::2], weight).mul_(2)
        return output.detach(), *torch.autograd.grad(output.square().sum() + output.sum(), leaves)

    assert kernel._applies(inputs[0], inputs[1])
    ours, theirs = results(kernel.linear, torch.float32), results(F.linear, torch.float64)
    assert max(map(oracle.relative_error, ours, theirs)) < 2e-6


@pytest.mark.parametrize(("family", "tp_size"), [("llama", 1), ("llama_untied", 2)])
def test_a_model_trains_the_same_through_it(model_folder, monkeypatch, family, tp_size):
    monkeypatch.setattr(kernel, "SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(kernel, "_FEW_ROWS", 30)
    folder = model_folder(family)
    assert_matches_stock(folder, gradients_on_threads(worker_spec(folder), tp_size))
