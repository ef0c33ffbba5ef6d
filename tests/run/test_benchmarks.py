"""Benchmarks, a chosen metric, and the scores of single rows, in whole runs."""

import numpy as np
import pytest

import rlexp
from rlexp.errors import UsageError
from rlexp.tracking.scores import HeldOutScores
from tests import oracle
from tests.commands import DIGITS, plan, read_lines, results, small, train, write_lines


@pytest.fixture
def rows(tmp_path):
    def write(name, count, **columns):
        made = [
            {"prompt": f"{name} {n}?"}
            | {key: value * (1 + n % 5) for key, value in columns.items()}
            for n in range(count)
        ]
        return write_lines(tmp_path / f"{name}.jsonl", made)

    return write


def assert_rows_make_up_the_metrics(run, *names):
    metrics = {each["step"]: each for each in read_lines(run / "metrics.jsonl")}
    seen = set()
    for record in read_lines(run / "held_out_scores.jsonl"):
        for name, values in record["scores"].items():
            seen.add(key := f"{record['section']}/{name}")
            assert np.mean(values) == pytest.approx(
                metrics[record["step"]][key], rel=1e-5, abs=1e-6
            )
    assert seen >= {f"validation/{name}" for name in names}


def test_a_benchmark_is_scored_as_an_evaluation_would_and_changes_no_training(
    model_folder, rows, tmp_path
):
    file, reward = rows("sums", 5, answer="1"), f"{DIGITS}+0.1*length"
    listed = f"eval.benchmarks=[{{name:own,path:'{file}'}},{{path:'{file}',reward:length}}]"
    watched = train(tmp_path / "with", *small(model_folder(), reward, listed))
    train(tmp_path / "without", *small(model_folder(), reward))
    assert results(tmp_path / "with")[1:] == results(tmp_path / "without")[1:]
    alone = rlexp.load_config(
        *small(tmp_path / "with", reward, f"dataset.path={file}")[:3],
        reward,
        f"dataset.path={file}",
        "sampling.max_new_tokens=16",
    )
    scored = rlexp.evaluate(alone, out=tmp_path / "scored").metrics[0]
    for name in ("reward", "reward/digits", "reward_stderr"):
        assert watched[-1][f"validation/benchmark/own/{name}"] == pytest.approx(
            scored[f"validation/{name}"]
        )
    assert watched[-1]["validation/benchmark/sums/reward"] == scored["validation/reward/length"]
    assert_rows_make_up_the_metrics(tmp_path / "with", "pass@1", "benchmark/own/reward/digits")

    sample = read_lines(tmp_path / "with/held_out_samples.jsonl")[-6]
    assert (sample["row"], sample["answer"]) == (f"{file}, line 5", "11111")
    for each in (sample, read_lines(tmp_path / "with/samples.jsonl")[0]):
        parts = each["rewards"]
        assert each["reward"] == pytest.approx(parts["digits"] + 0.1 * parts["length"])
    report = rlexp.compare([tmp_path / "with", tmp_path / "without"], out=tmp_path)
    assert "benchmark/own/reward" in [chart.metric for chart in report.charts]


def test_a_benchmark_leaves_out_what_is_trained_on_and_names_its_faults(model_folder, rows):
    own, other = rows("rows", 30, answer="1"), rows("rows2", 2, answer="x")
    both = write_lines(own.with_name("both.jsonl"), read_lines(own) + read_lines(other))

    def planned(entry):
        return plan(*small(model_folder(), f"dataset.path={own}", f"eval.benchmarks=[{entry}]"))

    found = planned(f"{{path:'{both}'}}")
    assert len(found.dataset.benchmarks["both"].held_out) == 2 + 16
    assert any("left out of the benchmark both: 14 held-out" in note for note in found.notes)
    with pytest.raises(UsageError, match=r"In the benchmark rows2: .*line 1: the answer 'x'"):
        planned(f"{{path:'{other}',reward:number}}")
    with pytest.raises(UsageError, match=r"eval.benchmarks, source 1: there is no setting pth"):
        planned("{pth:a}")


@pytest.mark.parametrize("algorithm", ["dpo", "sft"])
def test_runs_that_sample_nothing_are_paired_by_row_too(model_folder, rows, tmp_path, algorithm):
    columns = {"chosen": "yes ", "rejected": "no "}
    common = f"algorithm={algorithm}", f"dataset.path={rows('pairs', 40, **columns)}"
    common += (f"eval.benchmarks=[{{path:'{rows('more', 3, **columns)}'}}]",)
    common += ("algorithm.sft_coef=0.5",) * (algorithm == "dpo")
    for lr in (0, 1e-2):
        train(tmp_path / str(lr), *small(model_folder(), *common, f"train.lr={lr}"))
    assert_rows_make_up_the_metrics(tmp_path / "0.01", "loss", "benchmark/more/loss")
    (found,) = rlexp.compare([tmp_path / "0", tmp_path / "0.01"], out=tmp_path).comparisons
    assert (found.verdict, found.difference.prompts) == ("b", 16)


