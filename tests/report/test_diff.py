"""Differences are planted in real runs, and `rlexp diff` must name each."""

import json
import shutil
from pathlib import Path

import pytest

from rlexp import api
from rlexp.errors import UsageError
from rlexp.report.diff import show_diff
from rlexp.runtime.weight_sync_client import RemoteWeightSyncClient
from tests.commands import read_lines, rlexp, small, train, write_lines

ROWS = [{"prompt": f"Count to {n}.", "answer": str(n)} for n in range(16)]
REWARD = "def score(completions, **_):\n    return [len(text) / {} for text in completions]\n"


@pytest.fixture(scope="module")
def make(model_folder, tmp_path_factory):
    """Trains in a project of its own, in which the data and the reward have the same names."""

    def make(*overrides, rows=ROWS, divisor=10):
        home = tmp_path_factory.mktemp("project")
        write_lines(home / "rows.jsonl", rows)
        (home / "reward.py").write_text(REWARD.format(divisor))
        data = ("dataset=file", f"dataset.path={home}/rows.jsonl", "sampling.max_new_tokens=8")
        own = (
            f"dataset.reward={home}/reward.py:score",
            "dataset.eval_size=2",
            "eval.every=0",
            *data,
        )
        given = {each.partition("=")[0] for each in overrides}
        own = [each for each in own if each.partition("=")[0] not in given]
        train(home / "run", *small(model_folder(), *own, *overrides))
        return home / "run"

    return make


@pytest.fixture(scope="module")
def base(make):
    return make()


@pytest.fixture
def diff(capsys):
    def diff(a, b):
        capsys.readouterr()
        parts, text = show_diff(a, b), capsys.readouterr().out
        assert parts == ("first part at" in text)
        return text

    return diff


def cause_in(text):
    assert "Rounding does not explain it." in text
    return text.partition("Likely cause: ")[2]


def test_the_same_run_in_another_folder_does_not_part(make, base, diff):
    text = diff(base, make())
    assert "Data: the same\nCode: the same\nVersions: the same" in text
    assert "do not part in the 3 steps that both have. Compared: rows, 96 saved samples" in text


def test_another_seed_draws_other_prompts(make, base, diff):
    text = diff(base, make("seed=1"))
    assert "first part at step 1, in the prompts" in text
    assert cause_in(text) == "seed: 0 against 1.\n"


def test_an_edited_row_is_named_at_the_step_that_draws_it(make, base, diff):
    prompt = next(s["prompt"] for s in read_lines(base / "samples.jsonl") if s["step"] == 2)
    line = next(n for n, row in enumerate(ROWS, start=1) if row["prompt"] == prompt)
    rows = [row | {"answer": "other"} if row["prompt"] == prompt else row for row in ROWS]
    text = diff(base, make(rows=rows))
    assert "first part at step 2, in the prompts" in text
    assert f"rows.jsonl, line {line} in both, with other content" in text
    assert cause_in(text).endswith("; the training rows.\n")


def test_edited_reward_code_is_shown_with_a_completion_that_it_grades_otherwise(make, base, diff):
    text = diff(base, make(divisor=20))
    assert "first part at step 1, in the reward" in text
    assert "+    return [len(text) / 20 for text in completions]" in text
    first = next(sample for sample in read_lines(base / "samples.jsonl") if sample["reward"])
    assert f"A: {first['reward']}\n  B: {first['reward'] / 2}\n" in text
    assert cause_in(text).endswith("; the reward code.\n")


@pytest.mark.parametrize("setting", ["train.lr=0.011", "train.weight_decay=5"])
def test_a_setting_of_the_optimizer_shows_in_the_update(make, base, diff, setting):
    text = diff(base, make(setting))
    assert "first part at step 1, in the update" in text
    assert cause_in(text).startswith(setting.partition("=")[0])


@pytest.mark.slow
def test_one_weight_update_that_misses_the_generator_is_named(make, diff, monkeypatch):
    """The check of the weights' version is fooled too, or the run would stop at once."""
    apart = "backend.colocated=false", "backend.on_mismatch=warn"
    sound, client, pushes = make(*apart), RemoteWeightSyncClient, []
    push, version = client.push, client.expected_version

    def all_but_the_second(self):
        pushes.append(self)
        return (None) if len(pushes) == 2 else push(self)

    monkeypatch.setattr(client, "push", all_but_the_second)
    monkeypatch.setattr(
        client, "expected_version", lambda self: (0) if len(pushes) == 2 else version(self)
    )
    text = diff(sound, make(*apart))
    assert "first part at step 2, in the generator's weights" in text
    assert "B's generator strays from its own trainer" in text
    assert "stale" in cause_in(text)


