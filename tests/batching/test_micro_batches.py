import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlexp.batching.batch import Batch
from rlexp.batching.micro_batches import Batching
from rlexp.batching.packing import pack_batch
from rlexp.types import Continuation, Example
from tests.batching.strategies import batches, sequences


def planned(examples, batching, split=True):
    batch = Batch.of(examples)
    return batch, batching.plan(batch, range(len(batch)), split=split)


def sequences_in(batch):
    pairs = zip(batch.example_of, batch.by_sequence(batch.ids), strict=True)
    return [(tuple(batch.prompt(example)), tuple(ids)) for example, ids in pairs]


def first_costs(examples, batching):
    batch, plans = planned(examples, batching)
    return [[batch.take([chunk]).token_count for chunk in plan[0]] for plan in plans]


@given(batches, st.integers(1, 30), st.booleans(), st.integers(1, 7), st.integers(1, 5))
def test_every_sequence_is_assigned_once_and_all_replicas_make_equally_many_passes(
    examples, budget, split, replicas, min_count
):
    batch, plans = planned(examples, Batching(budget, replicas, min_count), split)
    assert len(plans) == replicas
    assert len({len(plan) for plan in plans}) == 1
    assigned = [
        pair
        for plan in plans
        for chunks in filter(None, plan)
        for pair in zip(
            [i for c in chunks for i in c], sequences_in(batch.take(chunks)), strict=True
        )
    ]
    assert sorted(assigned) == list(enumerate(sequences(examples)))


@given(batches, st.integers(1, 40), st.booleans())
def test_micro_batches_keep_everything_in_order_and_within_the_budget(examples, budget, split):
    batch, (plan,) = planned(examples, Batching(budget), split)
    parts = [batch.take(chunks) for chunks in plan]
    assert [sequence for part in parts for sequence in sequences_in(part)] == sequences(examples)
    for part in parts:
        indivisible = len(part.lengths if split else part) == 1
        assert indivisible or len(pack_batch(part).ids) <= part.token_count <= budget
    assert split or [chunk for chunks in plan for chunk in chunks] == batch.groups


@given(batches, st.integers(1, 30), st.integers(2, 7))
def test_fixed_passes_are_the_same_for_any_number_of_replicas(examples, budget, replicas):
    (alone,), shared = (
        planned(examples, Batching(budget, n, fixed=True))[1] for n in (1, replicas)
    )
    passes = [chunks for plan in shared for chunks in plan if chunks]
    first = lambda chunks: chunks[0].start  # noqa: E731
    assert sorted(passes, key=first) == sorted(alone, key=first)
    assert len(alone) >= min(2, len(examples)) and all(alone)


def test_replicas_are_balanced_by_tokens_and_not_by_rows():
    rows = [Example((1,) * (size - 1), (Continuation((2,)),)) for size in (10, 10, 40, 10, 10)]
    assert first_costs(rows, Batching(100, 2)) == [[40], [10] * 4]


def test_a_group_that_is_left_over_is_shared_between_replicas():
    group = Example((1,) * 5, (Continuation((2,) * 10),) * 4)
    assert first_costs([group] * 3, Batching(1000, 2)) == [[45, 25]] * 2


@pytest.mark.parametrize(
    ("device", "setting", "prompt", "costs"),
    [
        ("cpu", None, 200, [700, 500]),
        ("cpu", None, 400, [1200]),
        ("cpu", None, 1500, [2000, 1800]),
        ("cuda", None, 100, [900]),
        ("cpu", 768, 400, [700, 700, 600]),
    ],
)
def test_a_cpus_default_passes_are_small_unless_they_would_repeat_a_long_prompt(
    device, setting, prompt, costs
):
    group = Example((1,) * prompt, (Continuation((2,) * 100),) * 8)
    batch, (plan,) = planned([group], Batching.on(device, setting))
    assert [batch.take(chunks).token_count for chunks in plan] == costs


@pytest.mark.parametrize(("setting", "rows", "passes"), [(None, 4, 1), (None, 5, 2), (768, 4, 2)])
def test_on_a_cpu_a_little_more_than_one_pass_is_one_pass(setting, rows, passes):
    examples = [Example((n,) * 50, (Continuation((2,) * 200),)) for n in range(rows)]
    assert len(planned(examples, Batching.on("cpu", setting))[1][0]) == passes
