import csv
import json
import math

import pytest
from matplotlib import image

from rlexp.errors import UsageError
from rlexp.report.build import write_report
from rlexp.report.plots import _figure
from rlexp.report.runs import ERROR, read_runs
from rlexp.tracking.folder import open_run_folder
from rlexp.tracking.names import distinguishing_names

RISING = (0.2, 0.4, 0.6)


def record(path, rewards=RISING, error=1.000001, held_out=(0.2, 0.7), norm=3.0, **config):
    with open_run_folder(path, {"parallelism": {"tp_size": path.name}} | config, path.name) as run:
        run.update_status(dtype="float32", error_threshold=1.001)
        evaluations = [{"validation/reward": r, "validation/reward_stderr": 0.03} for r in held_out]
        run.log(0, evaluations[0], [])
        for step, reward in enumerate(rewards, start=1):
            metrics = {
                "train/reward": reward,
                "train/loss": 0.0,
                "train/grad_norm": norm,
                ERROR: error if step == 2 else 1.0,
            }
            run.log(step, metrics | (evaluations[1] if step == len(rewards) else {}), [])


@pytest.mark.parametrize(
    ("second", "result", "words"),
    [
        ({}, "pass", "the same reward at each of 3 steps"),
        ({"error": 1.01}, "fail", "1.010000 at step 2, past 1.001"),
        ({"error": math.nan}, "fail", "nan at step 2"),
        ({"norm": 3.1}, "fail", "the same samples give a gradient norm of 3.1000 against 3.0000"),
        ({"rewards": (0.3, 0.4, 0.6), "norm": 3.1}, "pass", "rewards part at step 1"),
        ({"held_out": (0.2, 0.0)}, "fail", "the other collapsed"),
        ({"held_out": (0.0, 0.7)}, "fail", "before any training"),
        ({"rewards": (0.2, 0.5, 0.6), "held_out": (0.2, 0.72)}, "pass", "rewards part at step 2"),
        ({"rewards": (0.2, 0.5, 0.6), "held_out": (0.2, 0.5)}, "cannot tell", "Sweep seeds"),
        ({"held_out": (0.0, 0.0), "seed": 1}, "pass", "2 of 2 checks passed"),
    ],
)
def test_verdicts(tmp_path, capsys, second, result, words):
    record(tmp_path / "1")
    record(tmp_path / "2", **second)
    assert write_report([tmp_path], tmp_path).result == result
    assert words in capsys.readouterr().out
    assert words in (tmp_path / "report.html").read_text()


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
    assert write_report([tmp_path], tmp_path).result == result
    assert {file.stem for file in tmp_path.glob("*.png")} == {"loss", "accuracy", "margin"}


def test_the_error_axis_shows_tiny_and_large_errors_and_the_threshold(tmp_path):
    record(tmp_path / "1")
    record(tmp_path / "2", error=1.4)
    (axes,) = _figure("token_mult_prob_error", read_runs([tmp_path])).axes
    assert {"1.000001", "1.001", "1.1", "2"} <= {
        label.get_text() for label in axes.get_yticklabels()
    }
    assert [line.get_ydata()[1] for line in axes.lines] == pytest.approx([1e-6, 0.4, 1e-3])


def test_users_text_stays_text(tmp_path, capsys):
    hostile = "=1+<script>$\\frac$\x1b[2J"
    with pytest.raises(UsageError), open_run_folder(tmp_path, {"template": hostile}, hostile):
        raise UsageError(hostile)
    assert write_report([tmp_path], tmp_path).failed
    assert "\x1b" not in capsys.readouterr().out
    assert "<script>" not in (tmp_path / "report.html").read_text()
    with (tmp_path / "summary.csv").open() as file:
        assert next(csv.DictReader(file))["error"].startswith("'=1+")
    assert image.imread(tmp_path / "reward.png").std() > 0


def test_a_torn_last_line_is_passed_over_and_an_earlier_one_is_not(tmp_path):
    record(tmp_path)
    with (tmp_path / "metrics.jsonl").open("a", buffering=1) as file:
        file.write('{"step": 4, "tra\n')
        assert list(read_runs([tmp_path])[0].series("train/reward")) == [1, 2, 3]
        file.write('{"step": 5}\n')
    with pytest.raises(UsageError, match="line 5"):
        read_runs([tmp_path])


def test_a_folder_with_no_run_or_a_newer_format_is_refused(tmp_path):
    with pytest.raises(UsageError, match="holds no run"):
        read_runs([tmp_path])
    record(tmp_path)
    (tmp_path / "status.json").write_text(json.dumps({"format": 99, "state": "finished"}))
    with pytest.raises(UsageError, match="newer rlexp"):
        read_runs([tmp_path])


def test_runs_are_named_by_what_differs():
    runs = [["a.x=1", "model.name=m", "seed=0"], ["a.x=2", "model.name=n", "seed=0"]]
    assert distinguishing_names(runs) == ["x=1 model.name=m", "x=2 model.name=n"]
    assert distinguishing_names([["seed=0"]] * 2) == ["#0", "#1"]
