from hypothesis import given
from hypothesis import strategies as st

from rlexp.data.batching import deal, token_count
from rlexp.types import Continuation, Example, continuations_of
from tests.data.test_packing import batches


@given(batches, st.integers(1, 30), st.booleans(), st.integers(1, 7), st.integers(1, 5))
def test_every_continuation_is_dealt_once_and_all_ranks_make_equally_many_passes(
    examples, budget, split, ranks, at_least
):
    hands = deal(examples, budget, split=split, ranks=ranks, at_least=at_least)
    assert len(hands) == ranks
    assert len({len(hand) for hand in hands}) == 1
    dealt = [
        pair
        for hand in hands
        for batch in hand
        if batch.places
        for pair in zip(batch.places, continuations_of(batch.examples), strict=True)
    ]
    assert sorted(dealt, key=lambda pair: pair[0]) == list(enumerate(continuations_of(examples)))


def test_ranks_are_balanced_by_tokens_and_not_by_rows():
    rows = [Example((1,) * (size - 1), (Continuation((2,)),)) for size in (10, 10, 40, 10, 10)]
    hands = deal(rows, 100, split=True, ranks=2)
    assert [[token_count(e) for e in hand[0].examples] for hand in hands] == [[40], [10] * 4]


def test_a_group_that_is_left_over_is_shared_between_ranks():
    group = Example((1,) * 5, (Continuation((2,) * 10),) * 4)
    hands = deal([group] * 3, 1000, split=True, ranks=2)
    assert [[token_count(e) for e in hand[0].examples] for hand in hands] == [[45, 25]] * 2
