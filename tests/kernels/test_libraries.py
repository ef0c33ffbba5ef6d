import pytest
import torch

from rlexp.kernels.libraries import PANEL, Panels, Reordered
from tests import oracle

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.parametrize("layout", [Panels, Reordered])
@pytest.mark.parametrize("rows", [(1,), (1, 32), (3, 5)])
@pytest.mark.parametrize("widths", [[PANEL], [7], [3 * PANEL, PANEL + 1, 2 * PANEL - 1]])
def test_a_layout_gives_each_weights_product_as_float64_does(layout, rows, widths):
    torch.manual_seed(0)
    weights = [torch.randn(width, 70) for width in widths]
    features = torch.randn(*rows, 140)[..., ::2]

    biases = list(map(torch.randn, widths))

    products = layout(weights, biases).products(features)

    for weight, bias, product in zip(weights, biases, products, strict=True):
        assert product.shape == (*rows, len(weight))
        assert oracle.relative_error(product, features.double() @ weight.double().T + bias) < 2e-6


@pytest.mark.parametrize("layout", [Panels, Reordered])
def test_two_copies_of_a_weight_round_alike(layout):
    """A resumed run makes its copies at other addresses."""
    torch.manual_seed(0)
    weight, features = torch.randn(500, 300), torch.randn(31, 300)
    copies = [layout([weight.clone()], []) for _ in range(4)]
    first, *others = (copy.products(features.clone())[0] for copy in copies)
    assert all(torch.equal(first, other) for other in others)
