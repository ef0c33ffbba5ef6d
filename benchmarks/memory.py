"""Measures the peak memory of whole runs on the CPU, and compares `rlexp plan`'s estimates."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import workloads
from rlexp import console
from rlexp.plan.compose import compose_config
from rlexp.plan.memory.checks import estimate_run
from rlexp.plan.memory.estimate import GIB
from rlexp.plan.planner import plan_training
from rlexp.plan.rows import read_training_rows

_LONG_GRPO = "sampling.max_new_tokens=64 train.batch_size=2"
# Each has its rows' length in sentences of ten tokens, and its settings.
CASES = {
    "SFT, 200 tokens": (17, "algorithm=sft"),
    "SFT, 2,000 tokens": (195, "algorithm=sft train.batch_size=2"),
    "SFT, 2,000 tokens, checkpointing": (
        195,
        "algorithm=sft train.batch_size=2 train.activation_checkpointing=true",
    ),
    "GRPO, 40 + 16 tokens": (0, "sampling.max_new_tokens=16"),
    "GRPO, 1,000 + 64 tokens": (96, _LONG_GRPO),
    "GRPO, 8 groups of 1,000 + 8, checkpointing": (
        96,
        "sampling.max_new_tokens=8 train.batch_size=8 train.activation_checkpointing=true",
    ),
    "GRPO, 32 held-out prompts of 1,000": (
        96,
        "sampling.max_new_tokens=8 train.batch_size=1 train.activation_checkpointing=true "
        "dataset.eval_size=32 eval.every=2",
    ),
    "Distillation from 360M": (0, "algorithm=distill sampling.max_new_tokens=16"),
    "Distillation from 360M, exact": (
        0,
        "algorithm=distill sampling.max_new_tokens=16 numerics=exact",
    ),
    "DPO, 500 tokens": (47, "algorithm=dpo"),
    "SFT, 200 tokens, tp 2": (17, "algorithm=sft parallelism.tp_size=2"),
    "SFT, 200 tokens, dp 2": (17, "algorithm=sft parallelism.world_size=2"),
    "SFT, 200 tokens, exact": (17, "algorithm=sft numerics=exact"),
}


def settings_of(case: str, folder: Path) -> list[str]:
    """Writes a case's rows into the folder, and returns its overrides."""
    sentences, own = CASES[case]
    rows = folder / "rows.jsonl"
    _write_rows(rows, sentences, sampled="sampling." in own)
    # The second step is the first that has the optimizer's state.
    return [
        *(
            "dataset=file",
            f"dataset.path={rows}",
            f"dataset.reward={workloads.__file__}:never_flat",
        ),
        *("cluster.device=cpu", "train.steps=2", "eval.every=0", "checkpoint.every=0"),
        *("logger=none", *own.split()),
    ]


def compare(case: str, folder: Path, *extra: str) -> tuple[int, int]:
    """Returns the estimated and the measured bytes of a case, with more overrides."""
    overrides = [*settings_of(case, folder), *extra]
    config = compose_config(overrides)
    estimated = estimate_run(plan_training(config, read_training_rows(config))).host
    command = [sys.executable, "-m", "rlexp", *overrides, f"hydra.run.dir={folder / 'run'}"]
    return estimated, peak_bytes(command)


def peak_bytes(command: Sequence[str]) -> int:
    """Runs a command, and returns the most memory that its processes held together.

    Pages that processes share, such as libraries, count once.
    """
    peak = 0
    with tempfile.TemporaryFile("w+") as log:
        root = psutil.Popen(command, stdout=log, stderr=log)
        while root.poll() is None:
            with suppress(psutil.Error):
                parts = [each.memory_info() for each in (root, *root.children(recursive=True))]
                own = sum(part.rss - part.shared for part in parts)
                peak = max(peak, own + max(part.shared for part in parts))
            time.sleep(0.05)
        if root.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(log.read())
    return peak


def _write_rows(file: Path, sentences: int, *, sampled: bool) -> None:
    rng, rows = random.Random(0), []
    for _ in range(48):
        first, second = (workloads.prose(rng, sentences) for _ in range(2))
        replies = {"prompt": "Go on.", "completion": first, "chosen": first, "rejected": second}
        rows.append({"prompt": f"{first} Tell me a long story."} if sampled else replies)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser("make bench-memory ARGS=", description=__doc__)
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="for every run")
    parser.add_argument("--only", metavar="TEXT", default="", help="cases with this in their name")
    options, table = parser.parse_args(), [["", "adapter", "estimated GiB", "measured", "ratio"]]
    trials = [(c, a) for c in CASES if options.only in c for a in ("none", "lora")]
    for case, adapter in console.progress("measuring", "run", trials):
        with tempfile.TemporaryDirectory() as folder:
            ours, real = compare(case, Path(folder), f"adapter={adapter}", *options.overrides)
        table.append([case, adapter, *(f"{n:.2f}" for n in (ours / GIB, real / GIB, ours / real))])
    console.table(table)


if __name__ == "__main__":
    main()
