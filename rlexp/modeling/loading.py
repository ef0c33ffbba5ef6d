"""Builds one rank's part of a model, and reads only that part of its weights."""

import copy
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from rlexp.errors import UsageError
from rlexp.kernels.nf4 import ABSMAX
from rlexp.modeling.base import LanguageModel
from rlexp.modeling.exact.model import ExactModel
from rlexp.modeling.exact.operations import ExactOperations
from rlexp.modeling.four_bit import FourBitSpec
from rlexp.modeling.inputs import current_pass, during
from rlexp.modeling.lora.adapter import AdapterSpec, add_adapter, is_factor
from rlexp.modeling.lora.peft_folder import in_own_form, read_factors
from rlexp.modeling.miniature import keep_layers, unnumbered
from rlexp.modeling.packed import PackedModel
from rlexp.modeling.precision import narrow
from rlexp.modeling.source import (
    build_model,
    fetch_weights,
    load_tokenizer,
    read_config,
    with_tower,
)
from rlexp.modeling.stock import StockModel
from rlexp.modeling.stored import StoredWeights
from rlexp.modeling.tying import Tying, set_tying, settle_tying
from rlexp.modeling.vision.tower import VisionSpec, tower_parameters
from rlexp.parallel.experts import is_experts
from rlexp.parallel.mesh import Mesh
from rlexp.parallel.parallelize import first_names, stored_tensors
from rlexp.parallel.sharding import Sharding
from rlexp.parallel.stages import layers_of
from rlexp.process import heartbeat


@dataclass(frozen=True)
class ModelSpec:
    name: str
    packed: bool  # whether the model passed the probe
    sharded: bool = True  # False for a frozen model that takes no layout but data parallelism
    dtype: str = "float32"
    tie_word_embeddings: bool | None = None
    trust_remote_code: bool = False
    exact: bool = False
    layers: int | None = None  # if set, only this many of the first layers are built
    revision: str | None = None
    adapter: AdapterSpec | None = None
    frozen: bool = False  # A model that only scores needs no float32 weights to add updates to.
    tokenizer_folder: str | None = None
    whole: frozenset[str] = frozenset()  # the kinds of block that tensor parallelism cannot cut
    attention: str = "eager"  # transformers' kind, for a model that is not packed
    replays_routes: bool = False
    router_loss_coef: float = 0
    vision: VisionSpec | None = None  # if it is shown pictures
    four_bit: FourBitSpec | None = None

    @property
    def torch_dtype(self) -> torch.dtype:
        """The dtype of its tensors. Under exact numerics, `dtype` only says how many slices."""
        return torch.float32 if self.exact else getattr(torch, self.dtype)

    def tokenizer(self) -> Any:
        return load_tokenizer(
            self.tokenizer_folder or self.name, self.revision, self.trust_remote_code
        )


def load_model(spec: ModelSpec, mesh: Mesh) -> tuple[LanguageModel, Tying]:
    module = skeleton(replace(spec, tie_word_embeddings=None))
    # transformers' conversions look up shapes in the model, and `module` is about to be cut.
    stored = StoredWeights(fetch_weights(spec.name, spec.revision), copy.deepcopy(module))
    tying = settle_tying(module, stored, spec.name, spec.tie_word_embeddings)
    sources = _sources(module, stored, tying, spec.name)
    if spec.frozen and spec.torch_dtype != torch.float32 and not spec.adapter:
        narrow(module.requires_grad_(False), spec.torch_dtype, embeddings=False)
    model = wrap(module, mesh, spec)
    weights = model.sharding.weights()
    for name in (name for name in weights if name in sources):
        for own, values in _read(stored, name, sources[name], model.sharding, spec).items():
            weights[own].copy_(values)
        heartbeat.beat()
    if spec.adapter:
        _start_adapter(model.sharding, spec.adapter)
    return model, tying


def skeleton(spec: ModelSpec, config: PreTrainedConfig | None = None) -> PreTrainedModel:
    """Builds the whole model on the meta device, with no memory for its weights."""
    trust = {"trust_remote_code": spec.trust_remote_code}
    config = (
        copy.deepcopy(config) if config else read_config(spec.name, revision=spec.revision, **trust)
    )
    config = with_tower(config) if spec.vision else config
    if spec.layers:
        keep_layers(config.get_text_config(), spec.layers)
    with torch.device("meta"):
        module = build_model(config, **trust)
    # Buffers such as rotary frequencies are in no file, and are worked out as transformers does.
    for part in module.modules():
        for name, buffer in part.named_buffers(recurse=False, remove_duplicate=False):
            setattr(part, name, torch.zeros_like(buffer, device="cpu"))
    with ExactOperations() if spec.exact else nullcontext():
        module.initialize_weights()
    if spec.tie_word_embeddings is not None:
        set_tying(module, tied=spec.tie_word_embeddings)
    if spec.adapter:
        add_adapter(module, spec.adapter, spec.torch_dtype)
    elif spec.four_bit:
        module.requires_grad_(False)
    freeze_towers(module, spec.vision.trained if spec.vision and not spec.frozen else ())
    return module


