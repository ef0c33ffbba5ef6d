"""Finds the layers that a LoRA adapter goes on, by PEFT's rules, and refuses those it cannot."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from rlexp import console
from rlexp.errors import UsageError, did_you_mean, first_line
from rlexp.modeling.lora.adapter import LoraLayer, layer_of, takes_adapter
from rlexp.modeling.miniature import miniature, unnumbered
from rlexp.modeling.vision.tower import VisionSpec
from rlexp.parallel.experts import is_experts, matrices_of

ALL_LINEAR = "all-linear"
_IDLE = "is never called on text, so an adapter there would do nothing"
_FROZEN = "is in the vision tower. To train that, set model.freeze_vision=false"
_FUSED = "is read by Mamba's fused kernels, so PEFT takes no adapter there"
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def find_targets(
    model: PreTrainedModel,
    targets: str | Sequence[str],
    *,
    trusted: bool,
    vision: VisionSpec | None = None,
) -> list[str]:
    """Returns the names of the layers that `adapter.targets` stands for, in the model's order."""
    obstacles = _obstacles(model, trusted, vision)
    if targets == ALL_LINEAR:
        return _all_linear(model, obstacles)
    is_pattern = isinstance(targets, str) and not re.fullmatch(r"[\w.]+(?<!\.)", targets)
    found = set[str]()
    for target in [targets] if isinstance(targets, str) else targets:
        if not (matches := _matches(model, target, is_pattern=is_pattern)):
            kinds = _kinds([name for name, obstacle in obstacles.items() if not obstacle])
            raise UsageError(
                f"adapter.targets: {target!r} matches no layer of this model."
                f"{did_you_mean(target, kinds)} Its linear layers are {', '.join(kinds)}."
            )
        # A vision tower's layers have the same names as the text model's.
        matches = [name for name in matches if obstacles[name] not in (_IDLE, _FROZEN)] or matches
        _refuse_obstacles(matches, obstacles, f"adapter.targets: {target!r} matches")
        found.update(matches)
    return [name for name in obstacles if name in found]


def text_matrices(model: PreTrainedModel, *, trusted: bool) -> list[str]:
    """Names the linear layers that text calls, but for the head, and the experts' matrices."""
    obstacles, routers = _obstacles(model, trusted, None), _routers(model)
    return [n for n, why in obstacles.items() if why in (None, _FUSED) and n not in routers]


def reached_layers(
    model: PreTrainedModel,
    names: Sequence[str],
    title: str,
    trusted: bool,
    vision: VisionSpec | None = None,
) -> list[str]:
    """Returns those of an adapter's layers that the run uses, and refuses any it cannot be on.

    Those in a frozen tower count, since they change what the model sees.
    """
    obstacles = _obstacles(model, trusted, vision and replace(vision, trains=True))
    reached = [name for name in names if obstacles.get(name) != _IDLE] or list(names)
    _refuse_obstacles(reached, obstacles, f"{title} adapts")
    return reached


def shortest_targets(layers: Iterable[str], model: PreTrainedModel) -> list[str]:
    """Returns names such as `q_proj` where all layers of that name are meant, else whole names."""
    chosen = dict.fromkeys(layers)
    if any(map(is_experts, model.modules())):  # PEFT would read `up_proj` as the experts' too.
        return [name for name in chosen if not LoraLayer.on(model, name, 1, 1).on_parameter]
    shared = {name.rpartition(".")[2] for name, _ in model.named_modules() if name not in chosen}
    ends = {name: name.rpartition(".")[2] for name in chosen}
    return list(dict.fromkeys(name if end in shared else end for name, end in ends.items()))


def _matches(model: PreTrainedModel, target: str, *, is_pattern: bool) -> list[str]:
    from peft import LoraConfig
    from peft.tuners.tuners_utils import check_target_module_exists

    config = LoraConfig(target_modules=target if is_pattern else [target])
    try:
        return [layer for n, layer in _aliases(model) if check_target_module_exists(config, n)]
    except re.error as error:
        raise UsageError(
            f"adapter.targets={target!r} is no regular expression ({error}). For several names, "
            "write adapter.targets=[q_proj,v_proj]."
        ) from None


