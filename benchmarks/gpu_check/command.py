"""Runs the checks, and prints a Markdown table of what passed, to paste into a bug report."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import torch

from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.parts import PARTS, Case
from rlexp.console import exit_on_error
from rlexp.errors import UsageError, first_line


def judge(case: Case, bench: Bench) -> tuple[str, str]:
    """Returns a case's result and its figures. A case that raises has failed."""
    for need in case.needs.split():
        if need == "cuda" and bench.device != "cuda":
            return "NOT RUN", "needs a GPU"
        if need != "cuda" and not importlib.util.find_spec(need):
            return "NOT RUN", f"needs {need}"
    try:
        checks = case.run(bench)
    except Exception as error:  # noqa: BLE001 - One failure must not hide the other results.
        with bench.log.open("a") as log:
            traceback.print_exception(error, file=log)
        return "FAIL", f"{type(error).__name__}: {first_line(error)}".replace("|", "\\|")
    figures = (f"{c.measure} {c.figure:.7g} (limit {c.tolerance:g})" for c in checks)
    return "PASS" if all(check.passed for check in checks) else "FAIL", "; ".join(figures)


def describe_machine(device: str) -> str:
    versions = [f"Python {platform.python_version()}"]
    for name in ("rlexp", "torch", "transformers", "ray", "vllm", "trl"):
        versions += [
            f"{name} {each.version}" for each in importlib.metadata.distributions(name=name)
        ][:1]
    if device == "cpu":
        return (
            f"A rehearsal on the CPU, over gloo. It says nothing of a GPU. {', '.join(versions)}."
        )
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return f"{gpus}, CUDA {torch.version.cuda}, NCCL {nccl}, {', '.join(versions)}."


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)} (all)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument(
        "--shape",
        choices=["135M", "gemma-3-1b", "1.5B", "7B"],
        help="for memory and speed (1.5B on an 80 GB card, else 135M)",
    )
    parser.add_argument(
        "--log",
        type=Path,
        default=Path("outputs/gpu-check.log"),
        help="gets the runs' output (%(default)s)",
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        raise UsageError(f"There is no part {min(unknown)}. Options: {', '.join(PARTS)}.")
    if options.device == "cuda" and not torch.cuda.is_available():
        raise UsageError("torch sees no GPU. To rehearse on the CPU, give --device cpu.")
    is_large = options.device == "cuda" and torch.cuda.get_device_properties(0).total_memory > 7e10
    options.shape = options.shape or ("1.5B" if is_large else "135M")
    return options


def main() -> None:
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    # Ranks import this package, which is not installed.
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with exit_on_error(), tempfile.TemporaryDirectory() as folder:
        options, results, times = parse(), Counter[str](), []
        options.log.parent.mkdir(parents=True, exist_ok=True)
        bench = Bench(options.device, options.shape, Path(folder), options.log.resolve())
        print(f"{describe_machine(bench.device)} Memory and speed: {bench.shape}, random weights.")
        print("\n| Part | Check | Result | Figures |\n|---|---|---|---|")
        for part in options.parts or PARTS:
            start = time.monotonic()
            for case in PARTS[part]:
                result, figures = judge(case, bench)
                results[result] += 1
                print(f"| {part} | {case.name} | {result} | {figures} |", flush=True)
            times.append(f"{part} {time.monotonic() - start:.0f}")
    counts = f"{results['PASS']} passed, {results['FAIL']} failed, {results['NOT RUN']} not run"
    print(f"\n{counts}. Seconds: {', '.join(times)}. The runs' output is in {options.log}.")
    sys.exit(1 if results["FAIL"] else 0)
