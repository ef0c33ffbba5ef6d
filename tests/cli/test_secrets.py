"""No key reaches the run folder, the console, wandb or the home folder."""

import subprocess

import pytest

from rlexp.errors import UsageError
from rlexp.files.redaction import redact
from rlexp.sweeps.launchers import check_launcher
from tests.commands import command, rlexp, small
from tests.ranks import settings

KEY = "opensesame4711"
REWARD = """
import os
def score(completions, trainer_state, **_):
    if trainer_state.global_step == 1:
        raise ValueError("refused " + os.environ["SHOP"])
    return [len(each) for each in completions]
"""


def holding(folder, text):
    return [f for f in folder.rglob("*") if f.is_file() and text.encode() in f.read_bytes()]


@pytest.mark.parametrize("mode", [[], pytest.param(["-m"], marks=pytest.mark.slow)])
def test_a_variable_that_hydra_sets_is_stored_and_printed_nowhere(model_folder, tmp_path, mode):
    (tmp_path / "mine.py").write_text(REWARD)
    given = small(model_folder(), "dataset.reward=mine.py:score", "eval.every=0")
    result = rlexp(*mode, *given, f"+hydra.job.env_set.SHOP={KEY}", cwd=tmp_path)
    assert "refused <redacted>" in result.stderr and KEY not in result.stdout + result.stderr
    assert holding(tmp_path, KEY) == []


@pytest.mark.parametrize(
    "text",
    [
        *(f"Client(key='{KEY}')", f"self.key = '{KEY}'", f"shop_key = '{KEY}'", f"?q=1&key={KEY}"),
        *(f"SHOP_KEY={KEY}", "SHOP_KEY = opensesame", "export SHOP_KEY=a.opensesame:b;"),
    ],
)
def test_a_key_under_a_short_name_is_hidden(text):
    assert "opensesame" not in redact(text)


@pytest.mark.parametrize(
    "text",
    [
        "sorted(rows, key='question')",
        "prompt_key: question_2",
        "answer_key='reference_solution_2'",
        "ANSWER_KEY = DEFAULT_KEY",
    ],
)
def test_another_kind_of_key_is_not(text):
    assert redact(text) == text


def test_offline_wandb_keeps_samples_and_no_command_line(model_folder, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    given = small(model_folder(), "logger=wandb", "train.steps=1", "eval.every=0")
    subprocess.run(command(*given, f"+hydra.job.env_set.SHOP_KEY={KEY}"), cwd=tmp_path, check=True)
    assert holding(home, "What is") == [] and holding(tmp_path, KEY) == []


def test_joblibs_jobs_may_not_take_the_same_gpus():
    launcher = {"_target_": "hydra_plugins.hydra_joblib_launcher", "n_jobs": 2}
    check_launcher(launcher, settings("cluster.device=cpu"))
    with pytest.raises(UsageError, match="same GPUs"):
        check_launcher(launcher, settings("cluster.device=cuda"))


def test_submitit_is_given_no_secret_to_store():
    launcher = {"_target_": "hydra_plugins.hydra_submitit_launcher"}
    check_launcher(launcher, settings(), ["OMP_NUM_THREADS"])
    with pytest.raises(UsageError, match="would store the settings"):
        check_launcher(launcher, settings(), ["SHOP_KEY"])
    with pytest.raises(UsageError, match="would store the settings"):
        check_launcher(
            launcher, settings("backend=vllm", f"backend.engine_args={{hf_token:{KEY}}}")
        )
