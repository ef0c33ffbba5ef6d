"""Settles a run's adapter: from its settings, from a PEFT folder, or from a checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from rlexp import console
from rlexp.checkpoints.folder import EXPORT_MANIFEST, Checkpoint
from rlexp.checkpoints.source import adapter_hash
from rlexp.config.schema import Config, LoraConfig, ModelConfig
from rlexp.errors import UsageError
from rlexp.modeling.loading import ModelSpec, skeleton
from rlexp.modeling.lora.adapter import AdapterSpec, LoraLayer
from rlexp.modeling.lora.peft_folder import is_peft_folder, read_adapter, read_peft_config
from rlexp.modeling.lora.targets import find_targets, shortest_targets
from rlexp.modeling.source import has_tokenizer
from rlexp.plan.resume import starting_settings
from rlexp.tracking.folder import read_object

_TEMPLATE = "chat_template.jinja"


def with_peft_folder(config: Config, *, trains: bool = True) -> Config:
    """Writes out what a PEFT folder stands for, as `model.name` or as `adapter.path`."""
    if is_peft_folder(config.model.name) and not _is_base_of_adapter(config):
        config = _with_base_model(config, trains)
    adapter = config.adapter
    if not isinstance(adapter, LoraConfig) or not adapter.path:
        return config
    folder = Path(adapter.path).expanduser().resolve()
    saved = read_peft_config(folder)
    targets = saved.target_modules
    own = LoraConfig("lora", saved.r, saved.lora_alpha, _as_set(targets), str(folder))
    for key, value in (("rank", adapter.rank), ("alpha", adapter.alpha)):
        if value not in (getattr(own, key), getattr(LoraConfig, key)):
            raise _conflict(key, value, getattr(own, key))
    if _as_set(adapter.targets) not in (own.targets, LoraConfig.targets):
        raise _conflict("targets", adapter.targets, own.targets)
    if config.resume:
        return replace(config, model=_following(config, folder), adapter=own)
    return replace(config, model=_with_own_tokenizer(config.model, folder), adapter=own)


def _following(config: Config, folder: Path) -> ModelConfig:
    """Keeps a resumed run's tokenizer and template with its adapter, if that has moved."""
    saved, model = starting_settings(Path(str(config.resume)).expanduser().resolve()), config.model
    if not (old := saved.get("adapter", {}).get("path")):
        return model
    moved: dict[str | None, str] = {old: str(folder), f"{old}/{_TEMPLATE}": str(folder / _TEMPLATE)}
    return replace(
        model,
        tokenizer=moved.get(model.tokenizer, model.tokenizer),
        chat_template=moved.get(model.chat_template, model.chat_template),
    )


def _with_own_tokenizer(model: ModelConfig, folder: Path) -> ModelConfig:
    """Takes the tokenizer, or at least the chat template, and the processor's settings that an
    adapter was trained with."""
    if not model.processor_kwargs:
        model = replace(model, processor_kwargs=_exported(folder).get("processor_kwargs"))
    if has_tokenizer(folder):
        return replace(model, tokenizer=model.tokenizer or str(folder))
    template = str(folder / _TEMPLATE) if (folder / _TEMPLATE).exists() else None
    return replace(model, chat_template=model.chat_template or template)


def plan_adapter(config: Config, spec: ModelSpec, model: PreTrainedConfig) -> AdapterSpec | None:
    if not isinstance(lora := config.adapter, LoraConfig):
        return None
    module, trusted = skeleton(spec, model), spec.trust_remote_code
    if lora.path:
        _warn_about_folder(Path(lora.path), config)
        return read_adapter(Path(lora.path), module, model, trusted=trusted, vision=spec.vision)
    names = find_targets(module, lora.targets, trusted=trusted, vision=spec.vision)
    layers = {name: LoraLayer.on(module, name, lora.rank, lora.alpha) for name in names}
    return AdapterSpec(layers, shortest_targets(layers, module), config.seed)


def resumed_adapter(start: Checkpoint | None, config: Config) -> AdapterSpec | None:
    """Returns the adapter on the layers that a checkpoint has, whatever its targets mean today."""
    if not (start and start.manifest.adapter and isinstance(config.adapter, LoraConfig)):
        return None
    adapter = AdapterSpec.from_record(start.manifest.adapter)
    return replace(adapter, seed=config.seed, path=config.adapter.path)


