import json

import pytest

from tests.commands import plan, read_lines, small, train, write_lines


@pytest.fixture
def options(model_folder, tmp_path):
    """Of 8 rows one is too long, which leaves 7 in batches of 3."""
    rows = [{"prompt": f"Row {n}" if n != 3 else "x" * 200} for n in range(8)]
    data = ("dataset=file", f"dataset.path={write_lines(tmp_path / 'rows.jsonl', rows)}")
    sizes = ("train.batch_size=3", "algorithm.group_size=2", "sampling.max_new_tokens=4")
    given = small(model_folder(), *data, *sizes, "eval.every=0", "dataset.shuffle=false")
    return [each for each in given if not each.startswith("train.steps=")]


@pytest.mark.parametrize(("epochs", "steps"), [(1, 3), (3, 7), (0.5, 2), (0.01, 1)])
def test_epochs_become_the_fewest_steps_that_cover_the_usable_rows(options, epochs, steps):
    assert plan(*options, f"train.epochs={epochs}").config.train.steps == steps


def test_a_run_of_epochs_goes_on_by_epochs_or_by_steps(options, tmp_path):
    def last_step(*overrides):
        return train(run, *overrides)[-1]["step"]

    run = tmp_path / "run"
    assert last_step(*options, "train.epochs=1") == 3
    prompts = [sample["prompt"][-1] for sample in read_lines(run / "samples.jsonl")[::2]]
    assert "".join(prompts) == "012456701"
    assert last_step(f"resume={run}") == 3
    assert last_step(f"resume={run}", "train.epochs=2", "train.batch_size=2") == 3 + 3
    assert last_step(f"resume={run}", "train.steps=7") == 7
    assert json.loads((run / "config.json").read_text())["train"]["epochs"] is None


def test_the_extra_rows_of_dynamic_sampling_do_not_shorten_a_further_epoch(options, tmp_path):
    flat = [each for each in options if not each.startswith("dataset.reward=")]
    flat += ["algorithm=dapo", "algorithm.max_rollouts=3", "dataset.reward=0*length"]
    flat += ["algorithm.overlong_buffer=0"]
    last = train(tmp_path / "run", *flat, "train.epochs=1")[-1]
    assert (last["step"], last["train/rollouts"]) == (3, 3)
    assert train(tmp_path / "run", f"resume={tmp_path / 'run'}", "train.epochs=2")[-1]["step"] == 5
