"""Decides whether the head is tied to the embedding, by the config, the weights and the user."""

from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel

from rlexp.errors import UsageError
from rlexp.modeling.stored import StoredWeights


@dataclass(frozen=True)
class Tying:
    tied: bool
    head_discarded: bool
    borrowed: dict[str, str]  # an untied weight that starts from the other one's stored values
    notes: list[str]


def settle_tying(
    module: PreTrainedModel, stored: StoredWeights, title: str, forced: bool | None
) -> Tying:
    embedding, head = end_names(module)
    configured = module.get_parameter(embedding) is module.get_parameter(head)
    present = [name for name in (embedding, head) if name in stored.origins]
    # Whether the checkpoint has a head of its own. A copy of the embedding does not count.
    distinct = len(present) == 2 and not torch.equal(stored.read(embedding), stored.read(head))
    if not configured and len(present) == 1 and forced is None:
        raise UsageError(
            f"The config.json of {title} says that head and embedding are not tied, but the "
            f"checkpoint has only {present[0]}. If they are, set model.tie_word_embeddings=true."
        )
    tied = configured and not distinct if forced is None else forced

    notes = []
    if configured and distinct:
        notes.append(
            f"The config.json of {title} says that head and embedding are tied, but the checkpoint "
            f"has a head that differs. They are trained {'tied' if tied else 'untied'}."
        )
    if tied and distinct:
        notes.append(
            "model.tie_word_embeddings=true throws this model's trained head away. Expect reward "
            "to collapse while token_mult_prob_error stays at 1."
        )
    set_tying(module, tied=tied)
    lent = len(present) == 1 and not tied
    borrowed = dict.fromkeys((embedding, head), present[0]) if lent else {}
    return Tying(tied, tied and distinct, borrowed, notes)


def set_tying(module: PreTrainedModel, *, tied: bool) -> None:
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    if tied:
        head.weight = embedding.weight
    elif head.weight is embedding.weight:
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = tied


def end_names(module: PreTrainedModel) -> tuple[str, str]:
    """Returns the names of the embedding's weight and of the head's."""
    names = {part: f"{name}.weight" for name, part in module.named_modules()}
    return names[module.get_input_embeddings()], names[module.get_output_embeddings()]