def test_a_rows_term_of_the_sft_loss_is_that_of_stock(model_folder, rows, tmp_path):
    settings = small(
        model_folder(), "algorithm=sft", f"dataset.path={rows('r', 30, completion='ab')}"
    )
    train(tmp_path / "run", *settings, "train.steps=1")
    stock, examples = (
        oracle.stock_model(model_folder()),
        [row.examples[0] for row in plan(*settings).dataset.held_out],
    )
    losses = [
        -oracle.stock_logprobs(stock, e.prompt, e.continuations[0].ids)[
            list(e.continuations[0].mask)
        ].detach()
        for e in examples
    ]
    sums, counts = np.array([[each.sum(), len(each)] for each in losses]).T
    mean = sums.sum() / counts.sum()
    terms = read_lines(tmp_path / "run/held_out_scores.jsonl")[0]["scores"]["loss"]
    assert terms == pytest.approx(mean + (sums - mean * counts) / counts.mean(), abs=1e-4)


def test_a_chosen_metric_keeps_the_best_checkpoint_and_is_the_score(model_folder, tmp_path):
    reward = f"dataset.reward=-1*{DIGITS.partition('=')[2]}+0*length"
    settings = small(model_folder(), reward, "eval.every=1", "checkpoint.keep_best=1")
    run = rlexp.train(rlexp.load_config(*settings, "eval.metric=reward/digits"), out=tmp_path / "a")
    digits = [each["validation/reward/digits"] for each in run.metrics]
    assert run.score == digits[-1] and HeldOutScores.read(run.path).metric == "reward/digits"
    assert (run.path / "best").resolve().name.endswith(str(1 + np.argmax(digits[1:])))
    with pytest.raises(UsageError, match="Did you mean reward/digits"):
        train(tmp_path / "b", *settings, "eval.metric=reward/digit")
    assert len(read_lines(tmp_path / "b/metrics.jsonl")) == 1


def test_runs_with_different_rewards_are_compared_on_the_part_that_they_share(
    model_folder, tmp_path
):
    for name, reward in (("a", DIGITS), ("b", f"{DIGITS}+100*length")):
        train(tmp_path / name, *small(model_folder(), reward, "train.steps=1"))
    (found,) = rlexp.compare([tmp_path], out=tmp_path).comparisons
    assert (found.key, found.metric) == ("dataset.reward", "reward/digits")


def test_a_run_is_compared_with_its_base_on_the_rows_that_it_did_not_train_on(
    model_folder, rows, tmp_path
):
    own = rows("rows", 20, completion="ab")
    both = write_lines(
        tmp_path / "both.jsonl", read_lines(own) + read_lines(rows("new", 9, completion="ab"))
    )
    train(tmp_path / "run", *small(model_folder(), "algorithm=sft", f"dataset.path={own}"))
    for name, model in (("base", model_folder()), ("tuned", tmp_path / "run")):
        config = rlexp.load_config(
            f"model.name={model}", "algorithm=sft", f"dataset.path={both}", "logger=none"
        )
        rlexp.evaluate(config, out=tmp_path / "scored" / name)
    (found,) = rlexp.compare(tmp_path / "scored").comparisons
    assert (found.verdict, found.difference.prompts) == ("b", 9 + 16)


def test_training_scores_on_different_rows_are_not_compared(model_folder, rows, tmp_path):
    for name in "ab":
        own = "algorithm=sft", f"dataset.path={rows(name, 9, completion=name)}", "eval.every=0"
        train(tmp_path / name, *small(model_folder(), *own))
    assert rlexp.compare(tmp_path).comparisons == []


def test_a_benchmark_that_is_replaced_at_a_resume_raises_no_alarm(model_folder, rows, tmp_path):
    def listed(reward):
        return f"eval.benchmarks=[{{path:'{rows('b', 9)}',reward:'{reward}'}}]"

    train(tmp_path / "run", *small(model_folder(), listed("-1*length")))
    train(None, f"resume={tmp_path / 'run'}", "train.steps=4", listed("length"))
    assert not any("benchmark" in each.text for each in rlexp.compare(tmp_path / "run").verdicts)


def test_scores_on_a_file_that_was_replaced_are_not_compared(model_folder, rows, tmp_path):
    file = tmp_path / "scored.jsonl"
    listed = f"eval.benchmarks=[{{path:'{file}'}}]"
    for name, length in (("a", 100), ("b", 120)):
        write_lines(file, read_lines(rows(name, 6, completion=name)))
        settings = f"model.name={model_folder()}", "algorithm=sft", f"dataset.path={file}", listed
        config = rlexp.load_config(*settings, f"train.max_length={length}", "logger=none")
        rlexp.evaluate(config, out=tmp_path / "runs" / name)
    for metric in (None, "benchmark/scored/loss"):
        assert rlexp.compare(tmp_path / "runs", metric=metric).comparisons == []
