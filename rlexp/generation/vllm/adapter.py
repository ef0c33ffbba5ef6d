"""Hands a LoRA adapter to vLLM's own kernels, and checks that they hold every factor."""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm import LLM
from vllm.lora.request import LoRARequest

from rlexp.errors import UsageError, first_line
from rlexp.generation.vllm.limits import lora_slot_rank
from rlexp.generation.weight_sync.buckets import checksum, placed_checksum
from rlexp.generation.weight_sync.receiver import refuse_if_any
from rlexp.modeling.lora.adapter import AdapterSpec, LoraLayer, block_of, factors_of
from rlexp.modeling.lora.peft_folder import write_adapter
from rlexp.parallel.groups import Group

# One of vLLM's buffers: its layer, "a" or "b", and its place among those that the layer fuses.
Slot = tuple[str, str, int]


class VllmAdapter:
    def __init__(self, adapter: AdapterSpec, dtype: torch.dtype, group: Group) -> None:
        self._adapter, self._dtype, self._group = adapter, dtype, group
        self._rank = max(layer.rank for layer in adapter.layers.values())
        self.request: LoRARequest | None = None  # what each prompt must ask for

    @property
    def engine_options(self) -> dict[str, Any]:
        return {
            "enable_lora": True,
            "max_loras": 1,
            "max_lora_rank": lora_slot_rank(self._rank),
            # Only with this does vLLM read PEFT's joined experts for every family.
            "enable_mixed_moe_lora_format": self._adapter.on_parameters,
        }

    def replace(self, llm: LLM, factors: Mapping[str, Tensor]) -> None:
        """Loads new factors, under a new id and name, since vLLM caches by both."""
        number = self.request.lora_int_id + 1 if self.request else 1
        with tempfile.TemporaryDirectory() as folder:  # vLLM's public way in is a PEFT folder.
            tensors = self.write(Path(folder), factors)
            self.request = LoRARequest(f"update {number}", number, folder, is_3d_lora_weight=True)
            try:
                llm.llm_engine.add_lora(self.request)
            except ValueError as error:
                raise UsageError(
                    f"vLLM does not take this adapter ({first_line(error)}). Choose other "
                    "adapter.targets, or set backend.merge_adapter=true."
                ) from None
        self.check(llm.apply_model(checksums)[0], tensors)

    def write(self, folder: Path, factors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Writes the factors as vLLM is to read them, and returns those."""
        plain = {
            name: LoraLayer(self._rank, self._rank, on_parameter=layer.on_parameter)
            for name, layer in self._adapter.layers.items()
        }
        tensors = self._uniform(factors)
        write_adapter(folder, AdapterSpec(plain, self._adapter.targets), tensors, "")
        return tensors

    def check(self, held: dict[Slot, tuple[int, int]], tensors: Mapping[str, Tensor]) -> None:
        """Stops the run unless vLLM's buffers hold every factor. It drops some without a word."""
        found = _by_block(self._group.all_gather_object(held))
        lacking = [
            n for n, t in tensors.items() if int(checksum(t)) % 2**32 not in found[block_of(n)]
        ]
        refuse_if_any(lacking, "vLLM's LoRA kernels do not hold")

    def _uniform(self, factors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Pads all layers to one rank, and folds the scale into B, so that vLLM changes no bit."""
        tensors = {}
        for name, layer in self._adapter.layers.items():
            (a, b), extra = factors_of(name), self._rank - layer.rank
            tensors[a] = F.pad(factors[a], (0, 0, 0, extra))
            tensors[b] = F.pad(factors[b] * layer.scale, (0, extra))
        return {name: tensor.to("cpu", self._dtype) for name, tensor in tensors.items()}


def checksums(model: nn.Module) -> dict[Slot, tuple[int, int]]:
    found = {}
    for name, module in model.named_modules():
        matrices = ("w13_", "w2_") if hasattr(module, "w2_lora_a_stacked") else ("",)  # of experts
        for matrix, factor in itertools.product(matrices, "ab"):
            buffers = vars(module).get(f"{matrix}lora_{factor}_stacked")
            for index, buffer in enumerate(buffers if isinstance(buffers, tuple | list) else ()):
                sums = int(checksum(buffer)), int(placed_checksum(buffer))
                found[f"{name}.{matrix}", factor, index] = sums
    return found


def _by_block(ranks: list[dict[Slot, tuple[int, int]]]) -> defaultdict[int | None, set[int]]:
    """Returns the checksums that a whole factor may have, for each transformer block.

    vLLM renames and fuses layers, so a factor is looked for in each buffer of its block, and in the
    buffers of one layer together. Ranks that hold the same part count once.
    """
    found, fused = defaultdict[int | None, set[int]](set), defaultdict[tuple[str, str], int](int)
    for slot in ranks[0]:
        total = sum(plain for plain, _ in {rank[slot] for rank in ranks})
        found[block_of(slot[0])].add(total % 2**32)
        fused[slot[:2]] += total
    for (name, _), total in fused.items():
        found[block_of(name)].add(total % 2**32)
    return found
