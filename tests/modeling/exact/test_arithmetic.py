from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F

from rlexp.modeling.exact import functions
from rlexp.modeling.exact.arithmetic import dot, mix, rounded, total
from rlexp.parallel.cuts import share
from rlexp.parallel.threads import on_threads
from tests.oracle import relative_error


def spread(*shape):
    """Over several powers of ten, as activations are."""
    generator = torch.manual_seed(sum(shape))
    return torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).exp()


@pytest.mark.parametrize("terms", [1, 576, 2048, 9000, 150_000])
def test_a_product_is_the_same_in_any_order_batch_and_split(terms):
    left, right = spread(5, terms), spread(3, terms)
    whole, order = dot(left, rounded(right), terms), torch.randperm(terms)
    assert relative_error(whole, left.double() @ right.double().T) < 1e-4
    assert torch.equal(dot(left[:, order], rounded(right[:, order]), terms), whole)
    assert torch.equal(dot(left[3:4], rounded(right[1:]), terms), whole[3:4, 1:])

    def part(group):
        own = list(share(terms, group.rank, group.size))
        return dot(left[:, own], rounded(right[:, own], group), terms, group)

    assert all(torch.equal(each, whole) for each in on_threads(min(3, terms), part))


def test_no_addition_rounds_even_when_all_terms_are_as_large_as_can_be():
    left, right = (2 - torch.rand(1, 2048, generator=torch.manual_seed(s)) / 99 for s in (0, 1))
    factors = zip(*(rounded(t).values[0].tolist() for t in (left, right)), strict=True)
    expected = sum(Fraction(a) * Fraction(b) for a, b in factors)
    assert Fraction(dot(left, rounded(right), 2048).item()) == expected


def test_rows_with_no_weight_do_not_affect_a_mixture():
    weights, rows = spread(4, 30), spread(30, 8)
    padded = mix(F.pad(weights, (0, 2)), rounded(F.pad(rows, (0, 0, 0, 2), value=1e9)), 64)
    assert torch.equal(padded, mix(weights, rounded(rows), 64))
    assert relative_error(padded, weights.double() @ rows.double()) < 1e-5


def test_a_total_is_the_same_in_any_order_and_keeps_what_is_not_finite():
    values = spread(3, 50_000)
    assert torch.equal(total(values), total(values.flip(-1)))
    assert total(values)[:, 0].tolist() == pytest.approx(values.double().sum(-1).tolist(), rel=1e-6)
    for poison in (torch.nan, torch.inf):
        row = torch.tensor([[1, poison]])
        assert not total(row).isfinite() and not dot(row, rounded(row), 2).isfinite()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (functions.silu, F.silu),
        (functions.gelu, lambda x: F.gelu(x, approximate="tanh")),
        (functions.tanh, torch.tanh),
        *((same, same) for same in (torch.cos, torch.sin)),
        (lambda x: x.abs().log(), lambda x: x.abs().log()),
        (lambda x: x.abs().sqrt(), lambda x: x.abs().sqrt()),
    ],
)
def test_a_value_does_not_depend_on_its_place_in_a_vector(ours, theirs):
    def both(function, values):
        output = function(values := values.clone().requires_grad_())
        return torch.stack([output.detach(), *torch.autograd.grad(output.sum(), values)])

    values = spread(3000)
    assert torch.equal(torch.cat([both(ours, v) for v in values.split(7)], 1), both(ours, values))
    assert relative_error(both(ours, values), both(theirs, values.double())) < 1e-6
