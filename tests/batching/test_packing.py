import sys

import numpy as np
from hypothesis import given

from rlexp.batching.batch import Batch
from rlexp.batching.packing import pack_batch
from rlexp.types import Continuation, Example
from tests.batching.strategies import batches, sequences


@given(batches)
def test_each_token_is_predicted_from_exactly_its_own_history(examples):
    packed = pack_batch(batch := Batch.of(examples))
    segment_of = {row: segment for segment in packed.segments for row in segment.rows}
    expected = [(p + ids[:i], ids[i]) for p, ids in sequences(examples) for i in range(len(ids))]
    for row, target, (history, token) in zip(
        packed.predicting_rows, batch.ids, expected, strict=True
    ):
        seen = [other for other in segment_of[row].key_rows if other <= row]
        assert (tuple(packed.ids[seen]), target) == (history, token)
        assert packed.positions[seen].tolist() == list(range(len(history)))


def test_a_prompt_and_a_shared_start_are_laid_out_once():
    group = (Continuation((7, 8)), Continuation((9, 9, 9)))
    packed = pack_batch(Batch.of([Example((1, 2, 3), group), Example((1, 2, 4), group[:1])]))
    assert packed.ids.tolist() == [1, 2, 3, 7, 9, 9, 4, 7]


@given(batches)
def test_no_history_is_computed_twice(examples):
    fed = [prompt + ids[:-1] for prompt, ids in sequences(examples)]
    histories = {each[: i + 1] for each in fed for i in range(len(each))}
    assert len(pack_batch(Batch.of(examples)).ids) == len(histories)


def test_longer_sequences_take_no_more_lines_of_python_to_pack():
    def lines_run(length):
        ids = np.random.default_rng(0).integers(1000, 50_000, (4, length))
        ids[1, : length // 2] = ids[0, : length // 2]
        group = tuple(Continuation(tuple(each.tolist())) for each in ids)
        batch, events = Batch.of([Example((1,) * length, group)] * 2), []

        def trace(*_):
            events.append(None)
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        pack_batch(batch)
        sys.settrace(earlier)
        return len(events)

    assert lines_run(5000) <= lines_run(10) > 100
