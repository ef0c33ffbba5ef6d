"""Pipeline parallelism: cuts a transformers model into stages, as its own pp plan says.

Every stage runs the model's own forward pass, with stand-ins for the modules that are elsewhere.
"""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from rlexp.parallel.cuts import share
from rlexp.parallel.groups import Group
from rlexp.parallel.tensor import UnsupportedPlanError


class StandIn(nn.Module):
    """Replaces another stage's module. It returns `received` if set, and otherwise its input."""

    received: Tensor | None = None

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden_states if self.received is None else self.received


def apply_pp(model: PreTrainedModel, stages: Group) -> StandIn:
    """Drops the other stages' modules. Returns the stand-in for the earlier ones."""
    earlier, later = StandIn(), StandIn()
    if stages.size == 1:
        return earlier
    decoder = model.get_decoder()
    plan = list(model.config.get_text_config().base_model_pp_plan or ())
    lists = [name for name in plan if isinstance(getattr(decoder, name), nn.ModuleList)]
    if len(lists) != 1:
        raise UnsupportedPlanError("transformers gives it no pp plan")
    layers, place = getattr(decoder, lists[0]), plan.index(lists[0])
    kept = share(len(layers), stages.rank, stages.size)
    for index in range(len(layers)):
        if index not in kept:
            layers[index] = earlier if index < kept.start else later
    if stages.rank > 0:
        for name in plan[:place]:
            setattr(decoder, name, earlier)
    if stages.rank < stages.size - 1:
        for name in plan[place + 1 :]:
            setattr(decoder, name, later)
        model.set_output_embeddings(StandIn())
    return earlier
