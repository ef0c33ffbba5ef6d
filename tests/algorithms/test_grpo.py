"""The logic of a GRPO step, against fake clients."""

import inspect
import math

import pytest

from rlexp.errors import UsageError
from rlexp.usercode.functions import UserFunction
from tests.algorithms.fakes import FakeModel, grpo_step
from tests.fixtures import maths


def calls_of(model):
    return [(kind, batch.prompt_ids.tolist()) for kind, batch in model.calls]


def with_advantages(function, **options):
    functions = {"custom_advantages": UserFunction("the key", function.__name__, function)}
    model, _ = grpo_step("train.batch_size=1", functions=functions, **options)
    return model.calls[0][1].advantages.tolist()


def test_one_mini_batch_takes_one_pass():
    assert calls_of(grpo_step()[0]) == [("train", [0, 1, 2, 3])]


def test_all_old_logprobs_are_found_before_the_first_update():
    sizes = ("train.batch_size=5", "train.minibatches=3", "algorithm.updates_per_rollout=2")
    model, log = grpo_step(*sizes)
    updates = [("train", [0, 1]), ("train", [2, 3]), ("train", [4])]
    assert calls_of(model) == [("logprobs", [2, 3]), ("logprobs", [4]), *updates, *updates]
    assert {value for _, batch in model.calls[3:] for value in batch.old_logprobs} == {-1}
    assert log.metrics["train/token_mult_prob_error"] == 1
    assert {sample.trainer_logprobs[0] for sample in log.samples} == {-1}
    assert (log.metrics["train/loss"], log.metrics["train/tokens"]) == (2.5, 5 * (1 + 6))


def test_dynamic_sampling_that_finds_too_few_groups_makes_fewer_updates():
    def reward(row, ids):
        return len(ids) * (row in (1, 9))

    model, log = grpo_step("algorithm=dapo", "train.minibatches=4", reward=reward)
    assert calls_of(model) == [("logprobs", [9]), ("train", [1]), ("train", [9])]
    assert (log.metrics["train/rollouts"], log.metrics["train/flat_groups"]) == (3, 10 / 12)


@pytest.mark.parametrize(("masks", "error"), [(False, (3 + 3 * math.e) / 6), (True, 1)])
def test_the_mismatch_is_measured_on_the_tokens_that_are_trained_on(masks, error):
    model = FakeModel()
    model.truncated_error = 1
    _, log = grpo_step(f"algorithm.mask_truncated={masks}", model=model)
    assert log.metrics["train/token_mult_prob_error"] == pytest.approx(error)
    assert log.metrics["train/mean_gen_tokens_per_sample"] == 2


def test_custom_advantages_are_given_by_completion_or_by_token():
    assert with_advantages(maths.centred) == [-1, 0, 0, 1, 1, 1]
    assert with_advantages(maths.discounted) == pytest.approx([-1, 0, 0, 1, 0.9, 0.81])


def test_custom_advantages_never_see_a_completion_with_no_reward():
    seen = {}

    def note(**arguments):
        seen.update(arguments)
        return arguments["rewards"]

    found = with_advantages(note, reward=lambda _, ids: None if len(ids) == 2 else len(ids))
    assert found == [1, 0, 0, 3, 3, 3]
    assert seen == {
        "rewards": [1, 3],
        "lengths": [1, 3],
        "truncated": [False, True],
        "completions": ["x", "xxx"],
        "completion_ids": [[7], [7, 7, 7]],
        "loss_mask": [[True], [True, True, True]],
        "logprobs": [[-1], [-1, -1, -1]],
        "row": {"n": 0},
    }


@pytest.mark.parametrize(
    ("function", "offset", "fault"),
    [
        (maths.divides, 1, "raised ZeroDivisionError"),
        (maths.too_few, 0, "returned 2 values for 3 completions"),
        (maths.one_number, 0, "returned 1.0, not one value for each completion"),
        (maths.not_finite, 0, "returned nan, which is not a finite number"),
        (maths.too_long, 0, r"returned the shape \(2,\) for a completion of 1 tokens"),
    ],
)
def test_faulty_advantages_are_named_with_their_line(function, offset, fault):
    line = inspect.getsourcelines(function)[1] + offset
    with pytest.raises(
        UsageError, match=rf"{function.__name__} \(.*maths.py, line {line}\) {fault}"
    ):
        with_advantages(function)
