"""Where the checks run: a scratch folder with models, and a fresh process for each run."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import rlexp
from benchmarks import shapes, workloads
from benchmarks.gpu_check.sharing import enough_gpus
from rlexp.modeling.source import silence_libraries

T = TypeVar("T")
STEPS = 4


@dataclass
class Bench:
    device: str
    shape: str  # of the model whose memory and speed are measured
    folder: Path
    log: Path
    _runs: dict[tuple[str, str], rlexp.RunResult] = field(default_factory=dict)

    def apart(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function in a new process, since a CUDA error spoils the one that it is in."""
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawn, _write_to, (self.log,)) as process:
            return process.submit(function, *arguments).result()

    def model(self, shape: str) -> Path:
        if not (folder := self.folder / shape.replace(" ", "_")).exists():
            self.apart(shapes.save_model, shape, folder)
        return folder

    def scratch(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def train(self, settings: str = "", shape: str = "tiny") -> rlexp.RunResult:
        """Runs GRPO on a tiny model, in float32 by default, and keeps the run."""
        if (settings, shape) not in self._runs:
            usual = (
                f"model.name={self.model(shape)} model.dtype=float32 cluster.device={self.device} "
                f"dataset.reward={workloads.__file__}:never_flat train.steps={STEPS} train.lr=1e-3 "
                "train.micro_batch_tokens=128 sampling.max_new_tokens=8 eval.every=0 logger=none "
                "checkpoint.every=2 checkpoint.keep=2 cluster.timeout=120 cluster.max_restarts=0"
            )
            overrides = [*usual.split(), *settings.split()]
            self._runs[settings, shape] = self.apart(_train, overrides, self.scratch() / "run")
        return self._runs[settings, shape]

    def resume(self, checkpoint: Path, settings: str) -> rlexp.RunResult:
        overrides = [f"resume={checkpoint}", *settings.split()]
        return self.apart(_train, overrides, self.scratch() / "run")


def _train(overrides: Sequence[str], folder: Path) -> rlexp.RunResult:
    config = rlexp.load_config(*overrides)
    backend = config.backend
    own = 0 if backend.colocated else (backend.tp_size or config.parallelism.tp_size)
    with enough_gpus((config.parallelism.ranks + own) * (config.cluster.device == "cuda")):
        return rlexp.train(config, out=folder)


def _write_to(log: Path) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    silence_libraries()