def saved_adapter(checkpoint: Checkpoint, config: Config) -> AdapterSpec | None:
    """Returns the adapter with which a checkpoint is scored, before its values are restored."""
    start = starting_settings(checkpoint.path).get("adapter", {}).get("path")
    if (given := getattr(config.adapter, "path", None)) not in (None, start):
        raise UsageError(
            f"{checkpoint.path} is scored as it was saved, so adapter.path={given} cannot be "
            "added. `rlexp export` it, and give the export as model.name."
        )
    if not checkpoint.manifest.adapter:
        return None
    reference = config.algorithm.needs.reference
    is_compared = reference and not reference.per_token and reference.name is None
    adapter = AdapterSpec.from_record(checkpoint.manifest.adapter)
    if not (is_compared and start):
        return adapter
    if adapter_hash(start) != checkpoint.manifest.identity["adapter"]:
        raise UsageError(
            f"The run's reference was the adapter in {start}, which has changed since."
        )
    return replace(adapter, path=start)


def _is_base_of_adapter(config: Config) -> bool:
    """Says whether `model.name` is meant as the base, in a folder that holds an adapter too."""
    path = getattr(config.adapter, "path", None)
    model = Path(config.model.name).expanduser()
    return bool(path and (model / "config.json").exists())


def _with_base_model(config: Config, trains: bool) -> Config:
    folder, adapter = Path(config.model.name).expanduser().resolve(), config.adapter
    if trains and not isinstance(adapter, LoraConfig):
        raise UsageError(
            f"model.name={config.model.name} is an adapter. Add adapter=lora to go on training "
            "it. To train every weight, start from its run, or from the merged model."
        )
    if getattr(adapter, "path", None):
        raise UsageError("model.name and adapter.path are both adapters. Give the base model.")
    saved, has_model = read_peft_config(folder), (folder / "config.json").exists()
    has_model &= any(folder.glob("model*.safetensors"))
    base = str(folder) if has_model else saved.base_model_name_or_path
    if not base or (base.startswith(("/", ".", "~")) and not Path(base).expanduser().is_dir()):
        raise UsageError(
            f"The adapter {folder} names the base model {base!r}, which is not here. Give "
            f"model.name=BASE adapter=lora adapter.path={folder}."
        )
    quantize, other = _exported(folder).get("quantize"), config.algorithm.needs.reference
    if quantize and not config.model.quantize and other and other.name:
        console.warn(f"The adapter's base is in 4 bits, so the {other.role} is quantised too.")
    model = replace(
        config.model,
        name=base,
        revision=config.model.revision or (None if has_model else saved.revision),
        quantize=config.model.quantize or quantize,
    )
    lora = adapter if isinstance(adapter, LoraConfig) else LoraConfig()
    return replace(config, model=model, adapter=replace(lora, path=str(folder)))


def _warn_about_folder(folder: Path, config: Config) -> None:
    saved = read_peft_config(folder)
    base = saved.base_model_name_or_path
    if base and Path(base).name != Path(config.model.name).name:
        console.warn(f"The adapter {folder} was made for {base}, not for {config.model.name}.")
    if (quantize := _exported(folder).get("quantize")) and not config.model.quantize:
        console.warn(f"The adapter {folder} was trained on a base with model.quantize={quantize}.")
    if saved.lora_dropout and not config.only_evaluates:
        console.warn(
            f"The adapter's lora_dropout={saved.lora_dropout} is not applied: with dropout, the "
            "trainer would not score what was sampled."
        )


def _exported(folder: Path) -> dict[str, Any]:
    """Returns what `rlexp export` has recorded in a folder, if it made that."""
    return read_object(folder / EXPORT_MANIFEST) if (folder / EXPORT_MANIFEST).exists() else {}


def _as_set(targets: str | list[str] | set[str] | None) -> str | list[str]:
    return targets if isinstance(targets, str) else sorted(targets or ())


def _conflict(key: str, given: object, saved: object) -> UsageError:
    return UsageError(
        f"adapter.{key}={given} cannot be chosen: the adapter in adapter.path has {saved}."
    )
