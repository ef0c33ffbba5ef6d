"""Decides where each tensor of an export comes from, and fetches it."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlexp.checkpoints.export.weights import MergedWeights, SavedWeights
from rlexp.checkpoints.folder import MODEL, WITH_TOWER, Checkpoint
from rlexp.checkpoints.source import SourceRecord, sample_of
from rlexp.errors import RunError, UsageError
from rlexp.modeling.loading import ModelSpec, skeleton
from rlexp.modeling.source import fetch_weights, read_config, with_tower
from rlexp.modeling.stored import TensorFiles
from rlexp.modeling.vision.tower import tower_parameters
from rlexp.parallel.parallelize import stored_tensors
from rlexp.transformers_internals import dot_natural_key, revert_weight_conversion


@dataclass(frozen=True)
class Unit:
    """The export's keys that are built together: one key, or all that transformers fuses."""

    dtypes: dict[str, torch.dtype]  # by key
    names: list[str]  # of the checkpoint's tensors; none for a key that is copied from the source
    size: int  # bytes


class Contents:
    def __init__(
        self, checkpoint: Checkpoint, dtype: torch.dtype | None, source: Path | None
    ) -> None:
        self._path, self._dtype = checkpoint.path, dtype
        self._revision = checkpoint.manifest.config["model"].get("revision")
        self._sees = WITH_TOWER in checkpoint.manifest.identity
        self.record = SourceRecord.read(checkpoint.path / MODEL)
        embedding, head = self.record.ends
        self._aliases = {head: embedding} if checkpoint.manifest.tied else {}
        self.weights: SavedWeights | MergedWeights
        if checkpoint.manifest.adapter:
            source = source or self._find_base()
            self.weights = MergedWeights(checkpoint, self.record, source, lambda: self._skeleton)
        else:
            self.weights = SavedWeights(checkpoint)
        self._source = self._open_source(source)
        self.units = list(self._trained_units())
        self.missing: list[str] = []
        for key, tensor in self.record.tensors.items():
            if tensor.names:
                continue
            if (original := self.original(key)) is None:
                self.missing.append(key)
            else:
                self.units.append(Unit({key: original.dtype}, [], original.nbytes))

    def original(self, key: str) -> Tensor | None:
        """Reads a tensor from the source model. Returns None if it is gone or has changed."""
        if not self._source or key not in self._source.files or key not in self.record.tensors:
            return None
        recorded, found = self.record.tensors[key], self._source
        same = list(found.blanks[key].shape) == recorded.shape
        same = same and sample_of(found, key) == recorded.sample
        return found.read(key) if same else None

    def as_computed(self, key: str, original: Tensor) -> Tensor:
        """Returns the values that the run began with, of which a 4-bit base's are rounded."""
        names = self.record.tensors[key].names
        if names and isinstance(self.weights, MergedWeights):
            return self.weights.four_bit.values(names[0], original)
        return original

    def trained(self, unit: Unit) -> dict[str, Tensor]:
        """Reads a unit's trained tensors from the checkpoint, and returns them by export key."""
        stored = {name: self._aliases.get(name, name) for name in unit.names}
        values = self.weights.read(set(stored.values()))
        named, first = {name: values[stored[name]] for name in stored}, next(iter(unit.dtypes))
        if first not in self.record.tensors or not self.record.tensors[first].converted:
            return {first: named[unit.names[0]]}
        # The source's keys may differ from transformers' own by a prefix, but not in their order.
        made = revert_weight_conversion(self._skeleton, named)
        keys, tensors = sorted(unit.dtypes, key=dot_natural_key), sorted(made, key=dot_natural_key)
        shapes = [self.record.tensors[key].shape for key in keys]
        if shapes != [list(made[name].shape) for name in tensors]:
            raise RunError(f"transformers cannot turn {unit.names[0]} back into {first}.")
        return {key: made[name] for key, name in zip(keys, tensors, strict=True)}

    def _trained_units(self) -> Iterator[Unit]:
        groups: dict[tuple[str, ...], list[str]] = {}
        for key, tensor in self.record.tensors.items():
            if tensor.names:
                groups.setdefault((*tensor.names, "" if tensor.converted else key), []).append(key)
        covered = set()
        for (*names, _), keys in groups.items():
            covered |= {self._aliases.get(name, name) for name in names}
            dtypes = {key: self._dtype_of(key) for key in keys}
            size = sum(math.prod(self.record.tensors[k].shape) * dtypes[k].itemsize for k in keys)
            yield Unit(dtypes, names, size)
        # After a forced untying the export needs both embedding and head, and the source has one.
        for name in sorted(self.weights.sizes.keys() - covered):
            twin = next(
                k for k, t in self.record.tensors.items() if set(t.names) & {*self.record.ends}
            )
            dtype = self._dtype_of(twin)
            yield Unit({name: dtype}, [name], self.weights.sizes[name] * dtype.itemsize)

    def _dtype_of(self, key: str) -> torch.dtype:
        tensor = self.record.tensors[key]
        stored = getattr(torch, tensor.dtype)
        is_cast = stored.is_floating_point and not self._is_buffer(tensor.names[0])
        return self._dtype if self._dtype and is_cast else stored

    def _is_buffer(self, name: str) -> bool:
        """Says whether a tensor is never trained, as a router's bias, and so must keep its bits."""
        if name.endswith((".weight", ".bias")):
            return False
        return name.endswith("_bias") if self._untrained is None else name in self._untrained

    @cached_property
    def _untrained(self) -> set[str] | None:
        try:
            tensors = stored_tensors(self._skeleton)
        except UsageError:  # The model's own code is not run for an export.
            return None
        towers = tower_parameters(self._skeleton) if self._sees else ()  # They may be trained.
        return {
            name for name, each in tensors.items() if not (each.requires_grad or each in towers)
        }

    def _open_source(self, given: Path | None) -> TensorFiles | None:
        if given:
            return TensorFiles(given)
        needed = not all(tensor.names for tensor in self.record.tensors.values())
        try:
            folder = self._fetch_source() if needed else Path(self.record.folder)
            return TensorFiles(folder, partial_ok=True)
        except UsageError:
            return None

    def _find_base(self) -> Path:
        if not os.path.isdir(folder := self._fetch_source()):
            raise UsageError(
                f"Merging needs the base model, and {folder} is gone. --source names a copy, and "
                "--adapter exports the adapter alone."
            )
        return folder

    def _fetch_source(self) -> Path:
        folder, name = Path(self.record.folder), self.record.name
        is_local = os.path.isdir(folder) or Path(name).is_absolute()
        return folder if is_local else fetch_weights(name, self._revision)

    @cached_property
    def _skeleton(self) -> PreTrainedModel:
        config = read_config(folder := str(self._path / MODEL), trust_remote_code=False)
        return skeleton(
            ModelSpec(folder, packed=False), with_tower(config) if self._sees else config
        )
