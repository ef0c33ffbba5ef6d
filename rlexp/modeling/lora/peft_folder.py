"""Reads and writes LoRA adapters as the folders that PEFT saves."""

import json
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt, TypeAdapter, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from rlexp import console
from rlexp.errors import UsageError, first_line
from rlexp.files.text import read_text
from rlexp.modeling.lora.adapter import (
    AdapterSpec,
    LoraLayer,
    factor_shapes,
    factors_of,
    is_factor,
    layer_of,
    parameter_of,
    renamed,
)
from rlexp.modeling.lora.targets import ALL_LINEAR, reached_layers, shortest_targets
from rlexp.modeling.stored import layer_names, own_class
from rlexp.modeling.vision.tower import VisionSpec
from rlexp.parallel.experts import ADAPTERS, is_experts

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX, _WRAPPED = "base_model.model.", ".base_layer"

# Any other option that is set makes a variant of LoRA, which computes something else.
_PLAIN_OPTIONS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode"),
    *("base_model_name_or_path", "revision", "fan_in_fan_out", "ensure_weight_tying"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "lora_dropout"),
    *("target_modules", "target_parameters", "exclude_modules"),
    *("layers_to_transform", "layers_pattern"),
    *("init_lora_weights", "eva_config", "megatron_core", "qalora_group_size"),
}
# The other initialisations, such as PiSSA, also change the base's weights.
_PLAIN_STARTS = (True, False, None, "gaussian", "orthogonal", "eva")
_NUMBERS: dict[str, Any] = {  # PEFT does not check their types.
    "r": PositiveInt,
    "lora_alpha": PositiveFloat,
    "rank_pattern": dict[str, PositiveInt],
    "alpha_pattern": dict[str, PositiveFloat],
}


def is_peft_folder(name: str) -> bool:
    return Path(name, PEFT_CONFIG).expanduser().is_file()


def read_peft_config(folder: Path) -> Any:
    """Returns a folder's `LoraConfig`, and refuses all but plain LoRA."""
    from peft import LoraConfig

    if not (file := folder / PEFT_CONFIG).is_file():
        raise UsageError(
            f"There is no {file}. An adapter is a folder that PEFT saved, or that "
            "`rlexp export RUN OUT --adapter` wrote."
        )
    try:
        stated = dict(json.loads(read_text(file)))
        if (kind := stated.get("peft_type")) != "LORA":
            raise UsageError(
                f'{file} has peft_type={json.dumps(kind)}, and rlexp takes only "LORA".'
            )
        unknown = [k for k, v in stated.items() if k not in _PLAIN_OPTIONS and v and v != "none"]
        if stated.get("init_lora_weights") not in _PLAIN_STARTS:
            unknown.append("init_lora_weights")
        if unknown:
            raise UsageError(
                f"{file} has {unknown[0]}={json.dumps(stated[unknown[0]])}, which is more than "
                "plain LoRA. Merge it with PEFT's merge_and_unload(), and give that as model.name."
            )
        for key in stated.keys() & _NUMBERS.keys():
            _check_number(file, key, stated[key])
        with warnings.catch_warnings(action="ignore"):
            return LoraConfig(**{key: stated[key] for key in stated.keys() & _PLAIN_OPTIONS})
    except (ValueError, TypeError) as error:
        raise UsageError(f"{file} is damaged ({first_line(error)}).") from None


def read_factors(folder: Path) -> dict[str, Tensor]:
    """Returns a folder's tensors, under the names that they have in the model."""
    pickled = folder / "adapter_model.bin"
    try:
        if (folder / PEFT_WEIGHTS).exists() or not pickled.exists():
            stored = load_file(folder / PEFT_WEIGHTS)
        else:
            stored = torch.load(pickled, "cpu", weights_only=True)
    except (SafetensorError, UnpicklingError, OSError, EOFError, RuntimeError) as error:
        raise UsageError(f"The adapter in {folder} cannot be read ({first_line(error)}).") from None
    return {key.removeprefix(_PREFIX): tensor for key, tensor in stored.items()}


