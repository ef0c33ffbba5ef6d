"""Stops one run over and over, in mixed ways at random moments, and counts the steps that it loses.

python -m tests.cli.random_stops STOPS SEED [KEY=VALUE ...]
"""

import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from rlexp.checkpoints.folder import saved_steps, step_of
from rlexp.tracking.folder import read_status
from tests import tiny
from tests.cli.terminal import STOPS, Terminal
from tests.commands import DIGITS, read_lines, results, small


def press_twice(terminal):
    terminal.press_ctrl_c()
    time.sleep(0.25)
    terminal.press_ctrl_c()


def main(folder, stops, seed, *overrides):
    os.environ["PAUSE"], run, chance = str(folder), folder / "run", random.Random(seed)
    kinds = STOPS | {
        "ctrl_c_twice": ("", press_twice),
        "reward_raises": ("", lambda _: (folder / "raise").touch()),
    }
    sizes = ("train.steps=100000", "train.lr=1e-4", "eval.every=3", "checkpoint.every=50")
    first = small(
        tiny.save(folder / "model", "llama"), f"{DIGITS}_with_a_helper", *sizes, *overrides
    )
    arguments, tried, lost = [*first, f"hydra.run.dir={run}"], Counter(), Counter()
    for _ in range(int(stops)):
        kind, before = chance.choice(list(kinds)), read_status(run).get("step", 0)
        terminal = Terminal(arguments, kinds[kind][0])
        if before and kind != "reward_raises" and chance.random() < 0.1:
            time.sleep(chance.uniform(1, 6))  # It is still starting.
        else:
            terminal.wait_for(lambda step=before: read_status(run).get("step", 0) > step)
            time.sleep(chance.uniform(0, 1))
        kinds[kind][1](terminal)
        terminal.wait()
        (folder / "raise").unlink(missing_ok=True)
        logged = read_lines(run / "metrics.jsonl")[-1]["step"]
        saved = step_of(saved_steps(run)[0]) if saved_steps(run) else 0
        tried[kind] += 1
        lost[kind] += saved < logged
        print(kind, f"logged {logged}, saved {saved}, {read_status(run)['state']}", flush=True)
        if saved < logged or "Traceback" in terminal.output:
            print(terminal.output[-2000:])
        arguments = [f"resume={run}"]
    end = f"train.steps={logged + 2}"
    Terminal([*arguments, end]).wait()
    Terminal([*first, end, f"hydra.run.dir={folder}/straight"]).wait()
    same = results(run) == results(folder / "straight")
    print(f"{lost.total()} of {stops} stops lost a step. Tried: {dict(tried)}")
    print(
        f"After {logged + 2} steps the run {'equals' if same else 'DIFFERS FROM'} an unbroken one."
    )
    return int(lost.total() > 0 or not same)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch), *sys.argv[1:]))
