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

Contenders = dict[str, tuple[str, dict[str, Any]]]  # a function, and its changes to the trial


def contenders(workload: str, device: str) -> Contenders:
    """The first is the baseline."""
    if not WORKLOADS[workload].trains:
        found: Contenders = {"transformers": ("peers.generate", {}), "rlexp": ("ours.generate", {})}
        if importlib.util.find_spec("vllm"):
            found["vLLM"] = "ours.generate", {"overrides": ("backend=vllm",)}
        return found
    if workload == "agents":
        return {
            "environment.tools": ("ours.train", {"reward": "never_flat"}),
            "an agent on openai": ("ours.train", _played_by("with_openai")),
            "an agent on openai-agents": ("ours.train", _played_by("with_agents_sdk")),
        }
    if WORKLOADS[workload].four_bit:
        signal = {"reward": "never_flat"}
        return {
            "TRL with PEFT": ("peers.train", signal),
            "rlexp, signal in every group": ("ours.train", signal),
        }
    if WORKLOADS[workload].lora:
        return {
            "TRL with PEFT": ("peers.train", {}),
            "rlexp": ("ours.train", {}),
            "rlexp, every weight trained": ("ours.train", {"full": True}),
        }
    if WORKLOADS[workload].algorithm in ("sft", "kto"):
        return {"TRL": ("peers.train", {}), "rlexp": ("ours.train", {})}
    # A random model is never right, so it gets another reward.
    if WORKLOADS[workload].shape or WORKLOADS[workload].pictures:
        signal = {"reward": "never_flat"}
        return {
            "TRL": ("peers.train", signal),
            "rlexp, signal in every group": ("ours.train", signal),
            "rlexp, exact": ("ours.train", signal | {"overrides": ("numerics=exact",)}),
        }
    found = {"TRL": ("peers.train", {})}
    if workload == "short" and device == "cpu":
        found["TRL, rlexp's allocator settings"] = "peers.train", {"tuned_allocator": True}
    found["rlexp"] = "ours.train", {}
    if workload in ("short", "long", "uneven"):
        found["rlexp, signal in every group"] = "ours.train", {"reward": "never_flat"}
    if workload == "short" and device == "cpu":
        found["rlexp, beside a busy process"] = "ours.train", {"crowded": True}
    if workload in ("short", "long", "pairs"):  # GRPO has signal in every group.
        for name, dtype in (("exact", "float32"), ("exact, four products", "bfloat16")):
            exact = {
                "reward": "never_flat",
                "overrides": ("numerics=exact", f"model.dtype={dtype}"),
            }
            found[f"rlexp, {name}"] = "ours.train", exact
    if workload == "short" and (device == "cpu" or torch.cuda.device_count() > 1):
        found["rlexp, tp 2"] = "ours.train", {"overrides": ("parallelism.tp_size=2",)}
        found["rlexp, dp 2"] = "ours.train", {"overrides": ("parallelism.world_size=2",)}
    return found


def _played_by(name: str) -> dict[str, Any]:
    agent = f"environment.agent={Path(__file__).parent}/players/{name}.py:solve"
    return {"reward": "never_flat", "overrides": ("environment.tools=null", agent)}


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
    return Result(meter.steps[1:] or meter.steps, peak_bytes(trial.device), trial.lora)


def compare(workload: str, options: argparse.Namespace, yardstick: Yardstick, folder: Path) -> None:
    rows, steps = folder / "rows.jsonl", 1 + options.steps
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
    timed = "timed, after one to warm up; 0 times that one (3)"
    parser.add_argument("--steps", type=int, default=3, help=timed)
    parser.add_argument("--pairs", type=Path, help="JSONL: prompt, chosen, rejected (generated)")
    parser.add_argument("--trl-micro-batch", type=int, choices=[1, 2, 4, 8, 16, 32])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=device)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        raise UsageError(f"There is no workload {min(unknown)}. Options: {', '.join(WORKLOADS)}.")
    if options.steps < 0:
        raise UsageError("--steps cannot be negative.")
    if not importlib.util.find_spec("trl"):
        raise UsageError("The benchmark needs TRL. In a clone of rlexp: pip install '.[bench]'")
    needed = (1 + options.steps) * WORKLOADS["pairs"].batch_size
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
