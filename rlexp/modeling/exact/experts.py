"""Experts with exact products. Routing, the all-to-all and the gate stay as they are."""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlexp.kernels.nf4 import Weight, value_count
from rlexp.modeling.exact.fusion import unwatched
from rlexp.modeling.exact.linear import Arithmetic, Projection, Run, joined
from rlexp.modeling.exact.parameters import Lookup
from rlexp.modeling.exact.products import Sliced, product
from rlexp.parallel.experts import ADAPTERS, ParallelExperts, matrices_of
from rlexp.parallel.groups import Group, SingleGroup


class ExactExperts(ParallelExperts):
    """Each product sums over the tensor-parallel ranks itself, so every rank has whole results."""

    def attach(self, arithmetic: Arithmetic, names: dict[str, str]) -> None:
        """Sets up the products, given the full name of each parameter."""
        (up, down), tp, whole = matrices_of(self._module), self._tp, SingleGroup()
        self._parts, self._arithmetic, self._names = whole, arithmetic, names
        groups: dict[str, tuple[Group, Group]] = {
            up: (whole, tp),
            f"{ADAPTERS}.{up}.lora_A.weight": (whole, whole),
            f"{ADAPTERS}.{up}.lora_B.weight": (whole, tp),
            down: (tp, whole),
            f"{ADAPTERS}.{down}.lora_A.weight": (tp, whole),
            f"{ADAPTERS}.{down}.lora_B.weight": (whole, whole),
        }
        # What follows the sum has its whole gradient on every rank.
        self._uncounted = {f"{ADAPTERS}.{down}.lora_B.weight", f"{down}_bias"} if tp.rank else set()
        self._projections = {
            key: Projection(
                arithmetic,
                names[key],
                *groups[key],
                is_transposed=self._module.is_transposed and key in (up, down),
                counts=key not in self._uncounted,
            )
            for key in groups.keys() & names.keys()
        }

    def _gathered_size(self, parameter: Tensor) -> int:
        return value_count(parameter) * self._arithmetic.slices

    def _runs(self, counts: Tensor) -> list[Run]:
        """Gives each expert one run for each rank whose pass it got rows from.

        The other context-parallel ranks hold the rest of those passes, so no run can be skipped.
        """
        sizes, sources = counts.flatten().tolist(), counts.shape[1]
        is_cut = self._arithmetic.accumulator.sharding.mesh.cp.size > 1 and torch.is_grad_enabled()
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        runs = [Run(n // sources, slice(*ends)) for n, ends in enumerate(bounds)]
        return [run for run, size in zip(runs, sizes, strict=True) if size or is_cut] or runs[:1]

    def _product(self, name: str, rows: Tensor, runs: list[Run]) -> Tensor:
        if self._gathered:
            return self._cached(name, rows, runs)
        return self._projections[name](rows, self._own(name), None, runs)

    @unwatched
    def _cached(self, name: str, rows: Tensor, runs: list[Run]) -> Tensor:
        how, matrices = self._projections[name], self._gathered[name]
        left = how.sliced_rows(rows)
        return joined([product(left.rows(own), matrices[n], how.inputs) for n, own in runs])

    @unwatched
    def _gather(self, name: str, weight: Weight) -> Any:
        """Gathers slices in place of weights, which would only be sliced again."""
        if not (how := self._projections.get(name)):
            return super()._gather(name, weight)
        matrices = how.matrices(weight).detach()
        own = how.sliced_weight(matrices.flatten(0, 1).contiguous())
        digits, scales = (
            self._of_all_experts(each.unflatten(0, matrices.shape[:2]))
            for each in (own.digits, own.scales)
        )
        return [Sliced(*pair, own.count) for pair in zip(digits, scales, strict=True)]

    def _biases(self, name: str, experts: Tensor) -> Tensor:
        buffer = partial(self._arithmetic.accumulator.buffer, self._names[name])
        return Lookup.apply(experts, self._weight(name), None, buffer, name not in self._uncounted)
