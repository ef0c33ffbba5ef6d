"""OpenMP's threads give way to a busy process, and compute the same bits."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from rlexp.training.trainer import Trainer
from tests.commands import small, train

# It needs a process of its own, since libgomp counts the cores as it loads.
SCRIPT = """
import json, os, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import torch
from benchmarks.trial import busy_process
from rlexp.runtime import contention

torch.set_num_threads(2)
matrix = torch.randn(300, 3000, generator=torch.manual_seed(0))

def threads():
    return len(os.listdir("/proc/self/task"))

def measure():
    '''Returns a result, and the seconds that the team's other thread runs with nothing to do.'''
    total, before = (matrix @ matrix.T).sum().item(), time.process_time() - time.thread_time()
    for _ in range(200):
        matrix[:30].neg()
        time.sleep(0.002)
    return total, time.process_time() - time.thread_time() - before

def wait_until(condition, work):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "It did not switch."
        work()

spinning, idle = measure(), threads() + 1
# It must not switch back while it is being measured.
contention._CLEAR, clear = -float("inf"), contention._CLEAR
watch = contention.ContentionWatch("cpu")
with busy_process(), busy_process():
    wait_until(lambda: threads() > idle + 1, matrix.exp)
sleeping = measure()
contention._CLEAR = clear
wait_until(lambda: threads() == idle, lambda: time.sleep(0.1))
watch.close()
print(json.dumps([spinning, sleeping, measure()]))
"""


pytestmark = pytest.mark.skipif(
    not Path("/proc/self/schedstat").exists() or len(os.sched_getaffinity(0)) < 2,
    reason="needs two cores, and Linux's scheduler statistics",
)


def test_a_run_is_watched_for_as_long_as_it_lasts(model_folder, tmp_path, monkeypatch):
    def is_watched():
        return "contention" in [thread.name for thread in threading.enumerate()]

    seen, step = [], Trainer.train_step
    monkeypatch.setattr(Trainer, "train_step", lambda *a: seen.append(is_watched()) or step(*a))
    monkeypatch.setattr(torch, "get_num_threads", lambda: len(os.sched_getaffinity(0)))
    train(tmp_path, *small(model_folder(), "train.steps=1", "cluster.device=cpu"))
    assert seen == [True] and not is_watched()


@pytest.mark.slow
def test_threads_stop_spinning_beside_a_busy_process_and_start_again_after_it():
    variables = {k: v for k, v in os.environ.items() if "OMP_" not in k}
    found = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=variables, capture_output=True, text=True, check=False
    )
    assert found.returncode == 0, found.stderr
    totals, (before, beside, after) = zip(*json.loads(found.stdout), strict=True)
    assert len(set(totals)) == 1
    assert 2 * beside < min(before, after)