@pytest.mark.extra
def test_tp_changes_no_bit_under_exact_numerics_and_only_the_rounding_otherwise(make, base, diff):
    one, two = (make("numerics=exact", f"parallelism.tp_size={size}") for size in (1, 2))
    result = rlexp("diff", one, two)
    assert (result.returncode, "All are the same in every bit." in result.stdout) == (0, True)
    assert "parallelism.tp_size: 1 against 2" in result.stdout
    assert "which rounding can explain" in diff(base, make("parallelism.tp_size=2"))

    samples = read_lines(two / "samples.jsonl")
    samples[40]["trainer_logprobs"][0] += 1e-7
    write_lines(two / "samples.jsonl", samples)
    result = rlexp("diff", one, two)
    assert (result.returncode, "Rounding does not explain it." in result.stdout) == (1, True)


@pytest.mark.parametrize(("flipped", "verdict"), [(1, "explains it"), (16, "does not explain it")])
def test_a_token_is_shown_with_both_log_probabilities(base, diff, tmp_path, flipped, verdict):
    other, samples = shutil.copytree(base, tmp_path / "run"), read_lines(base / "samples.jsonl")
    long = [s for s in samples if s["step"] == 3 and len(s["tokens"]) > 2][:flipped]
    token, logprob = long[0]["tokens"][2], long[0]["logprobs"][2]
    for sample in long:
        sample["logprobs"][0] += 1e-6
        sample["tokens"][2], sample["completion_ids"][2], sample["logprobs"][2] = "\n", 999, -4.5
    write_lines(other / "samples.jsonl", samples)
    text = diff(base, other)
    assert "first part at step 3, in a sampled token" in text and "parts at token 3" in text
    assert f"A: {token!r}" in text and f"log-probability {logprob:.7g}" in text
    assert "B: '\\n' (id 999), log-probability -4.5\n" in text
    assert f"Rounding {verdict}" in text


def test_a_run_in_the_first_format_compares_and_says_what_it_did_not_record(diff):
    old = Path(__file__).parents[1] / "fixtures/format_1/run"
    assert "Data: not recorded in both runs" in diff(old, old)


def test_a_sweep_or_a_damaged_log_is_refused_by_name(base, tmp_path):
    with pytest.raises(UsageError, match="is not one run. Choose among"):
        show_diff(base, base.parent)
    other = shutil.copytree(base, tmp_path / "run")
    (other / "samples.jsonl").write_text("broken\n" + json.dumps({"step": 1}) + "\n")
    with pytest.raises(UsageError, match="samples.jsonl, line 1"):
        show_diff(base, other)


def test_sft_names_another_prompt_and_shows_a_small_change_of_the_optimizer(make, diff):
    plain = make("algorithm=sft")
    text = diff(plain, make("algorithm=sft", "dataset.system_prompt=Hello"))
    assert "has the same content, and other tokens" in text
    assert cause_in(text).startswith("dataset.system_prompt")
    assert "Likely cause: train.betas" in diff(
        plain, make("algorithm=sft", "train.betas=[0.8,0.9]")
    )


def test_two_evaluations_of_one_run_name_their_checkpoints(model_folder, diff, tmp_path):
    run = tmp_path / "run"
    for name, start in (("a", small(model_folder())), ("b", (f"resume={run}", "train.steps=5"))):
        train(run, *start)
        api.evaluate(api.load_config(f"resume={run}"), out=tmp_path / name)
    assert f"the checkpoint: {run}/checkpoints/step_3 against" in cause_in(
        diff(tmp_path / "a", tmp_path / "b")
    )


def test_another_loss_from_the_same_file_is_named(make, diff, tmp_path):
    text = "def {}(logprobs, advantages):\n    return -{} * logprobs * advantages\n"
    (tmp_path / "loss.py").write_text(text.format("once", 1) + text.format("twice", 2))
    runs = (make(f"algorithm.custom_loss={tmp_path}/loss.py:{name}") for name in ("once", "twice"))
    assert "algorithm.custom_loss" in cause_in(diff(*runs))
