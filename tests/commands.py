"""Runs rlexp on tiny models: as a user would, or in this process where that is enough."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
from safetensors.torch import load_file

from rlexp import api
from rlexp.checkpoints.folder import saved_steps
from rlexp.plan.compose import compose_config
from rlexp.plan.planner import plan_training
from rlexp.plan.rows import read_training_rows
from tests import warm_process

# A random model gets no sum right, so its reward is the share of digits in what it writes.
DIGITS = f"dataset.reward={Path(__file__).parent}/fixtures/rewards.py:digits"


def small(folder, *overrides):
    sizes = ["train.steps=3", "train.lr=1e-2", "dataset.eval_size=16", "cluster.device=cpu"]
    if not any(each.startswith(("resume=", "dataset=", "environment=")) for each in overrides):
        sizes.append("sampling.max_new_tokens=16")  # for rows of a test's own too
    chosen = {override.partition("=")[0] for override in overrides}
    defaults = [f"model.name={folder}", DIGITS, "logger=none", *sizes]
    return [*(d for d in defaults if d.partition("=")[0] not in chosen), *overrides]


def command(*arguments):
    return [sys.executable, "-m", "rlexp", *map(str, arguments)]


def rlexp(*arguments, cwd=None):
    """Runs the command line, in a fork that has torch already unless imports would go otherwise."""
    if warm_process.applies():
        return warm_process.run(list(map(str, arguments)), cwd)
    return subprocess.run(command(*arguments), capture_output=True, text=True, cwd=cwd, timeout=600)


def plan(*overrides):
    config = compose_config(overrides)
    return plan_training(config, read_training_rows(config))


def train(out, *overrides, **inputs):
    return api.train(api.load_config(*map(str, overrides)), out=out, **inputs).metrics


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def read_samples(file):
    """Leaves out the names of a row's file and of the reward's functions."""
    return [
        each
        | {"row": each.get("row", "").split()[-1:], "rewards": [*each.get("rewards", {}).values()]}
        for each in read_lines(file)
    ]


def write_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def status(folder):
    return json.loads((folder / "status.json").read_text())


def watch(arguments, log, each_poll=lambda process: None):
    """Runs rlexp, and notes which of the processes that it starts are left when it has ended."""
    family = set()
    with log.open("w") as output:
        process = psutil.Popen(
            command(*arguments), stdout=output, stderr=output, start_new_session=True
        )
    while process.poll() is None:
        with suppress(psutil.Error):
            family.update(process.children(recursive=True))
        each_poll(process)
        time.sleep(0.1)
    left = [
        p for p in psutil.wait_procs(family, timeout=10)[1] if p.status() != psutil.STATUS_ZOMBIE
    ]
    return SimpleNamespace(code=process.returncode, output=log.read_text(), left=left)


def at_gates(gates, actions):
    """Returns a poll for `watch` that takes each action out and does it, while the reward waits."""
    for step in actions:
        (gates / str(step)).touch()

    def poll(process):
        if (gates / "waiting").exists():
            (gates / "waiting").unlink()
            actions.pop(step := min(actions))(process)
            (gates / str(step)).unlink()

    return poll


def to_last_rank(number):
    def send(process):
        ranks = [p for p in process.children(recursive=True) if "ray::Host" in "".join(p.cmdline())]
        max(ranks, key=lambda rank: rank.pid).send_signal(number)

    return send


def own_disk(folder, size):
    """A prefix under which a command finds a new file system of that size at the folder."""
    mount = 'mount -t tmpfs -o size="$1" none "$0" && shift && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(folder), size]


def can_mount():
    return bool(shutil.which("unshare")) and not subprocess.call([*own_disk("/tmp", "1m"), "true"])


def results(run):
    """All that must not depend on interruptions."""
    metrics = [
        {name: value for name, value in step.items() if not name.startswith("timing/")}
        for step in read_lines(run / "metrics.jsonl")
    ]
    files = saved_steps(run)[0].glob("*/*.safetensors")
    bits = {(f.name, k): t.numpy().tobytes() for f in files for k, t in load_file(f).items()}
    assert bits
    return metrics, read_samples(run / "samples.jsonl"), bits


def send(*numbers):
    def action():
        for number in numbers:
            os.kill(os.getpid(), number)
            time.sleep(0.25)
        time.sleep(60)

    return action
