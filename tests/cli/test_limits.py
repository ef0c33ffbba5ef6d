"""Input past a limit is refused quickly and in little memory, and odd paths are accepted."""

import json
import shlex
import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest

from rlexp import api, console
from rlexp.errors import UsageError
from tests.commands import command, plan, small, train

DEEP = "[" * 900 + "]" * 900


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.batch_size=100000000", "samples in a step"),
        ("-m seed=range(0,1000000000000)", "The sweep over seed has more than 4,096 jobs"),
        ("-m seed=range(0,99) train.steps=range(1,99)", "seed x train.steps has more than"),
        ("parallelism.world_size=1000000000", "trainer ranks"),
        (f"+dataset.task_args.a={DEEP}", "nested more than 50"),
        ("--config-dir . logger=deep", "nested more than 50"),
        ("dataset=file dataset.path=deep.jsonl", "line 1: the row is nested more than 50"),
    ],
    ids=lambda text: text[:30],
)
def test_a_command_past_a_limit_is_refused_in_seconds(tmp_path, arguments, message):
    (tmp_path / "logger").mkdir()
    (tmp_path / "logger/deep.yaml").write_text(f"name: {DEEP}\n")
    (tmp_path / "deep.jsonl").write_text(f'{{"prompt": "a", "answer": "1", "x": {DEEP}}}\n')
    capped = ["prlimit", f"--data={2**30}", *command(*arguments.split())]
    result = subprocess.run(capped, capture_output=True, text=True, cwd=tmp_path, timeout=20)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr[-2000:]
    assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallelism.world_size=60000", "60,000 CPU ranks of this model would need"),
        ("backend.colocated=false backend.replicas=60000", "60,001 CPU ranks"),
        ("eval.samples=100000 eval.temperature=1", "1,600,000 samples in an evaluation"),
    ],
)
def test_a_plan_past_a_limit_is_refused(model_folder, overrides, message):
    with pytest.raises(UsageError, match=message):
        plan(*small(model_folder(), *overrides.split()))


def test_only_training_needs_room_for_the_optimizer(model_folder, tmp_path, monkeypatch):
    """The doctor plans as a run does, and examines models that are too large to train."""
    weights = Path(model_folder(), "model.safetensors").stat().st_size
    monkeypatch.setattr("rlexp.plan.memory.checks.machine_bytes", lambda: 300 * 2**20 + 2 * weights)
    assert plan(*small(model_folder())).placement.ranks == 1
    with pytest.raises(UsageError, match="1 CPU rank of this model would need"):
        train(tmp_path, *small(model_folder()))


def test_a_path_may_be_a_number_or_have_hydras_escapes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, typed in (("0", "0"), ("a b,c", r"a\ b\,c")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(asdict(api.load_config())))
        assert api.load_config(f"resume={typed}").resume == name


def test_rows_from_python_and_conversations_in_cells_have_the_same_limit(model_folder, tmp_path):
    cell = f'[{{"role": "user", "content": "a", "x": {"[" * 99}{"]" * 99}}}]'
    for row in ({"prompt": "a", "x": json.loads(DEEP[200:-200])}, {"prompt": cell}):
        with pytest.raises(UsageError, match="row 1: the row is nested"):
            train(tmp_path, *small(model_folder()), dataset=[row])


@pytest.mark.parametrize("name", ["a b", "a,b", "déjà vu", "it's (1) [2] {3}", 'a="b"', "a\\b\\"])
def test_the_printed_command_resumes_a_run_at_any_path(tmp_path, name):
    (run := tmp_path / name).mkdir()
    settings = asdict(api.load_config("seed=7"))
    (run / "config.json").write_text(json.dumps(settings))
    _, argument = shlex.split(console.resume_command(run))
    config = api.load_config(argument, f"dataset.path={run}")
    assert (config.seed, config.resume, config.dataset.path) == (7, str(run), str(run))