def wrap(module: PreTrainedModel, mesh: Mesh, spec: ModelSpec) -> LanguageModel:
    """Cuts a module down to this rank's part, in place, and gives it the spec's way to compute."""
    if not spec.packed and spec.attention != "eager":
        module.set_attn_implementation(spec.attention)
    with_codes(module, spec)
    kind = PackedModel if spec.packed else StockModel
    model: LanguageModel = (
        ExactModel(module, mesh, spec.dtype, spec.whole, spec.vision)
        if spec.exact
        else kind(module, mesh, spec.torch_dtype, spec.whole, spec.vision)
    )
    model.routers.replays = spec.replays_routes
    model.routers.balances = bool(spec.router_loss_coef) and not spec.frozen
    return model


def with_codes(module: PreTrainedModel, spec: ModelSpec) -> PreTrainedModel:
    """Packs the matrices of a skeleton that is held in 4 bits, in place."""
    if spec.four_bit:
        spec.four_bit.pack(module, spec.torch_dtype)
    return module


def checkpoint_activations(module: PreTrainedModel) -> None:
    """Recomputes each layer in the backward pass. transformers' switch needs train mode."""
    if not (layers := layers_of(module)):
        raise UsageError(
            f"{type(module).__name__} marks no layers to checkpoint. "
            "Set train.activation_checkpointing=false."
        )
    for layer in layers:
        layer.forward = partial(_recomputed, layer.forward)


def compile_blocks(module: PreTrainedModel) -> None:
    """Compiles MLPs and norms, but not attention or experts, whose rows differ in every pass."""
    torch.compiler.reset()  # An earlier job's graphs would count towards torch's limit.
    for part in module.modules():
        is_dense = not any(map(is_experts, part.children()))
        if type(part).__name__.endswith(("MLP", "RMSNorm")) and is_dense:
            part.compile(dynamic=True)


def freeze_towers(module: PreTrainedModel, trained: Collection[str]) -> None:
    """Freezes the parts for pictures and sound, which would decay even with no gradient."""
    towers = tower_parameters(module)
    for name, parameter in module.named_parameters():
        own = f"{name.rpartition('.lora_')[0]}.weight" if is_factor(name) else name
        if parameter in towers and unnumbered(own) not in trained:
            parameter.requires_grad_(False)


def _recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    inputs = current_pass()  # By the time of the backward pass, it is no longer current.

    def run(*args: Any) -> Any:
        with during(inputs):
            return forward(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)


def _read(
    stored: StoredWeights, name: str, source: str, sharding: Sharding, spec: ModelSpec
) -> dict[str, Tensor]:
    """Reads this rank's part of a tensor, which is two parameters if it is packed."""
    shard = sharding.shards[name]
    if not (spec.four_bit and name in spec.four_bit.matrices):
        return {name: stored.read(source, shard.held)}
    if blocks := sharding.shards.get(name + ABSMAX):
        return spec.four_bit.read(stored, name, blocks.held)
    return {name: shard.held_part(spec.four_bit.values(name, stored.read(source)))}


def _start_adapter(sharding: Sharding, adapter: AdapterSpec) -> None:
    saved = read_factors(Path(adapter.path)) if adapter.path else None
    for name, part in sharding.weights().items():
        if is_factor(name):
            shape = sharding.catalogue[name].shape
            if saved:
                whole = in_own_form(name, saved[adapter.stored_name(name)], shape)
            else:
                whole = adapter.seeded(name, shape)
            part.copy_(sharding.shards[name].held_part(whole))


def _sources(
    module: PreTrainedModel, stored: StoredWeights, tying: Tying, title: str
) -> dict[str, str]:
    """Maps each distinct tensor of the model to the name under which it is stored."""
    sources: dict[str, str] = {}
    for name, first in first_names(module).items():
        if name in stored.origins:
            sources.setdefault(first, name)
    sources |= tying.borrowed
    tensors = stored_tensors(module)
    # transformers would fill these with random numbers, and carry on.
    absent = [
        name
        for name in dict.fromkeys(first_names(module).values())
        if not is_factor(name)
        and (name not in sources or stored.shape(sources[name]) != tensors[name].shape)
    ]
    if absent:
        raise UsageError(
            f"{title} lacks {len(absent)} of the tensors that its config.json calls for, or has "
            f"them in another shape: {', '.join(absent[:5])}."
        )
    return sources
