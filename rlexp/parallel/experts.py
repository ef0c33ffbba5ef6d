"""A layer's experts: their forward pass, and their cuts by expert and tensor parallelism.

Expert parallelism gives each rank some of the experts. Tokens travel to their experts and back by
all-to-all. Tensor parallelism cuts each expert as it would a dense feed-forward block.

It takes any module with transformers' interface for experts: matrices of three dimensions named
`gate_up_proj` (or `up_proj`) and `down_proj`, and flags that say how they are laid out.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlexp.kernels.grouped import ALIGNMENT, grouped_product
from rlexp.kernels.nf4 import ABSMAX, Nf4Weight, Weight, frozen_product, packings_of, weight_of
from rlexp.kernels.transfer import to_device
from rlexp.parallel.collectives import exchange, fan_out, sum_parts
from rlexp.parallel.cuts import Cut, share
from rlexp.parallel.groups import Group, SingleGroup
from rlexp.parallel.linear import input_cuts
from rlexp.parallel.sharding import Shard

ADAPTERS = "adapters"  # the child that holds LoRA's factors, under each matrix's name


def is_experts(module: nn.Module) -> bool:
    return hasattr(module, "is_transposed") and hasattr(module, "has_gate")


def matrices_of(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


class ParallelExperts:
    """Takes the place of an experts module's `forward`."""

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        self._module, self._dtype, self._count = module, dtype, len(module.down_proj)
        self._tp: Group = SingleGroup()
        self._parts: Group = SingleGroup()  # Each of these ranks has a part of an expert's output.
        self._ep: Group = SingleGroup()
        self._gathered: dict[str, Any] = {}
        module.forward = self

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Takes [rows, width], and each row's experts and their weights, both [rows, top_k]."""
        rows, weights = fan_out(hidden, self._tp), fan_out(weights, self._parts)
        experts, order = chosen.flatten().sort(stable=True)
        rows = rows.to(self._dtype).index_select(0, order // chosen.shape[1])
        counts = _counts(experts, self._count)
        if self._ep.size == 1 or self._gathered:
            rows = self._apply(rows, experts, counts[:, None])
        else:
            rows = self._apply_elsewhere(rows, counts)
        rows = rows.index_select(0, order.argsort()).unflatten(0, chosen.shape)
        return sum_parts((rows * weights[..., None]).sum(1), self._parts).to(hidden.dtype)

    def cut(self, tp: Group, ep: Group) -> dict[Tensor, Shard]:
        """Joins these groups, and returns the shard that each parameter is to be cut to."""
        self._tp, self._parts, self._ep = tp, tp, ep
        shards, inner = dict[Tensor, Shard](), self._inner_cuts()
        for name, parameter in self._module.named_parameters():
            shard = replace(Shard.whole(parameter.shape, owned=tp.rank == 0), partial=tp.size > 1)
            if name in inner:
                shard = Shard.cut(parameter.shape, inner[name][0], *inner[name][1])
            shards[parameter] = shard.rows(share(self._count, ep.rank, ep.size))
        return shards

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Gathers all experts in the dtype of their products, so that ranks can decode apart."""
        names = (name for name, _ in self._module.named_parameters() if not name.endswith(ABSMAX))
        self._gathered = {name: self._gather(name, self._own(name)) for name in names}
        try:
            yield
        finally:
            self._gathered = {}

    def gathered_bytes(self) -> int:
        """Returns the size of the other ranks' experts."""
        held = len(self._module.down_proj)
        return (
            sum(map(self._gathered_size, self._module.parameters())) // held * (self._count - held)
        )

    def _gathered_size(self, parameter: Tensor) -> int:
        is_cast = parameter.is_floating_point()
        return parameter.numel() * (self._dtype if is_cast else parameter.dtype).itemsize

    def _gather(self, name: str, own: Weight) -> Any:
        if isinstance(own, Nf4Weight):
            codes, absmax = map(self._of_all_experts, (own.codes, own.absmax))
            return Nf4Weight(codes, absmax, own.packing)
        return self._of_all_experts(own.detach().to(self._dtype))

    def _of_all_experts(self, own: Tensor) -> Tensor:
        group = self._ep
        counts = [len(share(self._count, rank, group.size)) for rank in range(group.size)]
        if counts[0] == counts[-1]:
            return own if group.size == 1 else group.all_gather(own).flatten(0, 1)
        padded = F.pad(own, (0, 0) * (own.ndim - 1) + (0, counts[0] - len(own)))
        parts = zip(group.all_gather(padded), counts, strict=True)
        return torch.cat([part[:count] for part, count in parts])

    def _apply_elsewhere(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Sends rows, sorted by expert, to the ranks that hold those, and returns the results."""
        group = self._ep
        counts = group.all_gather(counts).cpu()  # [ranks, experts]
        held = [share(self._count, rank, group.size) for rank in range(group.size)]
        coming = counts[:, held[group.rank]]
        sent, received = (
            [int(counts[group.rank, own].sum()) for own in held],
            coming.sum(1).tolist(),
        )
        ours = torch.arange(coming.shape[1]).repeat(group.size).repeat_interleave(coming.flatten())
        ours, order = to_device(ours.numpy(), rows.device).sort(stable=True)
        arrived = exchange(rows, sent, received, group).index_select(0, order)
        results = self._apply(arrived, ours, to_device(coming.T.numpy().copy(), rows.device))
        return exchange(results.index_select(0, order.argsort()), received, sent, group)

    def _apply(self, rows: Tensor, experts: Tensor, counts: Tensor) -> Tensor:
        """Runs rows through the experts that are at hand.

        They are sorted by expert, and then by their rank of origin. `counts` is [experts, ranks].
        """
        module, (up, down), runs = self._module, matrices_of(self._module), self._runs(counts)
        rows = self._project(up, rows, runs)
        if module.has_bias:
            rows = rows + self._biases(f"{up}_bias", experts)
        rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
        rows = self._project(down, rows.to(self._dtype), runs)
        if module.has_bias:  # The ranks' results are summed, so only one adds it.
            rows = rows + self._biases(f"{down}_bias", experts) * (self._parts.rank == 0)
        return rows

    def _project(self, name: str, rows: Tensor, runs: Any) -> Tensor:
        output = self._product(name, rows, runs)
        if (adapter := getattr(getattr(self._module, ADAPTERS, None), name, None)) is None:
            return output
        a, b = (f"{ADAPTERS}.{name}.lora_{each}.weight" for each in "AB")
        return output + self._product(b, self._product(a, rows, runs) * adapter.lora_scale, runs)

    def _runs(self, counts: Tensor) -> Any:
        """Returns the experts' rows in the form that `_product` takes: where each one's stop."""
        return counts.sum(1).cumsum(0, dtype=torch.int32)

    def _product(self, name: str, rows: Tensor, runs: Any) -> Tensor:
        is_transposed = self._module.is_transposed and not name.startswith(ADAPTERS)
        if isinstance(matrices := self._weight(name), Nf4Weight):
            return frozen_product(rows, matrices, partial(grouped_product, ends=runs))
        return grouped_product(rows, matrices if is_transposed else matrices.mT, runs)

    def _biases(self, name: str, experts: Tensor) -> Tensor:
        return self._weight(name).index_select(0, experts)

    def _weight(self, name: str) -> Any:
        """Returns a weight in the dtype of the products, whose kernel ignores autocast."""
        if self._gathered:
            return self._gathered[name]
        own = self._own(name)
        return own.to(self._dtype) if isinstance(own, Tensor) else own

    def _own(self, name: str) -> Weight:
        holder, _, own = name.rpartition(".")
        return weight_of(self._module.get_submodule(holder), own)

    def _inner_cuts(self) -> dict[str, tuple[int, list[Cut]]]:
        """Says for each weight that has the experts' inner width where that is, and its cut."""
        module, (up, down) = self._module, matrices_of(self._module)
        # Codes are always by output.
        turned = {
            name: module.is_transposed and name not in packings_of(module) for name in (up, down)
        }
        inputs, outputs, tp = 1 if turned[down] else 2, 2 if turned[up] else 1, self._tp
        width = module.down_proj.shape[inputs] * (2 if down in packings_of(module) else 1)
        unit = ALIGNMENT if width % ALIGNMENT == 0 and width >= ALIGNMENT * tp.size else 1
        cut = Cut.even(width // unit, tp.rank, tp.size).times(unit)
        gated = [cut, cut] if module.is_concatenated and tp.size > 1 else [cut.times(2)]
        ups = gated if module.has_gate else [cut]
        return {
            up: (outputs, ups),
            up + ABSMAX: (1, ups),
            f"{up}_bias": (1, ups),
            f"{ADAPTERS}.{up}.lora_B.weight": (1, ups),
            **{name: (inputs, [own]) for name, own in input_cuts(module, down, cut).items()},
            f"{ADAPTERS}.{down}.lora_A.weight": (2, [cut]),
        }


def _counts(experts: Tensor, count: int) -> Tensor:
    """Counts each expert's rows, which are sorted, without waiting for the device."""
    return torch.searchsorted(experts, torch.arange(count + 1, device=experts.device)).diff()
