"""A model's routers: what they choose, the replay of the generator's choices, and their balance.

Routers differ from family to family, but each ends in a top-k over the experts. So they stay as
transformers has them, and only that call is watched. Replay changes which experts it returns. Their
weights still come from the live router, which so keeps its gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlexp.batching.packing import PackedBatch, rows_of
from rlexp.kernels.transfer import to_device
from rlexp.modeling.inputs import PassInputs, Routing, current_pass
from rlexp.parallel.collectives import sum_parts
from rlexp.parallel.experts import is_experts
from rlexp.parallel.groups import Group

TOP_K_KEYS = ("top_k", "num_experts_per_tok", "top_k_experts")


@dataclass(frozen=True)
class Routed:
    """What the routers did in one pass. Each sequence counts as if it had been alone."""

    balance: Tensor  # each sequence's balancing loss, or nothing where none is wanted
    load: Tensor  # the tokens that each expert got, [layers, experts]
    flips: Tensor  # the choices that differ from the generator's, and how many were compared

    @classmethod
    def joined(cls, passes: list["Routed"]) -> "Routed | None":
        if not passes:
            return None
        return cls(
            torch.cat([each.balance for each in passes]),
            torch.stack([each.load for each in passes]).sum(0),
            torch.stack([each.flips for each in passes]).sum(0),
        )


class Routers:
    """It is made before the model is cut, so that every stage numbers the layers alike.

    A pass's choices travel with its hidden states, as more columns. Each stage adds its own.
    """

    replays = False
    balances = False
    rounding: Callable[[Tensor], Tensor] | None = None  # of each layer's probabilities

    def __init__(self, model: nn.Module) -> None:
        self.layers = self.experts = self.top_k = 0
        self._routed: list[Routed] = []
        block: Any
        for block in model.modules():
            for experts in filter(is_experts, block.children()):
                self._watch(block, experts)

    @property
    def width(self) -> int:
        """The number of columns: each layer's choice, and then all layers' probabilities."""
        return self.layers * self.top_k + (self.experts if self.balances else 0)

    def routing(self, pack: PackedBatch, rows: ndarray, device: torch.device) -> Routing:
        """Returns what the routers are told in a pass over some of a pack's rows."""
        if not self.replays or pack.routes is None:
            return Routing(None, self.balances)
        return Routing(to_device(pack.routes.take(rows, 0, mode="clip"), device), self.balances)

    def columns(self, inputs: PassInputs, earlier: Tensor | None = None) -> Tensor:
        """Adds this stage's choices to those of the earlier ones, [rows, width]."""
        routing = inputs.routing
        routing.is_open = False
        if earlier is None:
            earlier = torch.zeros(len(inputs.ids), self.width, device=inputs.ids.device)
        blank = earlier.new_zeros(len(earlier), self.top_k)
        own = [routing.chosen.pop(layer, blank).float() for layer in range(self.layers)]
        if self.balances:
            layers = [routing.scores.pop(layer)() for layer in [*routing.scores]]
            layers = list(map(self.rounding, layers)) if self.rounding else layers
            own.append(sum(layers, earlier.new_zeros(len(earlier), self.experts)))
        return earlier + torch.cat(own, 1)

    def choices(self, columns: Tensor) -> Tensor:
        """Returns the routers' own choices, [rows, layers, top_k]."""
        return columns[:, : self.layers * self.top_k].long().unflatten(1, (self.layers, -1))

    def note(self, columns: Tensor, pack: PackedBatch, rows: ndarray, cp: Group) -> None:
        """Sums up a pass on the last stage, from the columns of this rank's rows of the pack."""
        every, device = rows_of(pack.sequence_rows), columns.device
        lengths, is_here = list(map(len, pack.sequence_rows)), np.isin(every, rows)
        places = to_device(rows.searchsorted(every[is_here]), device)
        used = own = self.choices(columns)[places]
        flips = own.new_zeros(2)
        if pack.routes is not None:
            given = to_device(pack.routes[every[is_here]], device)
            known, differ = given[..., 0] >= 0, (given.sort().values != own.sort().values).any(-1)
            flips = torch.stack([(known & differ).sum(), known.sum()])
            used = given.where(given >= 0, own) if self.replays else own
        layers = torch.arange(self.layers, device=device)[:, None].expand_as(used)
        load, balance = self._count(layers, used, self.layers), columns.new_empty(0)
        if self.balances:
            owners = to_device(np.arange(len(lengths)).repeat(lengths)[is_here], device)
            counts = self._count(owners[:, None, None].expand_as(used), used, len(lengths))
            scores = columns[:, -self.experts :].index_select(0, places)
            scores = scores.double() if self.rounding else scores  # The sums are then exact.
            scores = scores.new_zeros(counts.shape).index_add(0, owners, scores)
            totals = sum_parts(torch.stack([counts.to(scores), scores]), cp).float()
            shares = totals / (self.layers * to_device(lengths, device)[:, None])
            balance = self.experts * (shares[0] * shares[1]).sum(1)
        self._routed.append(Routed(balance, cp.all_reduce(load), cp.all_reduce(flips)))

    def take(self) -> Routed | None:
        """Returns what was noted since the last call."""
        passes, self._routed = self._routed, []
        return Routed.joined(passes)

    def _count(self, groups: Tensor, experts: Tensor, size: int) -> Tensor:
        """Counts each expert within each of `size` groups. bincount would wait for the device."""
        places = (groups * self.experts + experts).flatten()
        counts = places.new_zeros(size * self.experts).index_add(0, places, torch.ones_like(places))
        return counts.view(size, self.experts)

    def _watch(self, block: Any, experts: Any) -> None:
        router = getattr(block, "router", getattr(block, "gate", block))
        settings = (vars(each) for each in (router, block, experts.config))
        sizes = [each[key] for each in settings for key in TOP_K_KEYS if key in each]
        if not sizes:
            return
        self.experts, self.top_k = len(experts.down_proj), sizes[0]
        chooser = block if type(router) is nn.Linear else router
        chooser.forward = partial(self._choose, self.layers, chooser.forward)
        experts.register_forward_pre_hook(partial(_note_choice, self.layers))
        self.layers += 1

    def _choose(self, layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        routing = inputs.routing if (inputs := current_pass()) else Routing()
        if routing.replayed is None and not routing.balances:
            return forward(*args, **kwargs)
        with _Watching(routing, layer, self.experts, self.top_k):
            return forward(*args, **kwargs)


def _note_choice(layer: int, _experts: nn.Module, args: tuple[Tensor, ...]) -> None:
    if (inputs := current_pass()) and inputs.routing.is_open:
        inputs.routing.chosen.setdefault(layer, args[1])


class _Watching(TorchFunctionMode):
    """Sees the calls on tensors of [rows, experts] that a router makes."""

    def __init__(self, routing: Routing, layer: int, experts: int, top_k: int) -> None:
        self._routing, self._layer, self._experts, self._top_k = routing, layer, experts, top_k
        self._unmasked: dict[Tensor, Tensor] = {}  # Grouped routing hides some groups' scores.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name, routing = func(*args, **kwargs or {}), func.__name__, self._routing
        if name == "masked_fill":
            self._unmasked[result] = args[0]
        if name not in ("softmax", "sigmoid", "topk") or args[0].shape[-1] != self._experts:
            return result
        scores = args[0].flatten(0, -2)
        if routing.balances and routing.is_open:  # The first of these calls takes the logits.
            routing.scores.setdefault(self._layer, partial(_probabilities, scores, name))
        is_choice = name == "topk" and result.indices.shape[-1] == self._top_k
        if routing.replayed is None or not is_choice or args[0].shape[1:-1] == (1,):
            return result
        own, given = result.indices, routing.replayed[:, self._layer].view_as(result.indices)
        if routing.is_open:
            routing.chosen[self._layer] = own.flatten(0, -2)
        chosen = given.where(given >= 0, own)
        return type(result)((self._unmasked.get(args[0], args[0]).gather(-1, chosen), chosen))


def _probabilities(logits: Tensor, function: str) -> Tensor:
    """Runs outside the layer, so that its backward pass needs none of the layer's weights."""
    if function == "sigmoid":
        return F.normalize(logits.float().sigmoid(), p=1, dim=-1)
    return logits.float().softmax(-1)
