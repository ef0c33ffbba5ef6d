"""Runs each workload's contenders in turn, and prints a table for each."""

import argparse
import importlib
import importlib.util
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.figures import HEADER, Result, Yardstick
from benchmarks.shapes import save_model
from benchmarks.trial import Meter, Trial, busy_process, peak_bytes
from benchmarks.workloads import PICTURE_MODEL, WORKLOADS, read_rows, write_rows
from rlexp import console
from rlexp.console import exit_on_error
from rlexp.errors import RunError, UsageError
from rlexp.modeling.source import silence_libraries

Contender = tuple[str, dict[str, Any]]  # a function, and its changes to the trial


def contenders(workload: str, device: str) -> dict[str, Contender]:
    """The first is the baseline."""
    found: dict[str, Contender]
    if not WORKLOADS[workload].trains:
        found = {"transformers": ("peers.generate", {}), "rlexp": ("ours.generate", {})}
        if importlib.util.find_spec("vllm"):
            found["vLLM"] = "ours.generate", {"overrides": ("backend=vllm",)}
        return found
    if workload == "agents":
        return {
            "environment.tools": _ours(),
            "an agent on openai": _played_by("with_openai"),
            "an agent on openai-agents": _played_by("with_agents_sdk"),
        }
    found = {"TRL": ("peers.train", {}), "rlexp": _ours()}
    if workload != "short":
        return found
    found["rlexp, exact"] = _ours("numerics=exact")
    if device == "cpu":
        found["rlexp, bfloat16"] = _ours("model.dtype=bfloat16")
        found["rlexp, beside a busy process"] = "ours.train", {"crowded": True}
        found["TRL, rlexp's allocator settings"] = "peers.train", {"tuned_allocator": True}
    if device == "cpu" or torch.cuda.device_count() > 1:
        found["rlexp, tp 2"] = _ours("parallelism.tp_size=2")
        found["rlexp, dp 2"] = _ours("parallelism.world_size=2")
    return found


def _ours(*overrides: str) -> Contender:
    return "ours.train", {"overrides": overrides} if overrides else {}


def _played_by(name: str) -> Contender:
    agent = f"environment.agent={Path(__file__).parent}/players/{name}.py:solve"
    return _ours("environment.tools=null", agent)


def run(function: str, trial: Trial) -> Result:
    silence_libraries()
    if function.startswith("peers"):  # or transformers' Trainer would take every GPU
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.partition(",")[0]
    module, name = function.split(".")
    meter = Meter()
    meter.count_positions()
    with busy_process() if trial.crowded else nullcontext():
        getattr(importlib.import_module(f"benchmarks.{module}"), name)(trial, meter)
    return Result(meter.steps[1:] or meter.steps, peak_bytes(trial.device), trial.workload.lora)


def _steps(workload: str, options: argparse.Namespace) -> int:
    """Counts the one that warms up too."""
    return 1 + (WORKLOADS[workload].steps if options.steps is None else options.steps)


def compare(workload: str, options: argparse.Namespace, yardstick: Yardstick, folder: Path) -> None:
    rows, steps = folder / "rows.jsonl", _steps(workload, options)
    write_rows(WORKLOADS[workload], steps, rows)
    if workload.startswith("pairs") and options.pairs:
        rows = options.pairs.resolve()
    model = options.model
    if shape := WORKLOADS[workload].shape:
        save_model(shape, folder / "model")
        yardstick = Yardstick.of(model := str(folder / "model"), yardstick.peak)
    if WORKLOADS[workload].pictures:  # A patch and a token go through different weights.
        model, yardstick = PICTURE_MODEL, replace(yardstick, peak=None)
    trial = Trial(workload, model, str(rows), steps, options.device, str(folder))
    trial, results = replace(trial, trl_micro_batch=options.trl_micro_batch), {}
    entries = contenders(workload, options.device).items()
    for name, (function, changes) in console.progress(workload, "trial", entries):
        # Each has a folder of its own, or DPO would find the reference's scores already cached.
        own = replace(trial, folder=tempfile.mkdtemp(dir=folder), **changes)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                results[name] = process.submit(run, function, own).result()
            except (UsageError, RunError) as error:  # The others may have taken an hour.
                if "overrides" not in changes:
                    raise
                console.warn(f"Left out {name}: {error}")
    baseline, trains = next(iter(results.values())), WORKLOADS[workload].trains
    table = [yardstick.row(name, each, baseline, trains=trains) for name, each in results.items()]
    console.say()
    console.table([[workload, *HEADER], *table])


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"some of {', '.join(WORKLOADS)} (all)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    timed = "timed, after one to warm up; 0 times that one (each workload's own)"
    parser.add_argument("--steps", type=int, help=timed)
    parser.add_argument("--pairs", type=Path, help="JSONL: prompt, chosen, rejected (generated)")
    parser.add_argument("--trl-micro-batch", type=int, choices=[1, 2, 4, 8, 16, 32])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=device)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        raise UsageError(f"There is no workload {min(unknown)}. Options: {', '.join(WORKLOADS)}.")
    if (options.steps or 0) < 0:
        raise UsageError("--steps cannot be negative.")
    if not importlib.util.find_spec("trl"):
        raise UsageError("The benchmark needs TRL. In a clone of rlexp: pip install '.[bench]'")
    needed = _steps("pairs", options) * WORKLOADS["pairs"].batch_size
    if options.pairs and not (options.pairs.is_file() and len(read_rows(options.pairs)) >= needed):
        raise UsageError(f"--pairs needs a JSONL file of at least {needed} rows.")
    return options


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    with exit_on_error():
        options = parse()
        silence_libraries()
        yardstick = Yardstick.measure(options.model, options.device)
        console.say(
            f"{options.model} on {options.device}, {torch.get_num_threads()} threads. "
            f"The best matrix product reaches {yardstick.peak / 1e9:,.0f} GFLOP/s."
        )
        for workload in options.workloads or WORKLOADS:
            with tempfile.TemporaryDirectory() as folder:
                compare(workload, options, yardstick, Path(folder))
