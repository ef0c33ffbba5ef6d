"""The checks that whole runs agree: under any layout, after a resume, and with their generator."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file

import rlexp
from benchmarks.gpu_check.bench import STEPS, Bench
from benchmarks.gpu_check.recorded import HASHES, final_hash
from rlexp.doctor.check import Check
from rlexp.tracking.folder import read_status

Checks = Sequence[Check]
ERROR, NORM = "train/token_mult_prob_error", "train/grad_norm"


def as_one_rank(bench: Bench, layout: str, both: str = "", shape: str = "tiny") -> Checks:
    """Compares each step of a layout with one rank's. `both` has settings for the two runs."""
    run, alone = bench.train(f"{both} {layout}".strip(), shape), bench.train(both, shape)
    return [_same_norms(run, alone), _generator_agrees(run, 1.0001)]


def as_on_the_cpu(bench: Bench, both: str = "") -> Checks:
    return [_same_norms(bench.train(both), bench.train(f"{both} cluster.device=cpu".strip()))]


def with_expandable_segments(bench: Bench, layout: str) -> Checks:
    bench.train()
    with mock.patch.dict(os.environ, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"):
        return as_one_rank(bench, layout)


def generator_agrees(bench: Bench, settings: str, shape: str = "tiny") -> Checks:
    """Runs that sample other tokens than one rank's can only be compared with their generator."""
    return [
        _generator_agrees(bench.train(settings, shape), 1.05 if "bfloat16" in settings else 1.001)
    ]


def near_float32(bench: Bench, layout: str, shape: str = "tiny") -> Checks:
    """Compares gradients in bfloat16 with one rank's in float32. SFT gives both the same tokens."""
    both = "algorithm=sft train.lr=1e-5"  # At a higher rate, rounding makes the weights part.
    run = bench.train(f"{both} model.dtype=bfloat16 {layout}".strip(), shape)
    return [_same_norms(run, bench.train(both, shape), 3e-2)]


def resumes(bench: Bench, first: str, second: str, both: str = "") -> Checks:
    """Goes on under the second layout from the middle of a run under the first."""
    whole = bench.train(f"{both} {first}".strip())
    resumed = bench.resume(whole.path / "checkpoints" / f"step_{STEPS // 2}", second)
    ours, theirs = (bench.apart(_exported, r.path, bench.scratch() / "m") for r in (resumed, whole))
    if "exact" in both:
        return [Check("", "weights that differ", np.count_nonzero(ours != theirs), 0)]
    error = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    return [_same_norms(resumed, whole), Check("", "exported weights' error", error, 1e-4)]


def bit_identical(
    bench: Bench, layout: str, both: str = "numerics=exact", shape: str = "tiny"
) -> Checks:
    run, alone = bench.train(f"{both} {layout}", shape), bench.train(both, shape)
    hashes = {read_status(each.path)["weights"]["sha256"] for each in (run, alone)}
    return [Check("", "hashes that differ", len(hashes) - 1, 0), _generator_agrees(run, 1)]


def as_recorded(bench: Bench, dtype: str) -> Checks:
    found = bench.apart(final_hash, bench.device, dtype)
    return [Check("", "hashes that differ", int(found != HASHES[dtype]), 0)]


def _same_norms(run: rlexp.RunResult, expected: rlexp.RunResult, limit: float = 1e-3) -> Check:
    gap = _gap(_series(run, NORM), _series(expected, NORM))
    return Check("", "gradient norms' error", gap, limit)


def _generator_agrees(run: rlexp.RunResult, limit: float) -> Check:
    learned = min(_series(run, NORM)) > 0  # Weights that stand still would hide a missed update.
    return Check(
        "", "token_mult_prob_error", _series(run, ERROR).max() if learned else math.nan, limit
    )


def _series(run: rlexp.RunResult, metric: str) -> np.ndarray:
    by_step = {row["step"]: row.get(metric) for row in run.metrics}
    return np.array([by_step[step] for step in range(1, STEPS + 1)], dtype=float)


def _gap(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.abs(ours / theirs - 1).max())


def _exported(run: Path, folder: Path) -> np.ndarray:
    rlexp.export_model(run, folder, dtype="float32")
    tensors = load_file(next(folder.glob("*.safetensors")))
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)]).numpy()
