"""The exact form of each operation, against torch's own in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from rlexp.modeling.exact.operations import ExactOperations
from tests.modeling.exact.values import spread
from tests.oracle import relative_error

ELEMENTWISE = {
    "exp": lambda x: x.clamp(max=30).exp(),
    "expm1": lambda x: (x / 1e4).expm1(),
    "log": lambda x: x.abs().log(),
    "log1p": lambda x: (x.abs() / 1e7).log1p(),
    "sqrt": lambda x: x.abs().sqrt(),
    "rsqrt": lambda x: x.abs().rsqrt(),
    "powers": lambda x: x**3 + (x.abs() + 1) ** -2 + x.abs() ** 0.3 + 1.1**x,
    "sin": lambda x: (x * 4096).sin(),
    "cos": lambda x: (x * 4096).cos(),
    "tanh": torch.tanh,
    "erf": torch.erf,
    "sigmoid": torch.sigmoid,
    "logsigmoid": F.logsigmoid,
    "softplus": F.softplus,
    "silu": F.silu,
    "gelu": F.gelu,
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "alpha": lambda x: x.add(x * x, alpha=0.3).addcmul(x, x, value=0.7) + torch.rsub(x, 2, alpha=3),
    "complex": lambda x: (torch.polar(x.abs(), x).detach() * torch.complex(x, x * 3)).imag,
}
OF_ROWS = {
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.view(len(x), 5, 2, 30).mean((1, 3)),
    "broadcast": lambda x: x * x[:, :1],
    "cumsum": lambda x: x.cumsum(-1),
    "softmax": lambda x: x.view(len(x), 10, 30).softmax(1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "normalize": lambda x: F.normalize(x, p=1) + F.normalize(x),
    "layer_norm": lambda x: F.layer_norm(x, [300], *spread(2, 300).to(x.dtype)),
    "linear": lambda x: F.linear(x, spread(9, 300).to(x.dtype), spread(9).to(x.dtype)),
    "bmm": lambda x: x.repeat(1, 2).view(-1, 1, 600) @ x.repeat(1, 4).view(-1, 600, 2),
    "index_select": lambda x: x.index_select(1, torch.arange(900) % 7),
    "index": lambda x: x[:, torch.arange(900) % 7],
    "gather": lambda x: x.gather(1, (torch.arange(900) % 7).expand(len(x), -1)),
    "topk": lambda x: x.topk(9).values + x.topk(9, largest=False).values + x.sort().values[:, :9],
}


def with_gradient(function, values):
    output = function(values := values.clone().requires_grad_())
    weights = torch.arange(output[0].numel()).view(output.shape[1:]) % 7 + 1
    return output.detach(), *torch.autograd.grad(
        output, values, weights.to(output).expand_as(output)
    )


@pytest.mark.parametrize("name", [*ELEMENTWISE, *OF_ROWS])
def test_a_form_is_accurate_and_a_row_does_not_depend_on_the_others(name):
    function, values = (ELEMENTWISE | OF_ROWS)[name], spread(7, 300)
    values = values.view(-1, 21) if name in ELEMENTWISE else values
    with ExactOperations() as operations:
        whole = with_gradient(function, values)
        parts = [with_gradient(function, rows) for rows in values.split(3)]
    assert not operations.strangers
    expected = with_gradient(function, values.double())
    for found, pieces, wanted in zip(whole, zip(*parts, strict=True), expected, strict=True):
        assert torch.equal(found, torch.cat(pieces))
        assert relative_error(found, wanted) < (1e-5 if name in ("linear", "bmm") else 1e-6)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "sqrt"])
def test_the_ends_of_the_range_are_torchs(name):
    values = torch.tensor([-math.inf, -1e30, -200, -1, 0, 1e-30, 1, 200, 1e30, math.inf, math.nan])
    with ExactOperations():
        found = getattr(torch, name)(values)
    torch.testing.assert_close(
        found, getattr(torch, name)(values), rtol=1e-6, atol=1e-8, equal_nan=True
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda: 0.0 ** torch.arange(3.0),
        lambda: (-2.0) ** torch.tensor([0, 1, 2, 0.5]),
        lambda: torch.tensor([-math.inf, 1]).sum(),
        lambda: torch.tensor([-math.inf, -math.inf]).logsumexp(0),
        lambda: F.avg_pool2d(torch.arange(48.0).view(2, 4, 6), (2, 3)),
        lambda: torch.empty(0).cumsum(0),
        lambda: torch.arange(1, 4).log(),
    ],
)
def test_rare_arguments_give_torchs_value(function):
    with ExactOperations() as operations:
        found = function()
    torch.testing.assert_close(found, function(), equal_nan=True)
    assert not operations.strangers


@pytest.mark.parametrize("shape", [(2, 3, 8, 12), (5, 3, 2, 4, 4)])
def test_patches_are_embedded_as_a_convolution_does(shape):
    convolve, size = (F.conv2d, (4, 4)) if len(shape) == 4 else (F.conv3d, shape[2:])
    operands = spread(*shape), spread(7, 3, *size), spread(7)
    with ExactOperations() as operations:
        found = convolve(*operands, stride=size)
    assert not operations.strangers
    assert relative_error(found, convolve(*(t.double() for t in operands), stride=size)) < 1e-5


def test_a_tie_goes_to_the_lower_index():
    values = torch.tensor([-0.0, 0, 2, -1, 2, 0, 2]).repeat(9)
    with ExactOperations():
        found = values.topk(30, sorted=False).indices
    assert found.tolist() == [*(n for n in range(63) if values[n] == 2), 0, 1, 5]


def test_an_operation_with_no_exact_form_still_runs_and_is_named():
    with ExactOperations() as operations:
        found = torch.tensor([1.0]).atan(), torch.tensor([3, 4]).cumprod(0)
    assert found[0].item() == pytest.approx(math.pi / 4) and operations.strangers == {"atan"}
