"""rlexp from Python: in this process, from a script and from a notebook."""

import json
import subprocess
import sys
import threading
from dataclasses import asdict, replace
from functools import partial

import datasets
import hydra
import nbclient
import nbformat
import pytest

import rlexp
from rlexp.cli import app
from rlexp.plan import planner
from rlexp.plan.compose import compose_config
from rlexp.plan.python_inputs import Inputs, with_inputs
from tests.commands import read_lines, results, small, write_lines
from tests.fixtures.rewards import digits

ROWS = [{"prompt": f"Say {n}.", "answer": str(n)} for n in range(40)]


@pytest.fixture(scope="module")
def config(model_folder):
    def load(*overrides):
        sizes = ("dataset.eval_size=8", "sampling.max_new_tokens=6")
        return rlexp.load_config(*small(model_folder(), *sizes, *overrides))

    return load


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    return rlexp.train(config(), out=tmp_path_factory.mktemp("run"), dataset=ROWS, rewards=[digits])


def test_a_run_has_its_folder_metrics_and_score(run):
    assert run.metrics == read_lines(run.path / "metrics.jsonl")
    assert run.score == run.metrics[-1]["validation/reward"] != run.metrics[0]["validation/reward"]
    saved = json.loads((run.path / "config.json").read_text())["dataset"]
    assert saved["reward"].startswith("<python>:digits@")


@pytest.mark.parametrize("form", ["file", "Dataset", "transformed"])
def test_rows_train_alike_in_any_form_and_a_second_time(run, config, tmp_path, form):
    if form == "file":
        given = config(f"dataset.path={write_lines(tmp_path / 'rows.jsonl', ROWS)}")
        again = rlexp.train(given, out=tmp_path / "run")
    else:
        rows = datasets.Dataset.from_list(ROWS)
        if form == "transformed":
            rows = datasets.Dataset.from_dict({"n": range(40)}).with_transform(
                lambda batch: {key: [ROWS[n][key] for n in batch["n"]] for key in ROWS[0]}
            )
        again = rlexp.train(config(), out=tmp_path / "run", dataset=rows, rewards=digits)
    assert results(again.path) == results(run.path)


