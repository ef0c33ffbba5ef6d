"""The checks of memory and speed, on a model of a real shape."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import torch

import rlexp
from benchmarks import compare, memory, workloads
from benchmarks.gpu_check.bench import Bench
from benchmarks.trial import Trial
from rlexp.doctor.check import Check
from rlexp.plan.memory.checks import estimate_run
from rlexp.plan.memory.estimate import GIB
from rlexp.plan.planner import plan_training
from rlexp.plan.rows import read_training_rows

_TIMED_STEPS = 3


def peak_is_as_planned(bench: Bench, case: str, adapter: str) -> Sequence[Check]:
    settings = f"model.name={bench.model(bench.shape)}", f"adapter={adapter}"
    measure = _on_gpu if bench.device == "cuda" else memory.compare
    planned, measured = bench.apart(measure, case, bench.scratch(), *settings)
    what = f"{measured / GIB:.1f} GiB against a plan of {planned / GIB:.1f}, error"
    return [Check("", what, abs(planned / measured - 1), 0.2)]


def faster_than_trl(bench: Bench, workload: str) -> Sequence[Check]:
    rows, seconds = bench.scratch() / "rows.jsonl", []
    workloads.write_rows(workloads.WORKLOADS[workload], 1 + _TIMED_STEPS, rows)
    for function in ("ours.train", "peers.train"):
        model, folder = str(bench.model(bench.shape)), str(bench.scratch())
        trial = Trial(workload, model, str(rows), 1 + _TIMED_STEPS, bench.device, folder)
        steps = bench.apart(compare.run, function, trial).steps
        seconds.append(statistics.median(step.seconds for step in steps))
    ours, theirs = seconds
    return [Check("", f"{ours:.2f} s against TRL's {theirs:.2f}, ratio", ours / theirs, 1)]


def _on_gpu(case: str, folder: Path, *extra: str) -> tuple[int, int]:
    """Returns the planned and the measured peak. The GPU must have no other user."""
    config = rlexp.load_config(*memory.settings_of(case, folder), *extra, "cluster.device=cuda")
    planned = estimate_run(plan_training(config, read_training_rows(config))).peak
    rlexp.train(config, out=folder / "run")
    free, total = torch.cuda.mem_get_info()
    context = total - free - torch.cuda.memory_reserved()
    # Where the plan is missed, the log tells the tensors' share from the allocator's.
    print(torch.cuda.memory_summary(abbreviated=True), f"The context holds {context:,} bytes.")
    return planned, torch.cuda.max_memory_reserved() + context
