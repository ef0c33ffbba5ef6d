"""One contender on one workload. Each gets a process of its own, so that no memory is shared."""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from benchmarks.workloads import WORKLOADS, Workload


@dataclass(frozen=True)
class Trial:
    workload_name: str
    model: str
    rows: str  # a JSONL file, read in order
    steps: int  # with the warm-up
    device: str
    folder: str
    overrides: tuple[str, ...] = ()  # rlexp's
    tuned_allocator: bool = False  # TRL's
    trl_micro_batch: int | None = None
    crowded: bool = False  # runs beside a process that keeps one core busy

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.workload_name]


@dataclass
class Step:
    seconds: float = 0
    tokens: float = 0  # of completions or responses
    learning: float = 1  # the share of those that had a backward pass
    positions: int = 0  # fed to the model in any pass, with padding and repeats
    differentiated: int = 0  # those of them that had a backward pass


@dataclass
class Meter:
    steps: list[Step] = field(default_factory=list)
    current: Step = field(default_factory=Step)

    def count_positions(self) -> None:
        """From now on, in every model of this process."""
        lookup = torch.nn.Embedding.forward

        def counted(module: torch.nn.Embedding, ids: torch.Tensor) -> torch.Tensor:
            self.current.positions += ids.numel()
            self.current.differentiated += ids.numel() * torch.is_grad_enabled()
            return lookup(module, ids)

        torch.nn.Embedding.forward = counted

    @contextmanager
    def timing(self, index: int) -> Iterator[Step]:
        """Adds to a step, which may be timed in several parts."""
        if index == len(self.steps):
            self.steps.append(Step())
        self.current, start = self.steps[index], _clock()
        yield self.current
        self.current.seconds += _clock() - start


@contextmanager
def busy_process() -> Iterator[None]:
    """Keeps one core busy. The process also ends if this one is killed."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with subprocess.Popen([sys.executable, "-c", spin]) as process:
        try:
            yield
        finally:
            process.kill()


def peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
