"""Callbacks, held-out rows and weighted rewards, as a script from TRL has them."""

import pytest
from transformers import TrainerCallback

import rlexp
from rlexp.run.callbacks import Callbacks
from rlexp.tracking.folder import SCORES
from tests.commands import read_lines, small, status
from tests.fixtures.rewards import digits

ROWS = [{"prompt": f"Say {n}.", "answer": str(n)} for n in range(40)]


@pytest.fixture
def train(model_folder, tmp_path):
    def run(*overrides, **arguments):
        config = rlexp.load_config(*small(model_folder(), "sampling.max_new_tokens=6", *overrides))
        return rlexp.train(config, out=tmp_path / "run", dataset=ROWS[:30], **arguments)

    return run


def test_callbacks_see_every_step_and_only_true_ends_the_run(train):
    seen, pairs = [], []
    others = [lambda s, m: pairs.append((s, m["step"])), lambda metrics, step: step == 2, len]
    run = train("train.steps=9", callbacks=[seen.append, *others])
    assert seen[:2] == run.metrics[:2] and pairs == [(0, 0), (1, 1), (2, 2)]
    assert seen[2].items() < run.metrics[2].items()  # The step was then scored.
    assert run.score == run.metrics[2]["validation/reward"]
    assert (status(run.path)["state"], status(run.path)["stopped_early"]) == ("finished", 2)
    assert (run.path / "checkpoints/step_2").exists()
    assert "a callback asked" in " ".join(each.text for each in rlexp.compare(run).verdicts)


@pytest.mark.parametrize(
    "callback",
    [
        lambda logs, step: logs["loss"] == step,
        lambda logs, step=0: logs["loss"] == step,
        lambda number, metrics=None: metrics["loss"] == number,
        lambda step, logs=None: logs["loss"] == step,
    ],
)
def test_one_known_name_settles_the_order_of_a_callbacks_arguments(callback):
    assert Callbacks([callback]).ask_to_stop(3, {"loss": 3})


def test_a_callback_that_raises_loses_no_step(train, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(callbacks=[lambda step: 1 / (2 - step)])
    assert (tmp_path / "run/checkpoints/step_2").exists()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"callbacks": [TrainerCallback()]}, "Move a TrainerCallback's work into one"),
        ({"callbacks": [lambda a, b, c: None]}, r"takes \(a, b, c\). Write it as"),
        ({"rewards": [(float("nan"), digits)]}, "needs a finite weight"),
        ({"rewards": [(2, "number+length")]}, "and one reward"),
        ({"eval_dataset": "test.jsonl"}, "set dataset.eval_path=test.jsonl"),
        ({"eval_dataset": [{"prompt": "Hi"}, 7]}, "eval_dataset=, row 2"),
    ],
)
def test_a_wrong_argument_is_named(train, tmp_path, arguments, text):
    with pytest.raises(rlexp.UsageError, match=text):
        train(**arguments)
    assert not (tmp_path / "run").exists()


def test_held_out_rows_and_weights(train, tmp_path):
    rewards = [(0.2, digits), (-1e-3, "length"), lambda completions, **_: [1] * len(completions)]
    run = train("train.steps=1", eval_dataset=ROWS[28:], rewards=rewards)
    rows, last = status(run.path)["rows"], run.metrics[-1]
    assert (rows["train"], rows["held_out"]) == (30, 10)  # Two of the twelve are trained on.
    parts = [last[f"train/reward/{name}"] for name in ("digits", "length")]
    assert all(parts) and last["train/reward"] == pytest.approx(0.2 * parts[0] - parts[1] / 1e3 + 1)
    with pytest.raises(rlexp.UsageError, match="dataset.eval_path stands for a list of rows"):
        train(f"resume={run.path}", rewards=rewards)


def test_named_held_out_rows_are_benchmarks(train):
    sets = {"easy": ROWS[30:33], "hard": ROWS[33:]}
    run = train("train.steps=1", "dataset.eval_size=4", eval_dataset=sets)
    scored = read_lines(run.path / SCORES)
    assert {each["section"]: len(each["rows"]) for each in scored} == {
        "validation": 4,
        "validation/benchmark/easy": 3,
        "validation/benchmark/hard": 7,
    }