def _aliases(model: PreTrainedModel) -> Iterator[tuple[str, str]]:
    """Yields each name by which a target may mean a layer. Experts answer to their unfused ones."""
    for name, module in list(model.named_modules())[1:]:
        if not is_experts(module):
            yield name, name
            continue
        for matrix in matrices_of(module):
            unfused = ("gate_proj", "up_proj") if matrix == "gate_up_proj" else ()
            for alias in (name, *(f"{name}.{each}" for each in (matrix, *unfused))):
                yield alias, layer_of(f"{name}.{matrix}")


def _all_linear(model: PreTrainedModel, obstacles: dict[str, str | None]) -> list[str]:
    head, left_out = model.get_output_embeddings(), []
    for name, module in model.named_modules():
        linear = isinstance(module, nn.Linear) or takes_adapter(module)
        is_meant = module is not head and (linear or name.endswith(".experts"))
        if is_meant and obstacles.get(name) not in (None, _FROZEN):
            left_out.append(name)
    routers = _routers(model)
    if not (found := [n for n, obstacle in obstacles.items() if not (obstacle or n in routers)]):
        raise UsageError("This model has no plain linear layer for an adapter. Use adapter=none.")
    if left_out:
        console.warn(
            f"{len(left_out)} layers get no adapter ({', '.join(_kinds(left_out))}). For example, "
            f"{left_out[0]} {obstacles[left_out[0]]}."
        )
    return found


def _refuse_obstacles(names: Sequence[str], obstacles: dict[str, str | None], start: str) -> None:
    for name in names:
        if obstacle := obstacles.get(name, "this model does not have"):
            raise UsageError(f"{start} {name}, which {obstacle}.")


def _obstacles(
    model: PreTrainedModel, trusted: bool, vision: VisionSpec | None
) -> dict[str, str | None]:
    """Says for each module why it cannot have an adapter, or gives None where it can."""
    ends = {model.get_input_embeddings(): "embedding", model.get_output_embeddings(): "head"}
    idle, obstacles = _never_called(model, trusted), dict[str, str | None]()
    routers, in_decoder = _routers(model), set(model.get_decoder().modules())
    has_towers = model.config.get_text_config() is not model.config
    for name, module in model.named_modules():
        if is_experts(module):
            obstacles |= dict.fromkeys(layer_of(f"{name}.{each}") for each in matrices_of(module))
            continue
        obstacles[name] = None
        if module in ends:
            obstacles[name] = (
                f"is the model's {ends[module]}. rlexp puts no adapter on the head or the "
                "embedding, since one would change or untie the other where they are tied"
            )
        elif vision and takes_adapter(module) and f"{unnumbered(name)}.weight" in vision.reached:
            obstacles[name] = None if vision.trains else _FROZEN
        elif isinstance(module, nn.Linear) and module not in in_decoder and has_towers:
            obstacles[name] = _IDLE
        elif not (takes_adapter(module) or name in routers):
            obstacles[name] = f"is a {type(module).__name__}, and no plain linear layer"
        elif name.endswith(".out_proj") and model.config.model_type in _MAMBAS:
            obstacles[name] = _FUSED
        elif unnumbered(name) in idle:
            obstacles[name] = _IDLE
    return obstacles


def _routers(model: PreTrainedModel) -> set[str]:
    """Names the routers that are no linear layers. They get an adapter only where one is named."""
    return {
        f"{name}.{own}"
        for name, block in model.named_modules()
        if any(map(is_experts, block.children()))
        for own, child in block.named_children()
        if own in ("gate", "router") and hasattr(child, "weight") and not takes_adapter(child)
    }


def _never_called(model: PreTrainedModel, trusted: bool) -> set[str]:
    """Finds linear layers that text does not reach, or whose weight their parent reads itself."""
    called = set[str]()

    def note(name: str, *_: Any) -> None:
        called.add(unnumbered(name))

    try:
        small = miniature(model.config, trust_remote_code=trusted)
        layers = {name: each for name, each in small.named_modules() if takes_adapter(each)}
        for name, layer in layers.items():
            layer.register_forward_hook(partial(note, name))
        with torch.no_grad():
            small(input_ids=torch.arange(1, 9)[None], use_cache=False)
    except Exception as error:  # noqa: BLE001 - An unknown architecture can fail in any way.
        raise UsageError(
            "rlexp cannot tell which of this model's layers can take an adapter: a trial on a "
            f"miniature of it failed with {first_line(error)}. Use adapter=none."
        ) from None
    return set(map(unnumbered, layers)) - called


def _kinds(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[2] for name in names))