def read_adapter(
    folder: Path,
    model: PreTrainedModel,
    model_config: PreTrainedConfig,
    *,
    trusted: bool,
    vision: VisionSpec | None = None,
) -> AdapterSpec:
    """Returns the adapter that PEFT would put on this model. Every tensor must find its place.

    The folder may name layers as the checkpoint's own class does, or an earlier transformers.
    """
    config, factors = read_peft_config(folder), read_factors(folder)
    module_of = {key: re.sub(r"(\.(lora_|base_layer\.).*|\.weight)$", "", key) for key in factors}
    ours, whole = layer_names(module_of.values(), model), own_class(model_config)
    in_tower = layer_names(module_of.values(), whole).keys() - ours.keys() if whole else set()
    stored = {ours.get(name, name): name for name in module_of.values() if name not in in_tower}
    experts = {name for name, module in model.named_modules() if is_experts(module)}
    dense = [name for name in stored if name not in experts]
    reached = reached_layers(model, dense, str(folder), trusted, vision)
    if idle := in_tower | {stored[name] for name in stored.keys() - {*reached, *experts}}:
        console.warn(
            f"{len(idle)} of the adapter's layers, such as {min(idle)}, are never called on text. "
            "They are left out of the run and of its exports."
        )
        factors = {key: factor for key, factor in factors.items() if module_of[key] not in idle}
    layers, stored_as, shapes = {}, {}, dict[str, tuple[int, ...]]()
    for name, module in model.named_modules():
        if (theirs := stored.get(name, name)) in idle:
            continue
        is_all = config.target_modules == ALL_LINEAR
        keys = {name: theirs} if (name in reached if is_all else _targets(config, theirs)) else {}
        for own, _ in module.named_parameters(recurse=False):
            if f".{theirs}.{own}".endswith(tuple(f".{t}" for t in config.target_parameters or ())):
                keys[layer_of(f"{name}.{own}")] = f"{theirs}.{own}"
        for depth, (layer, key) in enumerate(reversed(keys.items())):
            layers[layer] = lora = LoraLayer.on(model, layer, *_rank_and_alpha(config, key))
            stored_as[layer] = theirs + _WRAPPED * depth
            sizes = factor_shapes(model, layer, lora) if name in stored else [(0, 0)] * 2
            shapes |= zip(factors_of(stored_as[layer]), map(_flat_shape, sizes, "AB"), strict=True)
    _check_tensors(folder, factors, shapes)
    others = {name: theirs for name, theirs in stored_as.items() if theirs != name}
    return AdapterSpec(layers, shortest_targets(layers, model), path=str(folder), stored_as=others)


def in_peft_form(adapter: AdapterSpec, factors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the factors under PEFT's names, with all experts' factors joined into one matrix."""
    names, joined = peft_names(adapter), {}
    for name, factor in factors.items():
        if factor.ndim == 3:
            is_a = ".lora_A." in name
            factor = factor.flatten(0, 1) if is_a else factor.permute(1, 2, 0).flatten(1)
        joined[renamed(name, names)] = factor.contiguous()
    return joined


def in_own_form(name: str, factor: Tensor, shape: torch.Size) -> Tensor:
    """Takes one of PEFT's factors apart by expert, if `shape` is that of experts."""
    if len(shape) == 2 or ".lora_A." in name:
        return factor.reshape(shape)
    return factor.unflatten(1, (-1, shape[0])).permute(2, 0, 1)


def peft_names(adapter: AdapterSpec) -> dict[str, str]:
    """Names the layers of experts. PEFT wraps their module for each matrix, the last outside."""
    names = {}
    for layer in adapter.layers:
        module, mark, matrix = layer.rpartition(f".{ADAPTERS}.")
        if mark:
            is_inner = matrix != "down_proj" and f"{module}{mark}down_proj" in adapter.layers
            names[layer] = module + _WRAPPED * is_inner
    return names


def _flat_shape(shape: tuple[int, ...], factor: str) -> tuple[int, ...]:
    if len(shape) == 2:
        return shape
    experts, rows, columns = shape
    return (experts * rows, columns) if factor == "A" else (rows, columns * experts)


def _rank_and_alpha(config: Any, key: str) -> tuple[int, float]:
    from peft.utils.other import get_pattern_key

    rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, key), config.r)
    alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, key), config.lora_alpha)
    return rank, alpha * rank**0.5 if config.use_rslora else alpha  # That divides by sqrt(rank).


