from hypothesis import given
from hypothesis import strategies as st

from rlexp.data.batching import micro_batches, token_count
from rlexp.data.packing import pack
from rlexp.types import Continuation, Example

tokens = st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple)  # so that prefixes recur
continuations = st.lists(tokens.map(Continuation), min_size=1, max_size=4).map(tuple)
batches = st.lists(st.builds(Example, tokens, continuations), min_size=1, max_size=5)


def sequences(examples):
    return [(example.prompt, c.ids) for example in examples for c in example.continuations]


@given(batches)
def test_each_token_is_predicted_from_exactly_its_own_history(examples):
    packed = pack(examples)
    segment_of = {row: segment for segment in packed.segments for row in segment.rows}
    expected = [(p + ids[:i], ids[i]) for p, ids in sequences(examples) for i in range(len(ids))]
    for row, target, (history, token) in zip(
        packed.predicting_rows, packed.targets, expected, strict=True
    ):
        seen = [other for other in segment_of[row].visible if other <= row]
        assert (tuple(packed.ids[other] for other in seen), target) == (history, token)
        assert [packed.positions[other] for other in seen] == list(range(len(history)))


@given(batches, st.integers(1, 40), st.booleans())
def test_micro_batches_keep_everything_in_order_and_within_the_budget(examples, budget, split):
    parts = micro_batches(examples, budget, split=split)
    assert [sequence for part in parts for sequence in sequences(part)] == sequences(examples)
    for part in parts:
        indivisible = len(sequences(part) if split else part) == 1
        assert indivisible or len(pack(part).ids) <= sum(map(token_count, part)) <= budget
    assert split or [example for part in parts for example in part] == examples


def test_a_prompt_and_a_shared_start_are_laid_out_once():
    group = (Continuation((7, 8)), Continuation((9, 9, 9)))
    packed = pack([Example((1, 2, 3), group), Example((1, 2, 4), group[:1])])
    assert packed.ids == [1, 2, 3, 7, 9, 9, 4, 7]


@given(batches)
def test_no_history_is_computed_twice(examples):
    fed = [prompt + ids[:-1] for prompt, ids in sequences(examples)]
    assert len(pack(examples).ids) == len({each[: i + 1] for each in fed for i in range(len(each))})
