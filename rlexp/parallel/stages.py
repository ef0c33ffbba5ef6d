"""Pipeline parallelism: cuts a transformers model into stages of consecutive layers.

Every stage runs the model's own forward pass, with stand-ins for the layers that are elsewhere.
What is neither a layer, the embedding nor the head stays on every stage, so no plan is needed.
"""

from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlexp.parallel.cuts import share
from rlexp.parallel.groups import Group
from rlexp.transformers_internals import GradientCheckpointingLayer

SharedKeys = MutableMapping[str, tuple[Tensor, ...]]  # keys and values, by the type of layer


class NoStagesError(Exception):
    """The model's layers are not one list."""


def layers_of(module: nn.Module) -> list[nn.Module]:
    """Returns the transformer layers inside a module, in their order."""
    return [each for each in module.modules() if isinstance(each, GradientCheckpointingLayer)]


class StandIn(nn.Module):
    """Replaces another stage's module, with its settings, which the model's own code may read."""

    def __init__(self, module: nn.Module, forward: Callable[..., Tensor]) -> None:
        super().__init__()
        vars(self).update({k: v for k, v in vars(module).items() if isinstance(v, str | int)})
        self.forward = forward
        self.weight = torch.empty(0)  # Some models cast to their head's dtype.


class Stage:
    """Cuts a model down to one stage, and carries a pass's values in and out of that.

    They travel as one tensor, [rows, width]: the hidden states, and then the keys and values that
    later layers share with earlier ones.
    """

    received: Tensor | None = None
    sent: Tensor | None = None

    def __init__(self, model: PreTrainedModel, stages: Group) -> None:
        self._hidden = model.get_input_embeddings().weight.shape[1]
        self._shared: dict[str, tuple[int, int]] = {}  # heads, and their width
        self.everywhere: set[Tensor] = set()  # the parameters that every stage keeps
        if stages.size > 1:
            self._cut(model, stages)

    @property
    def width(self) -> int:
        """The width of what this stage receives."""
        return self._hidden + sum(2 * heads * width for heads, width in self._shared.values())

    def _cut(self, model: PreTrainedModel, stages: Group) -> None:
        decoder = model.get_decoder()
        lists = [each for each in decoder.children() if isinstance(each, nn.ModuleList)]
        if len(lists := list(filter(layers_of, lists))) != 1:
            raise NoStagesError("its layers are not one list, which stages could share out")
        layers = lists[0]
        # A second table makes inputs for each layer, with the help of the first.
        tables = sum(isinstance(each, nn.Embedding) for each in decoder.modules())
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        dealt = nn.ModuleList([layers, embedding, head]).parameters()
        self.everywhere = set(model.parameters()) - set(dealt)
        self.everywhere |= set(embedding.parameters() if tables > 1 else ())
        kept = share(len(layers), stages.rank, stages.size)
        for index, layer in enumerate(list(layers)):
            if index < kept.start:
                self._shared |= _shared_keys(layer)
                layers[index] = StandIn(layer, self._receive)
            elif index >= kept.stop:
                layers[index] = StandIn(layer, partial(self._send, index == kept.stop))
        if stages.rank > 0:
            layers[kept.start].register_forward_pre_hook(self._as_received, with_kwargs=True)
        if stages.rank > 0 and tables == 1:
            model.set_input_embeddings(StandIn(embedding, self._receive))
        if stages.rank < stages.size - 1:
            model.set_output_embeddings(StandIn(head, partial(self._send, False)))

    def _receive(self, *_: Any, shared_kv_states: SharedKeys | None = None, **__: Any) -> Tensor:
        assert self.received is not None
        sizes = [2 * heads * width for heads, width in self._shared.values()]
        hidden, *others = self.received[None].split([self._hidden, *sizes], -1)
        for (kind, shape), both in zip(self._shared.items(), others, strict=True):
            if shared_kv_states is not None:
                pair = both.unflatten(-1, (2, *shape)).unbind(2)
                shared_kv_states[kind] = tuple(each.transpose(1, 2) for each in pair)
        return hidden.contiguous()

    def _as_received(
        self, _layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Undoes what the model adds between layers, which the stage before has added already."""
        assert self.received is not None
        hidden = self.received[None, :, : self._hidden].contiguous()
        return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})

    def _send(
        self,
        is_next: bool,
        hidden_states: Tensor,
        *_: Any,
        shared_kv_states: SharedKeys | None = None,
        **__: Any,
    ) -> Tensor:
        if is_next:
            pairs = (shared_kv_states or {}).values()
            shared = (each.transpose(1, 2).flatten(2) for pair in pairs for each in pair)
            self.sent = torch.cat([each[0].float() for each in (hidden_states, *shared)], -1)
        return hidden_states


def _shared_keys(layer: nn.Module) -> dict[str, tuple[int, int]]:
    """Returns the heads and the width of any keys that this layer keeps for later ones."""
    keeping: list[Any] = [m for m in layer.modules() if getattr(m, "store_full_length_kv", False)]
    return {m.layer_type: (len(m.k_proj.weight) // m.head_dim, m.head_dim) for m in keeping}
