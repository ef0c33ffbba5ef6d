"""Products and sums: close to float64's, and the same in any order, split and kernel."""

from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F

from rlexp.modeling.exact import products, sums
from rlexp.modeling.exact.products import add_product, product, sliced
from rlexp.parallel.cuts import share
from rlexp.parallel.groups import SingleGroup
from rlexp.parallel.threads import on_threads
from tests.modeling.exact.values import spread
from tests.oracle import relative_error

ALONE = SingleGroup()


def times(left, right, count=3, group=ALONE):
    return product(sliced(left, count, group), sliced(right, count, group, right=True), group)


@pytest.fixture(params=[True, False], ids=["int8", "floats"])
def kernel(request, monkeypatch):
    """Without oneDNN, torch multiplies int8 in a plain loop, which is right on any processor."""
    if request.param and not products.has_int8(torch.device("cpu")):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr(products, "has_int8", lambda _: request.param)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("terms", [1, 2, 576, 9000, 150_000])
def test_a_product_is_the_same_in_any_order_batch_and_split(kernel, terms, count):
    left, right = spread(5, terms), spread(3, terms)
    whole, order = times(left, right, count), torch.randperm(terms)
    # A term is off by at most two units of its factors' last digits, and the errors are random.
    limit = terms**0.5 * 2.0 ** (3 - 8 * count) * left.abs().amax(1)[:, None] * right.abs().amax(1)
    assert ((whole - left.double() @ right.double().T).abs() < limit).all()
    assert torch.equal(times(left[:, order], right[:, order], count), whole)
    assert torch.equal(times(left[3:4], right[1:], count), whole[3:4, 1:])
    assert torch.equal(times(left.T.contiguous().T, right.T.contiguous().T, count), whole)

    def part(group):
        own = list(share(terms, group.rank, group.size))
        return times(left[:, own], right[:, own], count, group)

    assert all(torch.equal(each, whole) for each in on_threads(3, part))


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("digit", [-128, 127])
def test_no_sum_overflows_when_every_digit_is_as_large_as_can_be(kernel, count, digit):
    terms, one = 140_000, torch.ones(2, 1)
    factor = products.Sliced(torch.full((2, count * terms), digit, dtype=torch.int8), one, count)
    expected = terms * digit**2 * (65536 + 2 * 256 + (3 if count == 3 else 1)) / 2**28
    assert torch.equal(product(factor, factor), torch.full((2, 2), expected))


@pytest.mark.parametrize("count", [2, 3])
def test_the_digits_are_those_of_the_nearest_integer(count):
    values = torch.cat([spread(4, 50), torch.tensor([[1.9607, -1.9607, 1.999999, -2]]).T], 1)
    values[:, :50] /= values[:, :50].abs().amax(1, keepdim=True)
    found = sliced(values, count)
    for row, digits, scale in zip(
        values, found.digits.view(4, count, -1), found.scales, strict=True
    ):
        unit = Fraction(scale.item()) / 2 ** (8 * count - 2)
        integers = sum(each.long() * 256**place for place, each in enumerate(digits.flip(0)))
        assert integers.tolist() == [round(Fraction(value) / unit) for value in row.tolist()]


def test_tiles_change_no_bit(kernel, monkeypatch):
    left, right = spread(700, 9), spread(600, 9)
    whole, added = times(left, right), torch.zeros(700, 600, dtype=torch.float64)
    monkeypatch.setitem(products._TILE, "cpu", 1)
    add_product(added, sliced(left, 3), sliced(right, 3, right=True), ALONE)
    assert torch.equal(times(left, right), whole) and torch.equal(added, sums.on_grid(whole))


@pytest.mark.parametrize("length", [30, 100_000])
def test_a_weighted_sum_is_exact_and_ignores_rows_with_no_weight(length):
    weights, rows = spread(2, length).softmax(-1), spread(length, 3)

    def mixed(weights, rows):
        vectors, scales = sums.rounded(rows, -1)
        return sums.shares(weights, scales.T, -1), vectors

    shares, vectors = mixed(weights, rows)
    pairs = zip(shares[0].tolist(), vectors[:, 0].tolist(), strict=True)
    assert Fraction((shares @ vectors)[0, 0].item()) == sum(
        Fraction(a) * Fraction(b) for a, b in pairs
    )
    padded = mixed(F.pad(weights, (0, 2)), F.pad(rows, (0, 0, 0, 2), value=1e9))
    assert torch.equal(padded[0] @ padded[1], shares @ vectors)
    assert relative_error(shares @ vectors, weights.double() @ rows.double()) < 1e-5


def test_a_total_is_the_same_in_any_order_and_keeps_what_is_not_finite():
    values = spread(3, 50_000)
    assert torch.equal(sums.total(values), sums.total(F.pad(values.flip(-1), (0, 999))))
    assert relative_error(sums.total(values)[:, 0], values.double().sum(-1)) < 1e-6
    for poison in (torch.nan, torch.inf):
        row = torch.tensor([[1, poison]])
        assert not sums.total(row).isfinite() and not times(row, row).isfinite()
