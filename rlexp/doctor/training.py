"""Compares the trainer with stock transformers.

A fault that the trainer shares with the generator shows only here, since token_mult_prob_error
stays at 1.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlexp.algorithms.sft import CrossEntropyLoss
from rlexp.batching.batch import Batch
from rlexp.doctor.check import Check
from rlexp.doctor.stock import Bfloat16Products, Stock
from rlexp.doctor.worker import InspectedWorker, Trace
from rlexp.runtime.clients import Clients
from rlexp.types import Distribution, Example, Logprobs, singles


@dataclass(frozen=True)
class Tolerance:
    logprobs: float  # the largest gap in float32, and the mean gap in 16 bits
    relative: float  # of a gradient or a module's output, by L2 norm
    norm: float


TOLERANCES = {"float32": Tolerance(1e-3, 1e-3, 1e-3), "bfloat16": Tolerance(0.1, 0.25, 0.05)}
_MARGIN = 1.5  # two correct bfloat16 implementations have somewhat different errors


@dataclass(frozen=True)
class StockComparison:
    clients: Clients[InspectedWorker]
    stock: Stock
    examples: Sequence[Example]
    objective: CrossEntropyLoss
    dtype: str
    layers: int | None  # how many layers both models are cut to; None is all

    @torch.no_grad()
    def check_logprobs(self) -> Check:
        ours = trainer_logprobs(self.clients, self.examples, self.objective.distribution)
        theirs = self.stock.logprobs(self.examples, self.objective.distribution)
        gaps = [(torch.tensor(a) - b).abs() for a, b in zip(ours, theirs, strict=True)]
        worst = singles(self.examples)[int(torch.stack([gap.max() for gap in gaps]).argmax())]
        measure, figure = "largest gap", torch.cat(gaps).max()
        if self.dtype != "float32":
            measure, figure = "mean gap", torch.cat(gaps).mean()

        def explain() -> str:
            wanted = self.objective.distribution
            if used := self.stock.other_temperature(self.examples, ours, wanted):
                return f"The trainer scores at temperature {used:.3g}, not {wanted.temperature:g}."
            return self._first_divergence(worst)

        def stocks_own() -> float:
            rounded = self.stock.logprobs(self.examples, self.objective.distribution)
            return (torch.cat(rounded) - torch.cat(theirs)).abs().mean().item()

        tolerance = self._allowed(figure.item(), TOLERANCES[self.dtype].logprobs, stocks_own)
        return Check.of(
            self._named("log-probabilities"), measure, figure.item(), tolerance, explain
        )

    def check_gradients(self, *, forward_agrees: bool) -> Iterator[Check]:
        tolerance = TOLERANCES[self.dtype]
        theirs = self.stock.gradients(self.examples, self.objective.distribution)
        norm = self._differentiate()
        sizes = {name: _norm(gradient) for name, gradient in theirs.items()}
        # Some gradients are zero but for rounding, such as that of a bias on the keys.
        floor, errors, ratios = 1e-3 * max(sizes.values()), {}, {}

        def error_of(name: str, gradient: Tensor) -> float:
            return _norm(gradient - theirs[name]) / (sizes[name] + floor)

        def stocks_own() -> float:
            rounded = self.stock.gradients(self.examples, self.objective.distribution)
            return max(error_of(name, gradient) for name, gradient in rounded.items())

        for name in reversed(theirs):  # as the backward pass goes
            ours = self._gradient(name)
            errors[name] = error_of(name, ours)
            ratios[name] = _norm(ours) / (sizes[name] or 1)
        worst = torch.tensor(list(errors.values())).max().item()
        allowed = self._allowed(worst, tolerance.relative, stocks_own)
        wrong = [name for name, error in errors.items() if not error <= allowed]

        def explain() -> str:
            if not forward_agrees:
                return "That follows from the forward pass."
            first = (
                f"The first to diverge in the backward pass is {wrong[0]}, with "
                f"{ratios[wrong[0]]:.3g} times stock's norm; {len(wrong)} of {len(errors)} do. "
            )
            if (most := max(wrong, key=errors.__getitem__)) != wrong[0]:
                first += f"The worst is {most}, with {ratios[most]:.3g} times. "
            ties = self.clients.workers.run(lambda worker: worker.ties())
            if self.clients.tying.tied and not all(ties):
                return f"{first}The tie is lost, so it lacks the head's part."
            if self.clients.workers.size > 1:
                return f"{first}Likely a sum over ranks (all-reduce) is missing or done twice."
            return f"{first}The backward pass of that module, or of the one after it, is wrong."

        yield Check.of(self._named("gradients"), "worst error", worst, allowed, explain)
        expected = math.hypot(*sizes.values())
        cause = f"It is {norm:.6g} against {expected:.6g}. " + (
            "That follows from the gradients."
            if wrong
            else "The gradients are right, so a weight that several ranks hold is counted wrongly."
        )
        error = abs(norm - expected) / expected
        yield Check(self._named("gradient norm"), "error", error, tolerance.norm, cause)

    def _differentiate(self) -> float:
        """Leaves the gradients on the ranks, and returns their norm."""
        batch, loss = Batch.of(self.examples), self.objective
        passes = self.clients.trainer.dispatch(
            lambda worker, share: worker.keep_gradients(share, loss), batch, loss, backward=True
        )
        return passes.metrics["grad_norm"]

    def _gradient(self, name: str) -> Tensor:
        return self.clients.workers.run(lambda worker: worker.gradient(name))

    def _allowed(self, figure: float, tolerance: float, stocks_own: Callable[[], float]) -> float:
        """Returns the tolerance, widened in bfloat16 if stock's own rounding error is as large."""
        if self.dtype == "float32" or figure <= tolerance:
            return tolerance
        with Bfloat16Products():
            return max(tolerance, _MARGIN * stocks_own())

    def _named(self, what: str) -> str:
        return f"{what} against stock" + (f", {self.layers} layers" if self.layers else "")

    def _first_divergence(self, single: Example) -> str:
        theirs, limit = self.stock.trace(single), TOLERANCES[self.dtype].relative
        widths = {name: output.shape[1] for name, output in theirs.items()}
        batch, loss = Batch.of([single]), self.objective
        rows = batch.token_count - 1
        self.clients.trainer.dispatch(
            lambda worker, share: worker.record_outputs(share, loss), batch, loss, backward=False
        )
        traces = self.clients.workers.run(lambda worker: worker.traces(rows, widths))
        for name, expected in theirs.items():
            holders = [trace for trace in traces if name in trace.outputs]
            errors = [_error(trace, name, expected) for trace in holders]
            if wrong := [error for error in errors if not error <= limit]:
                start = f"The first to diverge is {name}, by {wrong[0]:.1%}."
                return f"{start} {_likely_cause(name, holders)}"
        return (
            "Every layer agrees on a sequence by itself. So either sequences in a pack see each "
            "other, by attention or through a recurrent state, or the fault is in the head or in "
            "which token each row predicts."
        )


