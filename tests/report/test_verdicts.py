import math

import numpy as np
import pytest

from rlexp.report.build import make_report
from rlexp.report.divergence import RunComparison
from rlexp.report.runs import read_runs
from rlexp.report.verdicts import judge
from rlexp.tracking.folder import RunFolder, open_run_folder
from tests.commands import rlexp
from tests.report.recorded import RISING, noisy, record

OTHER = (0.3, *RISING[1:])  # another first sample
FLAT = (0.01, 0.0) * 6


def gravest(folder):
    verdicts = judge(read_runs([folder]))
    return verdicts[0].result, "\n".join(v.text for v in verdicts if v.result == verdicts[0].result)


@pytest.mark.parametrize(
    ("second", "result", "words"),
    [
        ({}, "pass", "the same reward at each of 12 steps"),
        ({}, "pass", "at most 1.000001, within 1.001, and does not drift"),
        ({"errors": [1] * 11 + [1.01]}, "fail", "1.010000 at step 12, past 1.001."),
        ({"errors": [1, math.nan] * 6}, "fail", "not finite at step 2"),
        ({"errors": np.linspace(1, 1.1, 12)}, "fail", "as when the generator's weights are stale"),
        ({"errors": np.linspace(1, 1.0009, 12)}, "warning", "within 1.001, but drifts upward"),
        ({"errors": np.linspace(1, 1.00001, 12)}, "pass", "does not drift"),
        ({"more": {"train/grad_norm": 3.1}}, "fail", "gradient norm of 3.1000 against 3.0000"),
        ({"rewards": OTHER, "more": {"train/grad_norm": 3.1}}, "pass", "rewards part at step 1"),
        ({"held_out": (0.2, 0.0)}, "fail", "the other collapsed"),
        ({"held_out": (0.0, 0.7)}, "fail", "before any training"),
        ({"rewards": OTHER, "held_out": (0.2, 0.72)}, "pass", "0.720 against 0.700"),
        ({"rewards": OTHER, "held_out": (0.2, 0.5)}, "cannot tell", "sweep seeds too"),
        ({"rewards": OTHER[:6]}, "cannot tell", "not all come equally far"),
        ({"more": {"train/truncation_rate": 0.6}}, "warning", "60% in tp_size=2"),
        (
            {"model__tie_word_embeddings": True, "rewards": FLAT, "held_out": (0, 0)},
            "fail",
            "collapsed after a forced tie, to 0.000 ± 0.059 against 0.700 ± 0.059",
        ),
        ({"model__tie_word_embeddings": True}, "pass", "2 runs: generator and trainer agree"),
        (
            {"train__lr": 1, "rewards": FLAT, "held_out": (0.2, 0)},
            "warning",
            "collapsed, from 0.200",
        ),
    ],
)
def test_two_runs(tmp_path, second, result, words):
    record(tmp_path / "1")
    record(tmp_path / "2", **second)
    found, text = gravest(tmp_path)
    assert (found, words in text) == (result, True), text


@pytest.mark.parametrize(
    ("ends", "result", "words"),
    [
        ((0.69, 0.73, 0.66), "pass", "over 3 paired seeds"),
        ((0.5, 0.52, 0.49), "fail", "Chance does not explain that"),
        ((0.685, 0.705, 0.665), "pass", "a gap of -0.015 ± 0.048"),  # equal gaps, but tiny
        ((0.3, 0.95, 0.55), "cannot tell", "too noisy to tell: sweep more seeds"),
    ],
)
def test_layouts_are_judged_against_the_spread_between_seeds(tmp_path, ends, result, words):
    for seed, (ours, theirs) in enumerate(zip((0.7, 0.72, 0.68), ends, strict=True)):
        record(tmp_path / f"1-{seed}", **noisy(seed, ours))
        record(tmp_path / f"2-{seed}", **noisy(seed, theirs))
    found, text = gravest(tmp_path)
    assert (found, words in text) == (result, True), text
    assert "tp_size=2 against tp_size=1" in text
    assert rlexp("report", tmp_path, "--check").returncode == (result == "fail")


