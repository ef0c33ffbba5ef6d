"""The real wandb client, against a stand-in for its service."""

import json
import shlex
import subprocess
import sys

import pytest

from rlexp import api
from tests.commands import command, read_lines, rlexp, small, status
from tests.tracking.stand_in import serving


@pytest.fixture
def service(monkeypatch, tmp_path):
    with serving() as service:
        folders = {
            f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")
        }
        for name, value in (service.environment | folders).items():
            monkeypatch.setenv(name, value)
        yield service


@pytest.fixture
def logged(model_folder, tmp_path):
    """Tables go up as artifacts, which the stand-in does not serve, so no samples are logged."""
    options = ("logger=wandb", "logger.samples_per_step=0", f"hydra.run.dir={tmp_path}/run")
    return small(model_folder(), *options)


def wandb(*arguments, cwd):
    line = [sys.executable, "-m", "wandb", *map(str, arguments)]
    result = subprocess.run(line, capture_output=True, text=True, cwd=cwd, timeout=200)
    assert result.returncode == 0, result.stderr


def rewards(rows):
    return {row["step"]: row["train/reward"] for row in rows if "train/reward" in row}


@pytest.mark.slow
def test_syncing_a_resumed_offline_run_keeps_its_earlier_history(service, logged, tmp_path):
    run = tmp_path / "run"
    assert rlexp(*logged).returncode == rlexp(f"resume={run}", "train.steps=5").returncode == 0
    assert service.requests == 0
    for part in sorted(run.glob("wandb/offline-run-*")):
        wandb("sync", part, cwd=tmp_path)
    synced = rewards(service.history(status(run)["wandb_id"]))
    assert synced == rewards(read_lines(run / "metrics.jsonl")) and len(synced) == 5


@pytest.mark.slow
def test_disabled_sends_nothing_even_for_a_run_that_was_online(
    service, logged, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    for name, value in {"MODE": "online", "PROJECT": "mine", "RUN_ID": "given"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    assert rlexp(*logged).returncode == 0
    assert (status(run)["wandb_id"], service.runs["given"]["project"]) == ("given", "mine")
    assert len(rewards(service.history("given"))) == 3

    monkeypatch.setenv("WANDB_MODE", "disabled")
    before = service.requests
    assert rlexp(f"resume={run}", "train.steps=4").returncode == 0
    assert (service.requests, status(run)["step"]) == (before, 4)


def test_a_key_that_is_set_overrules_wandbs_variable(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("WANDB_PROJECT", "theirs")
    unset, given = (
        api.load_config(*o).logger for o in ((), ("logger.mode=offline", "logger.project=mine"))
    )
    assert (unset.mode, unset.project) == ("disabled", "theirs")
    assert (given.mode, given.project) == ("offline", "mine")


@pytest.mark.slow
def test_a_run_under_an_agent_reports_to_the_agents_run(service, logged, tmp_path):
    arguments = {"train.lr": {"value": 0.02}, "train.max_grad_norm": {"value": None}}
    service.commands = [{"type": "run", "run_id": "chosen", "program": "", "args": arguments}]
    line = command(*(each for each in logged if not each.startswith("train.lr")))
    service.sweep = {"command": [*line, "${args}"]}
    wandb("agent", "--count=1", "team/rlexp/search", cwd=tmp_path)
    run = tmp_path / "run"
    train = json.loads((run / "config.json").read_text())["train"]
    assert (train["lr"], train["max_grad_norm"], status(run)["wandb_id"]) == (0.02, None, "chosen")
    assert service.runs["chosen"]["sweep"] == "search"
    last = read_lines(run / "metrics.jsonl")[-1]["validation/reward"]
    assert service.history("chosen")[-1]["validation/reward"] == last


@pytest.mark.slow
def test_an_outage_delays_the_end_only_briefly_and_loses_nothing(
    service, logged, tmp_path, monkeypatch
):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "3")
    service.takes_history = False
    result, run = rlexp(*logged, "logger.mode=online"), tmp_path / "run"
    assert (result.returncode, status(run)["state"]) == (0, "finished")
    service.takes_history = True
    advice = result.stderr.partition("later with: wandb ")[2].splitlines()[0]
    wandb(*shlex.split(advice), cwd=tmp_path)
    assert len(rewards(service.history(status(run)["wandb_id"]))) == 3