def test_a_few_rows_train_under_the_default_dataset_group(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quick = "train.steps=1", "sampling.max_new_tokens=8", "logger=none"
    run = rlexp.train(rlexp.load_config(f"model.name={model_folder()}", *quick), dataset=ROWS)
    assert json.loads((run.path / "status.json").read_text())["rows"]["held_out"] == 4
    assert run.path.parent.parent == tmp_path / "outputs"


def test_hydras_run_folder_is_not_dropped_in_silence(model_folder, tmp_path, capsys):
    config = rlexp.load_config(*small(model_folder(), f"hydra.run.dir={tmp_path}/unused"))
    rlexp.evaluate(config, out=tmp_path / "run")
    assert "Here out= chooses the folder" in capsys.readouterr().err


def test_rewards_are_added_and_logged_under_their_names(config, tmp_path):
    def constant(value, completions, **_):
        return [value] * len(completions)

    rewards = [partial(constant, 1), partial(constant, 2), lambda **k: constant(4, **k), "0*length"]
    metrics = rlexp.train(config("train.steps=1"), out=tmp_path, rewards=rewards).metrics[1]
    parts = [metrics[f"train/reward/{name}"] for name in ("constant", "constant_2", "lambda")]
    assert (parts, metrics["train/reward"]) == ([1, 2, 4], 7)


def test_a_run_resumes_only_with_what_it_was_given(run, config, tmp_path):
    short = rlexp.train(config("train.steps=2"), out=tmp_path, dataset=ROWS, rewards=[digits])
    more = rlexp.load_config(f"resume={short.path}", "train.steps=3")
    for given, message in [
        ({"dataset": ROWS}, "dataset.reward stands for the function digits"),
        ({"rewards": [digits]}, "dataset.path stands for a list of rows"),
        ({"dataset": ROWS[::-1], "rewards": [digits]}, "is not the one that"),
    ]:
        with pytest.raises(rlexp.UsageError, match=message):
            rlexp.train(more, **given)
    assert rlexp.train(more, dataset=ROWS, rewards=[digits]).path == short.path
    assert results(short.path)[2] == results(run.path)[2]


def test_a_run_and_its_export_score_as_in_training_and_compare(run, config, tmp_path):
    exported = rlexp.export_model(run, tmp_path / "model")
    sources = rlexp.load_config(f"resume={run.path}"), config(f"model.name={exported}")
    for number, source in enumerate(sources):
        scored = rlexp.evaluate(source, out=tmp_path / str(number), dataset=ROWS, rewards=[digits])
        assert scored.score == run.score
        assert len(read_lines(scored.path / "samples.jsonl")) == 8
    report = rlexp.compare([run, str(scored.path)], out=tmp_path / "report")
    assert (report.result, len(report.runs)) == ("pass", 2)
    assert (tmp_path / "report/report.html").exists()


def test_scoring_a_run_takes_no_other_model(run):
    with pytest.raises(rlexp.UsageError, match="resume= names the model to score"):
        rlexp.evaluate(rlexp.load_config(f"resume={run.path}", "model.name=other"))


@pytest.mark.parametrize(
    ("overrides", "limit"),
    [
        ((), 6),
        (("dataset=arithmetic",), 16),
        (("dataset=gsm8k",), 256),
        (("dataset=gsm8k", "sampling.max_new_tokens=6"), 6),
    ],
)
def test_python_and_the_command_line_score_a_run_alike(run, monkeypatch, overrides, limit):
    overrides, commands = [f"resume={run.path}", *overrides], []
    monkeypatch.setattr(app, "run_app", commands.append)
    app.run_evaluation(overrides)
    from_command = compose_config(commands[0])
    from_python, _ = with_inputs(rlexp.load_config(*overrides), Inputs(), evaluates=True)
    assert from_python == from_command and from_python.sampling.max_new_tokens == limit


def test_a_replaced_config_keeps_its_choices_and_gains_the_changed_keys(run):
    def scored(config):
        return with_inputs(config, Inputs(), evaluates=True)[0]

    loaded = rlexp.load_config(f"model.name={run.path}")
    assert scored(loaded).sampling.max_new_tokens == 6
    assert scored(replace(loaded, seed=1)) == replace(scored(loaded), seed=1)
    longer = replace(loaded, sampling=replace(loaded.sampling, max_new_tokens=9))
    assert scored(longer).sampling.max_new_tokens == 9
    assert asdict(loaded) == asdict(compose_config([f"model.name={run.path}"]))


def test_functions_are_recorded_alike_only_if_they_compute_alike(config):
    def recorded(cell, file="cell"):
        exec(compile(cell, file, "exec"), names := {"__name__": "__main__", "partial": partial})
        return with_inputs(settings, Inputs(loss=names["f"]))[0].algorithm.custom_loss

    settings = config()
    cells = [
        cell.format(number)
        for number in (1, 2)
        for cell in (
            "f = lambda logprobs: {} * logprobs",
            "SCALE = {}\nf = lambda logprobs: SCALE * logprobs",
            "f = lambda logprobs, scale={}: scale * logprobs",
            "f = partial(lambda logprobs, scale: scale * logprobs, scale={})",
        )
    ]
    assert len(set(map(recorded, cells))) == 8
    assert [recorded("\n" + cell, "rerun") for cell in cells] == list(map(recorded, cells))


def test_a_cached_helper_of_a_notebook_reaches_the_grader(config, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])  # People add a Path, too.
    cell = """
import functools
@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
def reward(completions, **_):
    return [fibonacci(40)] * len(completions)
"""
    exec(cell, names := {"__name__": "__main__"})
    run = rlexp.train(config("train.steps=1"), out=tmp_path / "run", rewards=[names["reward"]])
    assert run.score == 102_334_155


