"""Runs rlexp on tiny models: as a user would, or in this process where that is enough."""

import json
import subprocess
import sys
from pathlib import Path

from rlexp.cli.app import compose_config
from rlexp.run.job import run_job
from rlexp.run.plan import make_plan
from rlexp.run.texts import read_texts

# A random model gets no sum right, so its reward is the share of digits in what it writes.
DIGITS = f"dataset.reward={Path(__file__).parent}/fixtures/rewards.py:digits"


def small(folder, *overrides):
    sizes = ["train.steps=3", "train.lr=1e-2", "dataset.eval_size=16", "cluster.device=cpu"]
    chosen = {override.partition("=")[0] for override in overrides}
    defaults = [f"model.name={folder}", DIGITS, "logger=none", *sizes]
    return [*(d for d in defaults if d.partition("=")[0] not in chosen), *overrides]


def command(*arguments):
    return [sys.executable, "-m", "rlexp", *map(str, arguments)]


def rlexp(*arguments, cwd=None):
    return subprocess.run(command(*arguments), capture_output=True, text=True, cwd=cwd, timeout=600)


def plan(*overrides):
    config = compose_config(overrides)
    return make_plan(config, read_texts(config))


def train(out, *overrides):
    run_job(compose_config(overrides), out, "test")
    return read_lines(out / "metrics.jsonl")


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def write_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file
