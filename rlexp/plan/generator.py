"""Chooses the generator's layout, where it has workers of its own."""

import os
from collections import Counter
from dataclasses import replace

from transformers import PreTrainedConfig

from rlexp import console
from rlexp.config.schema import Config, ParallelismConfig, VllmConfig
from rlexp.errors import UsageError
from rlexp.generation.vllm.limits import (
    ALWAYS_TIED,
    lora_slot_rank,
    merges_adapter,
    refuse_untied,
    takes_tp_size,
)
from rlexp.modeling.loading import ModelSpec, skeleton
from rlexp.parallel.experts import ADAPTERS, is_experts
from rlexp.plan.models import LayoutError, fitted
from rlexp.runtime.placement import GeneratorLayout

# vLLM holds the kept ids of every token in flight: 1 GiB for 256 sequences of 4,096 at this top-k.
_LARGEST_MASK = 256


def generator_layout(config: Config, model: PreTrainedConfig) -> GeneratorLayout | None:
    """Returns None where the trainer's own ranks generate, or nothing is generated."""
    backend, trainer = config.backend, config.parallelism
    if not config.algorithm.needs.generator:
        return None
    if isinstance(backend, VllmConfig):
        tp_size = _vllm_tp_size(config, model)
    else:
        tp_size = backend.tp_size or trainer.tp_size
        chosen = backend.tp_size or backend.replicas
        same = tp_size == trainer.tp_size and backend.replicas in (None, trainer.ranks // tp_size)
        if backend.colocated and same and (trainer.pp_size == 1 or not chosen):
            return None
    if not backend.colocated:
        return GeneratorLayout(tp_size, backend.replicas or 1, colocated=False)
    layout = GeneratorLayout(tp_size, backend.replicas or trainer.ranks // tp_size, colocated=True)
    if trainer.ranks % tp_size or layout.ranks > trainer.ranks:
        raise UsageError(
            f"A colocated generator shares the trainer's {trainer.ranks} ranks, so backend.tp_size="
            f"{tp_size} must divide that, and backend.tp_size x backend.replicas cannot be more. "
            "Change them, or set backend.colocated=false."
        )
    return layout


def generator_model(
    config: Config, model: PreTrainedConfig, spec: ModelSpec, layout: GeneratorLayout
) -> ModelSpec:
    """Returns how a generator with workers of its own loads the policy."""
    spec = replace(spec, dtype=generator_dtype(config, spec.dtype), router_loss_coef=0)
    if isinstance(config.backend, VllmConfig):
        return spec
    try:
        return fitted(spec, model, ParallelismConfig.of(tp=layout.tp_size))
    except LayoutError as error:
        raise UsageError(
            f"{config.model.name} cannot run at backend.tp_size={layout.tp_size}: {error.fault}."
        ) from None


def generator_dtype(config: Config, trainer_dtype: str) -> str:
    return getattr(config.backend, "dtype", None) or trainer_dtype


def counts_kept(config: Config, device: str) -> bool:
    """Says whether vLLM can return its sampling mask. Without it, the trainer guesses at ties.

    Only its CUDA runner has one, and every request must then have a top-k, or be greedy.
    """
    has_runner = device == "cuda" and os.environ.get("VLLM_USE_V2_MODEL_RUNNER") != "0"
    return has_runner and 0 < (config.sampling.top_k or 0) <= _LARGEST_MASK


def check_generator(config: Config, spec: ModelSpec, device: str) -> None:
    """Refuses settings that the generator cannot follow with this model, on this device."""
    if not config.algorithm.needs.generator:
        return
    if config.backend.cuda_graphs and (obstacle := _obstacle_to_graphs(config, spec, device)):
        raise UsageError(f"backend.cuda_graphs does not apply: {obstacle}. Set it to false.")
    looks_ahead = spec.vision and spec.vision.lookahead != "none"
    if looks_ahead and isinstance(config.backend, VllmConfig) and device != "cuda":
        raise UsageError(
            f"In {spec.name} a picture's tokens see each other both ways, which vLLM ignores on a "
            "CPU. Set backend=torch or, for a run without pictures, dataset.image_key=false."
        )
    _check_vllm_adapter(config, spec, device)


def _obstacle_to_graphs(config: Config, spec: ModelSpec, device: str) -> str | None:
    if isinstance(config.backend, VllmConfig):
        return "vLLM captures graphs of its own"
    if not spec.packed:
        return f"{spec.name} cannot be packed, so it decodes with its own cache"
    return None if device == "cuda" else "this run is on the CPU"


def _check_vllm_adapter(config: Config, spec: ModelSpec, device: str) -> None:
    backend = config.backend
    if not (spec.adapter and isinstance(backend, VllmConfig)):
        return
    dtype = generator_dtype(config, spec.dtype)
    if not merges_adapter(backend, dtype):
        _check_vllm_experts(spec, device)
        lora_slot_rank(max(layer.rank for layer in spec.adapter.layers.values()))
        if dtype == "float32" and device == "cuda":
            raise UsageError(
                "vLLM's LoRA kernels for CUDA do not take float32. Set backend.merge_adapter=true."
            )
    elif dtype != "float32":
        console.warn(
            "Merging into bfloat16 rounds much of an adapter's update away, so vLLM samples from "
            "another policy than is trained. Watch token_mult_prob_error."
        )


def _check_vllm_experts(spec: ModelSpec, device: str) -> None:
    """Refuses an adapter that vLLM's LoRA kernels for experts cannot run."""
    assert spec.adapter is not None
    others = "backend=torch, or backend.dtype=float32 with backend.merge_adapter=true"
    if device != "cuda" and any(map(is_experts, skeleton(spec).modules())):
        raise UsageError(
            f"vLLM runs an adapter beside experts only on a GPU, and merging it into bfloat16 "
            f"would round much of it away. Set {others}."
        )
    layers = (name.partition(f".{ADAPTERS}.") for name in spec.adapter.layers)
    if 1 in Counter(experts for experts, mark, _ in layers if mark).values():
        raise UsageError(
            "vLLM takes an adapter on both matrices of the experts or on neither. Name experts "
            f"in adapter.targets, or set {others}."
        )


def _vllm_tp_size(config: Config, model: PreTrainedConfig) -> int:
    if config.model.tie_word_embeddings is False and model.model_type in ALWAYS_TIED:
        refuse_untied(config.model.name, model)
    if any(0 < t < 0.01 for t in (config.sampling.temperature, config.eval.temperature)):
        raise UsageError("vLLM raises a temperature below 0.01 to that. Use at least 0.01.")
    if max(config.sampling.temperature, config.eval.temperature) > 2:
        raise UsageError("vLLM takes no temperature above 2. Lower it, or use backend=torch.")
    if (getattr(config.backend, "engine_args", None) or {}).get("enable_batch_sharded_sampling"):
        raise UsageError(
            "With enable_batch_sharded_sampling, vLLM could sample ids that the tokenizer lacks. "
            "Take it out of backend.engine_args."
        )
    wanted, trainer = config.backend.tp_size, config.parallelism
    if wanted is not None:
        if not takes_tp_size(model, wanted):
            sizes = ", ".join(str(size) for size in range(1, 65) if takes_tp_size(model, size))
            raise UsageError(
                f"vLLM cannot cut {config.model.name} evenly at backend.tp_size={wanted}. "
                f"It can take {sizes}."
            )
        return wanted
    size = max(
        size
        for size in range(1, trainer.tp_size + 1)
        if takes_tp_size(model, size) and not (config.backend.colocated and trainer.ranks % size)
    )
    if size != trainer.tp_size:
        console.warn(
            f"vLLM cannot cut this model evenly at tp_size {trainer.tp_size}, so it runs at "
            f"backend.tp_size={size}."
        )
    return size
