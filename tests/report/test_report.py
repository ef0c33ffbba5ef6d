import csv
import json

import numpy as np
import pytest
from matplotlib import image

from rlexp.errors import UsageError
from rlexp.report.build import write_report
from rlexp.report.charts import make_charts
from rlexp.report.plots import figure_of
from rlexp.report.runs import read_runs
from rlexp.tracking.folder import open_run_folder
from rlexp.tracking.names import distinguishing_names
from tests.commands import rlexp
from tests.report.recorded import record


def charts_of(folder):
    return {chart.metric: chart for chart in make_charts(read_runs([folder]))}


def test_seeds_become_a_band_and_a_second_key_becomes_panels(tmp_path):
    for size in "12":
        for model in "ab":
            for seed in (0, 1):
                options = {"errors": 1 + seed, "model__name": model, "seed": seed}
                record(tmp_path / f"{size}-{model}{seed}", [seed, 3 * seed], **options)
    charts = charts_of(tmp_path)
    assert [panel.title for panel in charts["reward"].panels] == ["model.name=a", "model.name=b"]
    first, second = charts["reward"].panels[1].training
    assert (first.name, second.name, len(second.runs)) == ("tp_size=1", "tp_size=2", 2)
    assert np.array([first.values, *first.band]).tolist() == [[0.5, 1.5], [0, 0], [1, 3]]
    assert charts["token_mult_prob_error"].panels[0].training[0].values.tolist() == [2, 2]


def test_settings_that_come_with_an_algorithm_are_left_out_of_its_name(tmp_path):
    record(tmp_path / "1-a", algorithm__name="grpo", algorithm__clip_high=0.2)
    record(tmp_path / "1-b", algorithm__name="dapo", algorithm__clip_high=0.28)
    assert [r.name for r in read_runs([tmp_path])] == ["algorithm.name=grpo", "algorithm.name=dapo"]


def test_thinning_never_hides_a_spike(tmp_path):
    record(tmp_path)
    steps = [
        {"step": n, "train/reward": n % 7, "train/token_mult_prob_error": 1} for n in range(10_001)
    ]
    steps[4321]["train/reward"], steps[9999]["train/reward"] = 50, -50
    steps[4322]["train/reward"] = None
    steps[777]["train/token_mult_prob_error"] = None
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, steps)))
    reward, error = (chart.panels[0].training[0] for chart in charts_of(tmp_path).values())
    assert len(reward.steps) < 500
    assert {(4321, 50), (9999, -50)} < set(zip(reward.steps, reward.values, strict=True))
    assert error.steps[np.isinf(error.values)].tolist() == [777]


def test_the_error_axis_shows_tiny_and_large_errors_and_the_threshold(tmp_path):
    record(tmp_path / "1")
    record(tmp_path / "2", errors=1.4)
    (axes,) = figure_of(charts_of(tmp_path)["token_mult_prob_error"]).axes
    labels = {label.get_text() for label in axes.get_yticklabels()}
    assert {"1.000001", "1.001", "1.1", "2"} <= labels
    assert [line.get_ydata()[1] for line in axes.lines] == pytest.approx([1e-6, 0.4, 1e-3])


def test_the_markdown_has_the_verdicts_the_throughput_and_the_pictures(tmp_path):
    record(tmp_path / "1")
    record(tmp_path / "2")
    write_report([tmp_path], tmp_path)
    text = (tmp_path / "report.md").read_text()
    assert "- **Pass.** tp_size=2 against tp_size=1: the same reward" in text
    assert "| 2.0 | 300 |" in text
    assert "![reward](reward.png)" in text


def test_users_text_stays_text(tmp_path, capsys):
    hostile = "=1+<script>$\\frac$\x1b[2J"
    with pytest.raises(UsageError), open_run_folder(tmp_path, {"template": hostile}, hostile):
        raise UsageError(hostile)
    assert write_report([tmp_path], tmp_path).failed
    assert "\x1b" not in capsys.readouterr().out
    assert "1+<script>" not in (tmp_path / "report.html").read_text()
    assert r"1+\<script\>\$" in (tmp_path / "report.md").read_text()
    with (tmp_path / "summary.csv").open() as file:
        assert next(csv.DictReader(file))["error"].startswith("'=1+")
    assert image.imread(tmp_path / "reward.png").std() > 0


def test_a_torn_last_line_is_passed_over_and_an_earlier_one_is_not(tmp_path):
    record(tmp_path)
    with (tmp_path / "metrics.jsonl").open("a", buffering=1) as file:
        file.write('{"step": 4, "tra\n')
        assert read_runs([tmp_path])[0].series("train/reward").steps[-1] == 12
        file.write('{"step": 5}\n')
    with pytest.raises(UsageError, match="line 14"):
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


def test_a_console_that_has_only_ascii_still_gets_the_verdict(tmp_path, monkeypatch):
    for lr in (1, 2):
        record(tmp_path / f"1-{lr}", train__lr=lr)
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert r"0.700 \xb1 0.059" in rlexp("report", tmp_path).stdout
