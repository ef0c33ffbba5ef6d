"""Reads any part of any tensor from a model's files, under the name that transformers gives it."""

import copy
import json
import zipfile
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from rlexp.errors import UsageError, first_line
from rlexp.modeling.quantised import find_quantised, is_nf4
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
    """The tensors of a model folder, by the keys that they have there. It hides quantisation."""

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
        self._stored, self._pickled = dict(self.files), lru_cache(maxsize=1)(_mapped)
        self.folder, self.is_nf4 = folder, is_nf4(settings := quantisation(folder))
        self._quantised, replaced = find_quantised(self.blanks, settings, self.as_stored)
        for key in replaced if self._quantised else ():
            del self.files[key], self.blanks[key]
        for key, each in self._quantised.items():  # They stand for weights of 16 bits.
            self.files[key] = self._stored[each.keys[0]]
            self.blanks[key] = torch.empty(each.shape, dtype=torch.bfloat16, device="meta")

    def read(self, key: str, experts: slice | None = None) -> Tensor:
        """Returns a memory-mapped tensor, so that only the parts that are used are read.

        Of a quantised tensor of three dimensions, only the given `experts` are decoded.
        """
        stored = [self.as_stored(each) for each in self.stored_keys(key)]
        stored = [each[experts] if experts and each.ndim else each for each in stored]
        return self._quantised[key].decode(*stored) if key in self._quantised else stored[0]

    def is_stored_in_nf4(self, key: str) -> bool:
        return key in self._quantised and self._quantised[key].as_nf4 is not None

    def nf4(self, key: str) -> tuple[Tensor, Tensor] | None:
        """Returns the codes and the absmax of a matrix that is stored in NF4."""
        found = self._quantised.get(key)
        return found.as_nf4(*map(self.as_stored, found.keys)) if found and found.as_nf4 else None

    def stored_keys(self, key: str) -> tuple[str, ...]:
        return self._quantised[key].keys if key in self._quantised else (key,)

    def as_stored(self, key: str) -> Tensor:
        file = self._stored[key]
        if file.suffix == ".bin":
            return self._pickled(file)[key]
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
        """Reads a tensor's part. Experts that are not in it are neither read nor converted."""
        origin, shape = self.origins[name], self.shape(name)
        if box is None or len(shape) != 3 or len(box[0]) in (0, shape[0]):
            whole = self._whole(name, self.files.read)
            return whole if box is None else part_of(whole, box)
        held, rest = slice(box[0][0], box[0][-1] + 1), (range(len(box[0])), *box[1:])
        if origin.converter is None and isinstance(box[0], range):
            return part_of(self.files.read(next(iter(origin.keys)), held), rest)
        by_pattern = [
            [k for k in origin.keys if origin.keys[k] == p] for p in {*origin.keys.values()}
        ]
        if any(len(keys) != shape[0] for keys in by_pattern):
            return part_of(self._whole(name, self.files.read), box)
        wanted = {key for keys in by_pattern for key in keys[held]}
        return part_of(self._whole(name, self.files.read, wanted), rest)

    def nf4(self, name: str) -> tuple[Tensor, Tensor] | None:
        """Returns a matrix's stored codes and absmax, unless it is made of several."""
        origin = self.origins[name]
        return None if origin.converter else self.files.nf4(next(iter(origin.keys)))

    def refuse_if_left_plain(self, name: str) -> None:
        """Refuses to quantise a linear layer that a checkpoint in NF4 has spared."""
        key = next(iter(self.origins[name].keys))
        is_plain = len(self.files.stored_keys(key)) == 1 and len(self.shape(name)) == 2
        if self.files.is_nf4 and is_plain:
            raise UsageError(
                f"{key} is not quantised in {self.files.folder}. Add its layer to "
                "llm_int8_skip_modules in config.json, or use the model's unquantised release."
            )

    def _whole(self, name: str, read: Any, keys: Container[str] | None = None) -> Tensor:
        origin = self.origins[name]
        if origin.converter is None:
            return read(next(iter(origin.keys)))
        converter = copy.deepcopy(origin.converter)
        for key, pattern in origin.keys.items():
            if keys is None or key in keys:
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
    keys = [f"{layer}.{own}" for layer in layers for own in ("weight", "down_proj")]
    return {
        key.rpartition(".")[0]: name.rpartition(".")[0]
        for name, origin in find_origins(keys, model).items()
        for key in origin.keys
        if not origin.converter or key.endswith(".down_proj")  # the experts' own module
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


def quantisation(folder: Path) -> dict[str, Any]:
    file = folder / "config.json"
    return (json.loads(file.read_bytes()).get("quantization_config") or {}) if file.exists() else {}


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
