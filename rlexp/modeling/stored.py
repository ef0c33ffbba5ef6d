"""Reads any part of any tensor from a model's files, under the name that transformers gives it."""

import copy
import json
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from rlexp.errors import UsageError, first_line
from rlexp.modeling.source import WEIGHT_FILES
from rlexp.parallel.sharding import Box, part_of
from rlexp.transformers_internals import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    get_model_conversion_mapping,
    rename_source_key,
)


class TensorFiles:
    """The tensors of a model folder, by the keys that they have there."""

    def __init__(self, folder: Path, *, partial_ok: bool = False) -> None:
        self.files: dict[str, Path] = {}
        self.blanks: dict[str, Tensor] = {}  # shape and dtype
        try:
            for file in (f for f in _weight_files(folder) if f.exists() or not partial_ok):
                for key, tensor in _mapped(file).items():
                    self.files[key], self.blanks[key] = file, tensor.to("meta")
        except (SafetensorError, OSError, ValueError, KeyError, RuntimeError) as error:
            raise UsageError(
                f"The weights in {folder} are damaged ({first_line(error)})."
            ) from None

    def read(self, key: str) -> Tensor:
        """Returns a memory-mapped tensor, so that only the parts that are used are read."""
        file = self.files[key]
        if file.suffix == ".bin":
            return _mapped(file)[key]
        with safe_open(file, "pt") as stored:
            return stored.get_tensor(key)


@dataclass
class Origin:
    """Where some of a model's tensors come from. transformers fuses some keys and splits others."""

    names: list[str]
    converter: WeightConverter | None
    keys: dict[str, str | None] = field(default_factory=dict)  # with the pattern that each matched


class StoredWeights:
    def __init__(self, folder: Path, model: PreTrainedModel) -> None:
        self.files, self._model = TensorFiles(folder), model
        self.origins = find_origins(list(self.files.blanks), model)

    def shape(self, name: str) -> torch.Size:
        return self._whole(name, self.files.blanks.__getitem__).shape

    def read(self, name: str, box: Box | None = None) -> Tensor:
        whole = self._whole(name, self.files.read)
        return whole if box is None else part_of(whole, box)

    def _whole(self, name: str, read: Any) -> Tensor:
        origin = self.origins[name]
        if origin.converter is None:
            return read(next(iter(origin.keys)))
        converter = copy.deepcopy(origin.converter)
        for key, pattern in origin.keys.items():
            converter.add_tensor(origin.names[0], key, pattern, partial(read, key))
        made = converter.convert(origin.names[0], model=self._model, config=self._model.config)
        return made[name][0] if isinstance(made[name], list) else made[name]


def find_origins(keys: list[str], model: PreTrainedModel) -> dict[str, Origin]:
    """Maps each of the model's tensor names to its stored keys. Unused keys are left out."""
    wanted: Mapping[str, Tensor] = model.state_dict()
    transforms = get_model_conversion_mapping(model)
    renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, WeightConverter)]
    origins: dict[str, Origin] = {}
    for key in sorted(keys, key=dot_natural_key):  # expert 2 before expert 10
        name, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, wanted
        )
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name not in wanted:
            continue
        if name not in origins:
            converter = next((c for c in converters if pattern in c.source_patterns), None)
            targets = converter.target_patterns if converter else [name]
            origin = Origin([name.replace(targets[0], target) for target in targets], converter)
            origins |= dict.fromkeys(origin.names, origin)
        origins[name].keys[key] = pattern
    return origins


def layer_names(layers: Iterable[str], model: PreTrainedModel) -> dict[str, str]:
    """Maps layers, as any class or version of transformers has named them, to the model's own."""
    origins = find_origins([f"{layer}.weight" for layer in layers], model)
    return {
        key.removesuffix(".weight"): name.removesuffix(".weight")
        for name, origin in origins.items()
        for key in origin.keys
        if not origin.converter
    }


def own_class(config: PreTrainedConfig) -> PreTrainedModel | None:
    """Builds, with no weights, the class that a multimodal checkpoint was saved from.

    rlexp may train only its text model, whose layers have other names.
    """
    kind = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    if config.get_text_config() is config or kind is None:
        return None
    with torch.device("meta"):
        return kind(copy.deepcopy(config))


def _weight_files(folder: Path) -> list[Path]:
    for single in WEIGHT_FILES:
        if (folder / single).exists():
            return [folder / single]
        if (index := folder / f"{single}.index.json").exists():
            names = json.loads(index.read_bytes())["weight_map"].values()
            return [folder / name for name in sorted(set(names))]
    raise UsageError(f"The model folder {folder} has no weights, such as model.safetensors.")


def _mapped(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".bin":
        return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    with safe_open(file, "pt") as stored:
        return {key: stored.get_tensor(key) for key in stored.offset_keys()}