@pytest.mark.parametrize(("discarded", "result"), [(True, "fail"), (False, "pass")])
def test_a_forced_tie_with_no_reward_is_judged_even_alone(tmp_path, discarded, result):
    record(tmp_path, FLAT, held_out=(0, 0), model__tie_word_embeddings=True)
    RunFolder(tmp_path).update_status(head_discarded=discarded)
    assert gravest(tmp_path)[0] == result


def test_two_backends_that_score_the_same_weights_differently_fail(tmp_path):
    for name, score in (("1", 0.6), ("2", 0.0)):
        record(tmp_path / name, (), held_out=(score,), train__steps=0)
    assert gravest(tmp_path)[0] == "fail"


def test_runs_that_were_meant_to_differ_are_ranked_and_not_failed(tmp_path):
    for index, (lr, end) in enumerate([(1, 0.3), (2, 0.8), (3, 0.5)]):
        record(tmp_path / f"1-{index}", **noisy(0, end), train__lr=lr)
    passed, ranking = judge(read_runs([tmp_path]))
    assert (passed.result, ranking.result) == ("pass", "note")
    assert ranking.text.splitlines() == [
        "Ranked by final reward. Each ± is a 95% interval of that score alone, so two that "
        "overlap may still differ.",
        "  1. lr=2: 0.800 ± 0.059",
        "  2. lr=3: 0.500 ± 0.059",
        "  3. lr=1: 0.300 ± 0.059",
    ]


@pytest.mark.parametrize(
    ("losses", "result"), [((0.69, 0.501), "pass"), ((0.7, 0.5), "fail"), ((0.69, 0.6), "fail")]
)
def test_dpo_layouts_are_judged_by_their_losses(tmp_path, losses, result):
    for size, curve in enumerate([(0.69, 0.5), losses], start=1):
        config = {"algorithm": {"name": "dpo"}, "parallelism": {"tp_size": size}}
        with open_run_folder(tmp_path / str(size), config, "") as run:
            run.update_status(dtype="float32")
            for step, loss in enumerate(curve, start=1):
                run.log(step, {"train/loss": loss, "train/grad_norm": 1.0}, [])
    assert gravest(tmp_path)[0] == result


@pytest.mark.parametrize(("kl", "passes"), [(0.50001, True), (0.9, False)])
def test_a_constant_reward_does_not_hide_another_kl_to_the_teacher(tmp_path, kl, passes):
    for name, value in (("1", 0.5), ("2", kl)):
        record(tmp_path / name, [0.0] * 12, held_out=(0, 0), more={"train/teacher_kl": value})
    assert (gravest(tmp_path)[0] == "pass") == passes


@pytest.mark.parametrize(
    ("reward", "parts"), [("model:some/id", False), ("number", True), ("my_model:score", True)]
)
def test_only_a_reward_models_scores_may_differ_by_rounding(tmp_path, reward, parts):
    record(tmp_path / "1", dataset__reward=reward)
    record(tmp_path / "2", np.add(RISING, 1e-6), dataset__reward=reward)
    assert bool(RunComparison(*read_runs([tmp_path])).divergences) == parts
    assert ("rewards part" in gravest(tmp_path)[1]) == parts


def test_seeds_do_not_shrink_the_error_of_the_prompts_that_they_share(tmp_path):
    for seed in range(8):
        for rate, end in ((1, 0.70), (2, 0.75)):
            record(
                tmp_path / f"1-{rate}-{seed}",
                held_out=(0.2, end + seed / 1e4),
                seed=seed,
                train__lr=rate,
            )
    assert "2 cannot be told from 1" in make_report([tmp_path]).answers[0]


def test_a_log_that_lacks_steps_passes_nothing(tmp_path):
    record(tmp_path / "1")
    lines = (log := tmp_path / "1/metrics.jsonl").read_text().splitlines(keepends=True)
    log.write_text("".join(lines[:3] + lines[-1:]))
    result, text = gravest(tmp_path)
    assert result == "cannot tell" and "only 3 of its 12 steps" in text


def test_a_run_whose_every_tool_call_failed_does_not_pass(tmp_path):
    record(tmp_path / "1", more={"train/tool_calls": 1.5, "train/tool_errors": 1.5})
    assert make_report([tmp_path]).result == "cannot tell"
