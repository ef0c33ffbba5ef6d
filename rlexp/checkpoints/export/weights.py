"""A checkpoint's weights as whole tensors, by the names that they have in the model."""

from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlexp.checkpoints.folder import WEIGHTS, Checkpoint
from rlexp.checkpoints.source import SourceRecord, check_base
from rlexp.checkpoints.tensors import TensorSlice, read_parts, stored_blanks
from rlexp.modeling.four_bit import FourBitSpec
from rlexp.modeling.lora.adapter import AdapterSpec
from rlexp.modeling.stored import StoredWeights, TensorFiles


class SavedWeights:
    """The weights that a checkpoint holds: all of them, or else its adapter's factors."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder = checkpoint.path / WEIGHTS
        self._blanks = stored_blanks(self._folder)
        self.sizes = {name: blank.numel() for name, blank in self._blanks.items()}

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        values = {name: torch.empty_like(self._blanks[name], device="cpu") for name in names}
        read_parts(self._folder, {name: TensorSlice.whole(v) for name, v in values.items()})
        return values


class MergedWeights:
    """The base model's weights as the run computed with them, and its adapter added in."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        record: SourceRecord,
        base: Path,
        skeleton: Callable[[], PreTrainedModel],
    ) -> None:
        assert checkpoint.manifest.adapter is not None
        check_base(record, base)
        self.adapter = AdapterSpec.from_record(checkpoint.manifest.adapter)
        four_bit = checkpoint.manifest.four_bit
        self.four_bit = FourBitSpec.from_record(four_bit) if four_bit else FourBitSpec(frozenset())
        saved = SavedWeights(checkpoint)
        self._factors, self._files = saved.read(saved.sizes), TensorFiles(base)
        plain = {k: t for k, t in record.tensors.items() if t.names and not t.converted}
        self._keys = {tensor.names[0]: key for key, tensor in plain.items()}
        if any(tensor.converted for tensor in record.tensors.values()):
            self._converted = StoredWeights(base, skeleton())
        # Where the base stores only one of the embedding and the head, it serves as both.
        stored_end = next(self._keys[name] for name in record.ends if name in self._keys)
        for name in record.ends[:1] if checkpoint.manifest.tied else record.ends:
            self._keys.setdefault(name, stored_end)
        self.sizes = {name: self._files.blanks[key].numel() for name, key in self._keys.items()}
        if checkpoint.manifest.tied:
            self.sizes.pop(record.ends[1], None)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self.adapter.merged(name, self._base(name), self._factors) for name in names}

    def _base(self, name: str) -> Tensor:
        if name not in self._keys:
            return self.four_bit.values(name, self._converted.read(name))
        values = self._files.read(key := self._keys[name]).clone()  # Two keys may need it.
        return values if self._files.is_stored_in_nf4(key) else self.four_bit.values(name, values)
