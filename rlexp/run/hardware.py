"""Decides where a run's ranks go on this machine."""

import os

import torch

from rlexp.config.schema import Config
from rlexp.errors import UsageError
from rlexp.runtime.actors import Placement


def place(config: Config, notes: list[str]) -> Placement:
    ranks, gpus = config.parallelism.ranks, torch.cuda.device_count()
    device: str = config.cluster.device
    if device == "auto":
        device = "cuda" if gpus else "cpu"
    needed = ranks if device == "cuda" else 0
    if needed > gpus:
        smaller = f"Use at most {gpus} rank{'s' * (gpus > 1)}, or set" if gpus else "Set"
        raise UsageError(
            f"This layout needs {needed} GPU{'s' * (needed > 1)}, one for each rank, and torch "
            f"sees {gpus}. {smaller} cluster.device=cpu."
        )
    if gpus > needed:
        notes.append(f"This run leaves {gpus - needed} of this machine's {gpus} GPUs idle.")
    # More busy threads than cores make OpenMP's spinning waits many times slower.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = max(1, min(cores or 1, torch.get_num_threads()) // ranks)
    return Placement(ranks, device, threads, config.cluster.timeout)


def compute_dtype(config: Config, placement: Placement) -> str:
    if config.model.dtype != "auto":
        return config.model.dtype
    return "bfloat16" if placement.device == "cuda" else "float32"