def write_adapter(
    folder: Path,
    adapter: AdapterSpec,
    factors: Mapping[str, Tensor],
    base: str,
    revision: str | None = None,
    base_class: type | None = None,
) -> None:
    """Writes a PEFT folder, whose layers are named for `base_class` or else the causal LM."""
    from peft import LoraConfig

    # PEFT's Auto classes follow `auto_mapping` only where there is no task type.
    mapping = base_class and {
        "base_model_class": base_class.__name__,
        "parent_library": base_class.__module__,
    }
    layers = {
        parameter_of(n) if each.on_parameter else n: each for n, each in adapter.layers.items()
    }
    usual = Counter(layers.values()).most_common(1)[0][0]
    others = {n: e for n, e in layers.items() if (e.rank, e.alpha) != (usual.rank, usual.alpha)}
    config = LoraConfig(
        task_type=None if mapping else "CAUSAL_LM",
        auto_mapping=mapping,
        base_model_name_or_path=base,
        revision=revision,
        inference_mode=True,
        target_modules=list(adapter.targets),
        target_parameters=[name for name, layer in layers.items() if layer.on_parameter] or None,
        r=usual.rank,
        lora_alpha=usual.alpha,
        rank_pattern={name: layer.rank for name, layer in others.items()},
        alpha_pattern={name: layer.alpha for name, layer in others.items()},
        fan_in_fan_out=usual.transposed and not adapter.on_parameters,
    )
    config.save_pretrained(str(folder))
    tensors = {_PREFIX + name: factor for name, factor in in_peft_form(adapter, factors).items()}
    save_file(tensors, folder / PEFT_WEIGHTS, {"format": "pt"})
    (folder / PEFT_WEIGHTS).chmod((folder / PEFT_CONFIG).stat().st_mode)  # It is saved as 0600.


def _check_number(file: Path, key: str, value: Any) -> None:
    try:
        TypeAdapter(_NUMBERS[key]).validate_python(value, strict=True)
    except ValidationError as error:
        rule = error.errors()[0]["msg"].replace("Input should", "it must")
        raise UsageError(f"{file} has {key}={json.dumps(value)}: {rule}.") from None


def _targets(config: Any, name: str) -> bool:
    from peft.tuners.tuners_utils import check_target_module_exists

    return bool(name and config.target_modules and check_target_module_exists(config, name))


def _check_tensors(
    folder: Path, factors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Refuses stray and missing tensors, which PEFT would skip or start afresh."""
    if not factors:
        raise UsageError(f"The adapter in {folder} has no tensors.")
    for name in dict.fromkeys([*factors, *shapes]):
        if name not in shapes or not is_factor(name):
            fault = f"has {name}, which its {PEFT_CONFIG} does not call for"
        elif name not in factors:
            fault = f"lacks {name}, which its {PEFT_CONFIG} calls for"
        elif (found := tuple(factors[name].shape)) != shapes[name]:
            fault = f"has {name} in the shape {found}, and this model needs {shapes[name]}"
        elif not factors[name].isfinite().all():
            fault = f"has values in {name} that are not finite"
        else:
            continue
        raise UsageError(f"The adapter in {folder} {fault}.")
