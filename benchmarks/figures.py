"""Turns what the trials measured into a table."""

import time
from dataclasses import dataclass
from statistics import fmean, median

import torch
import torch.nn.functional as F

from benchmarks.trial import Step
from rlexp.kernels.linear import linear
from rlexp.modeling.loading import ModelSpec, skeleton
from rlexp.modeling.routing import Routers
from rlexp.parallel.experts import is_experts

HEADER = ["median s", "range", "speed", "tokens", "positions", "peak GiB", "of peak"]


@dataclass(frozen=True)
class Result:
    steps: list[Step]  # those that were timed
    peak_bytes: int
    frozen: bool = False  # whether the base was

    @property
    def seconds(self) -> float:
        return median(step.seconds for step in self.steps)


@dataclass(frozen=True)
class Yardstick:
    body: int  # weights in matrix products, outside the head
    head: int
    peak: float | None  # FLOP/s, if the operations can be counted

    @classmethod
    def measure(cls, model: str, device: str) -> "Yardstick":
        return cls.of(model, _peak(device))

    @classmethod
    def of(cls, model: str, peak: float | None) -> "Yardstick":
        """Counts, of the experts, those that a token goes through."""
        module = skeleton(ModelSpec(model, packed=True))
        head, routers = module.get_output_embeddings().weight.numel(), Routers(module)
        layers = (part for part in module.modules() if isinstance(part, torch.nn.Linear))
        experts = (p for part in filter(is_experts, module.modules()) for p in part.parameters())
        routed = sum(p.numel() * routers.top_k // routers.experts for p in experts)
        return cls(sum(layer.weight.numel() for layer in layers) - head + routed, head, peak)

    def row(self, name: str, result: Result, baseline: Result, *, trains: bool) -> list[str]:
        steps, times = result.steps, [step.seconds for step in result.steps]
        cells = [name, f"{result.seconds:.2f}", f"{min(times):.2f}-{max(times):.2f}"]
        cells += [f"{baseline.seconds / result.seconds:.2f}x"]
        cells += [f"{fmean(step.tokens for step in steps):,.0f}"]
        if not steps[0].positions:  # the model was in other processes
            return [*cells, "", "", ""]
        backward = 1 if result.frozen else 2
        rate = sum(self._operations(step, trains, backward) for step in steps) / sum(times)
        share = f"{rate / self.peak:.0%}" if self.peak else ""
        positions = fmean(step.positions for step in steps)
        return [*cells, f"{positions:,.0f}", f"{result.peak_bytes / 2**30:.1f}", share]

    def _operations(self, step: Step, trains: bool, backward: int) -> float:
        """A backward pass costs `backward` forward passes. The head counts for scored tokens."""
        head_passes = 2 + backward * step.learning if trains else 1
        body = self.body * (step.positions + backward * step.differentiated)
        return 2 * (body + self.head * step.tokens * head_passes)


@torch.no_grad()
def _peak(device: str) -> float:
    """The best of several large products, by either kernel."""
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (2048, torch.float32)
    matrix, times = torch.randn(size, size, dtype=dtype, device=device), []
    for product in [F.linear, linear] * 10:
        start = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
