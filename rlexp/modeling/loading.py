"""Loads a model's weights, and prepares one rank's part of it."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from rlexp.errors import UsageError
from rlexp.modeling.attention import IMPLEMENTATION
from rlexp.modeling.base import LanguageModel
from rlexp.modeling.packed import PackedModel
from rlexp.modeling.source import explained_failure
from rlexp.modeling.stock import StockModel
from rlexp.parallel.groups import Group
from rlexp.parallel.tensor import shard_model


@dataclass(frozen=True)
class ModelSpec:
    name: str
    packed: bool  # whether the model passed the probe
    sharded: bool = True  # a frozen model that cannot be cut stays whole on every rank
    dtype: str = "float32"
    tie_word_embeddings: bool | None = None
    trust_remote_code: bool = False


def load_model(spec: ModelSpec, group: Group, device: torch.device) -> LanguageModel:
    module = _read(spec)
    if spec.tie_word_embeddings is not None:
        _force_tying(module, tied=spec.tie_word_embeddings)
    model = wrap(module, group, packed=spec.packed, dtype=getattr(torch, spec.dtype))
    nn.Module.to(module, device)  # after the cut, so that a device never holds the whole model
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        if tensor.is_cpu:  # or it may be a view of the file, which someone could overwrite
            tensor.data = tensor.data.clone()
    return model


def wrap(
    module: PreTrainedModel, group: Group, *, packed: bool, dtype: torch.dtype = torch.float32
) -> LanguageModel:
    module.eval()  # for good: with dropout the trainer would not score what the generator sampled
    if packed:
        module.set_attn_implementation(IMPLEMENTATION)
    return (PackedModel if packed else StockModel)(module, shard_model(module, group), dtype)


def checkpoint_activations(module: PreTrainedModel) -> None:
    """transformers' own switch acts only in train mode, which would turn dropout on."""
    layers = [m for m in module.modules() if isinstance(m, GradientCheckpointingLayer)]
    if not layers:
        raise UsageError(
            f"{type(module).__name__} marks no layers to checkpoint. "
            "Set train.activation_checkpointing=false."
        )
    for layer in layers:
        layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def _read(spec: ModelSpec) -> PreTrainedModel:
    try:
        with explained_failure(spec.name):
            module, found = AutoModelForCausalLM.from_pretrained(
                spec.name,
                dtype=torch.float32,
                attn_implementation="eager",  # the only one with all features, such as soft caps
                trust_remote_code=spec.trust_remote_code,
                ignore_mismatched_sizes=True,  # reported below
                output_loading_info=True,
            )
    except SafetensorError as error:
        raise UsageError(f"The weights of {spec.name} are damaged ({error}).") from None
    # transformers fills these with random numbers, and carries on.
    if absent := sorted({*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}):
        raise UsageError(
            f"{spec.name} lacks {len(absent)} of the tensors that its config.json calls for, or "
            f"has them in another shape: {', '.join(absent[:5])}."
        )
    return module


def _force_tying(module: PreTrainedModel, *, tied: bool) -> None:
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    if tied:
        head.weight = embedding.weight
    elif head.weight is embedding.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
    module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = tied