def trainer_logprobs(
    clients: Clients[InspectedWorker], examples: Sequence[Example], distribution: Distribution
) -> list[Logprobs]:
    batch = Batch.of(examples)
    return as_tuples(batch, clients.trainer.logprobs(batch, distribution))


def as_tuples(batch: Batch, column: Any) -> list[tuple[Any, ...]]:
    """Splits a per-token column into one tuple for each sequence."""
    return [tuple(values.tolist()) for values in batch.by_sequence(column)]


def _likely_cause(name: str, holders: Sequence[Trace]) -> str:
    first, last = holders[0], name.rpartition(".")[2]
    twins = (trace.outputs[name] for trace in holders[1:] if trace.rows == first.rows)
    if not first.outputs[name].isfinite().all():
        return "Its output is not finite."
    if not all(torch.allclose(twin, first.outputs[name]) for twin in twins):
        return "Tensor-parallel ranks disagree on it: the sum over ranks (all-reduce) is missing."
    if any(word in last for word in ("rotary", "position", "wpe")):
        return "It depends only on the positions, so those are shifted."
    if any(word in name for word in ("attn", "attention")):
        return "Suspect its weights, the positions, or which keys a token sees."
    return "Its input agrees, so suspect its weights or how they are cut."


def _error(trace: Trace, name: str, expected: Tensor) -> float:
    """Returns the worst per-token relative error. A first token could dominate an overall one."""
    real = [index for index, row in enumerate(trace.rows) if row < len(expected)]
    ours, theirs = trace.outputs[name][real], expected[[trace.rows[index] for index in real]]
    errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-6)
    return errors.max().item() if real else 0


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()
