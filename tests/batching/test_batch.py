from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rlexp.batching.batch import Batch
from rlexp.types import Continuation, Example
from tests.batching.strategies import batches


def columns(batch):
    return {name: values.tolist() for name, values in batch.columns.items()}


def test_a_chunk_takes_its_prompt_and_its_own_part_of_every_column():
    first = Example((1, 2), (Continuation((3,)), Continuation((4, 5), (True, False))))
    batch = replace(
        Batch.of([first, Example((6,), (Continuation((7,)),))]),
        advantages=np.array([0.5, 1.5, 2.5, 3.5]),
        weight_versions=np.array([0, 1, 2, 3]),
        truncated=np.array([False, True, False]),
    )
    assert columns(batch.take([range(2, 3), range(1, 2)])) == {
        "prompt_lengths": [1, 2],
        "group_sizes": [1, 1],
        "prompt_ids": [6, 1, 2],
        "lengths": [1, 2],
        "ids": [7, 4, 5],
        "loss_mask": [True, True, False],
        "truncated": [False, True],
        "weight_versions": [3, 1, 2],
        "advantages": [3.5, 1.5, 2.5],
    }


@given(batches, st.integers(1, 7))
def test_a_split_batch_joins_up_again_and_its_parts_are_even(examples, count):
    parts = Batch.of(examples).split(count)
    assert len(parts) == min(count, len(examples))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1
    assert columns(Batch.concatenate(parts)) == columns(Batch.of(examples))