def test_a_run_is_planned_once(config, tmp_path, monkeypatch):
    calls, tokenise = [], planner.tokenise_rows
    monkeypatch.setattr(
        planner, "tokenise_rows", lambda *a, **k: calls.append(a) or tokenise(*a, **k)
    )
    rlexp.train(config("train.steps=1"), out=tmp_path)
    assert len(calls) == 1


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("override", "given", "message"),
    [
        ("seed=0", {"dataset": "rows.csv"}, "set dataset.path=rows.csv"),
        ("seed=0", {"dataset": {"prompt": ["a"]}}, "not a dict"),
        ("seed=0", {"dataset": ["a"]}, "row 1: 'a' is not a dict"),
        ("seed=0", {"dataset": []}, "dataset= has no usable row: it is empty"),
        ("seed=0", {"dataset": [*ROWS, {"text": "a"}]}, "row 41: there is no prompt column"),
        ("seed=0", {"rewards": []}, "rewards= is empty"),
        ("seed=0", {"rewards": [3]}, "rewards= takes a function, not 3"),
        ("seed=0", {"rewards": [partial(digits, lock=LOCK)]}, "digits .*cannot be sent"),
        ("algorithm=dpo", {"rewards": [digits]}, "rewards= does not apply to algorithm=dpo"),
        ("algorithm=sft", {"loss": digits}, "loss= does not apply to algorithm=sft"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(config, tmp_path, override, given, message):
    with pytest.raises(rlexp.UsageError, match=message):
        rlexp.train(config(override), out=tmp_path / "run", **given)
    assert not (tmp_path / "run").exists()


def test_a_config_is_checked_again_and_a_folder_is_never_overwritten(run, config):
    with pytest.raises(rlexp.UsageError, match="train.lr=-1"):
        rlexp.train(replace(config(), train=replace(config().train, lr=-1)))
    with pytest.raises(rlexp.UsageError, match="must come from rlexp.load_config"):
        rlexp.train({"train": {"steps": 1}})
    with pytest.raises(rlexp.UsageError, match="already holds a run. Choose another out="):
        rlexp.train(config(), out=run.path)


def test_configs_load_inside_a_hydra_app_of_the_users_own(tmp_path):
    (tmp_path / "theirs.yaml").write_text("answer: 42\n")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert rlexp.load_config("seed=3").seed == 3
        assert hydra.compose("theirs").answer == 42


def test_importing_rlexp_and_loading_a_config_loads_no_torch():
    code = "import rlexp, sys; from rlexp import *; load_config(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"rlexp.algorithms.dpo"} == {"rlexp.algorithms.dpo", "torch", "ray"} & set(loaded)


CELLS = [
    "import rlexp, torch\nSCALE = 2",
    """def digits(completions, **_):
    return [SCALE * sum(map(str.isdigit, text)) for text in completions]

def reinforce(logprobs, advantages):
    return -torch.mul(logprobs, advantages)""",
    """def train(name, *layout):
    config = rlexp.load_config(*OVERRIDES, *layout)
    rows = [{"prompt": f"Say {n}."} for n in range(40)]
    return rlexp.train(config, out=name, dataset=rows, rewards=[digits], loss=reinforce)

runs = [train("one"), train("two", "parallelism.world_size=2")]
assert runs[0].metrics[-1]["train/grad_norm"] > 0
report = rlexp.compare(runs)
assert report.result == "pass" and "bit-identical" in str(report.verdicts), report.verdicts""",
]


@pytest.mark.slow
@pytest.mark.parametrize("place", [pytest.param("script", marks=pytest.mark.extra), "notebook"])
def test_functions_of_a_script_or_a_notebook_reach_the_grader_and_the_ranks(
    model_folder, tmp_path, place
):
    overrides = small(model_folder(), "numerics=exact", "train.steps=2", "eval.every=0")
    cells = [f"OVERRIDES = {overrides!r}", *CELLS]
    if place == "script":
        (tmp_path / "script.py").write_text("\n".join(cells))
        subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    else:
        book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        nbclient.execute(book, cwd=tmp_path, timeout=300, shutdown_kernel="immediate")
    assert (tmp_path / "one/report.html").exists()
