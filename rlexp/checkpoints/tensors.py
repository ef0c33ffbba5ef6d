"""Parts of tensors, saved at their place in the true shape by torch.distributed.checkpoint.

Its safetensors storage is used because the default one unpickles its metadata.
"""

import itertools
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from rlexp.errors import RunError
from rlexp.parallel.groups import Group
from rlexp.parallel.sharding import Box
from rlexp.process import heartbeat

_VALUES_PER_FILE = 2**25  # The writer holds a whole file in memory, and then a copy of it.


@dataclass(frozen=True)
class TensorSlice:
    values: Tensor
    box: Box
    shape: torch.Size  # of the whole tensor

    @classmethod
    def whole(cls, values: Tensor) -> "TensorSlice":
        return cls(values, tuple(map(range, values.shape)), values.shape)

    @property
    def chunk(self) -> dcp.ChunkStorageMetadata:
        return dcp.ChunkStorageMetadata(torch.Size(r.start for r in self.box), self.values.shape)


def write_parts(
    folder: Path, parts: Mapping[str, TensorSlice], world: Group, *, flush: bool = True
) -> list[Path]:
    """Saves this rank's parts of the tensors, and returns the files that it wrote.

    Every rank must call it, and all ranks' parts together must cover each tensor once.
    """
    writer = _Writer(str(folder), save_distributed=True)
    writer.sync_files = flush
    with _plain_errors():
        dcp.save({}, storage_writer=writer, planner=_Saving(parts), no_dist=world.size == 1)
    return sorted(folder.glob(f"shard-{world.rank + 1:05}-*"))


def read_parts(folder: Path, parts: Mapping[str, TensorSlice]) -> None:
    """Loads the parts, however the tensors were sharded when saved. It needs no other rank."""
    reader = dcp.HuggingFaceStorageReader(str(folder))
    with _plain_errors():
        dcp.load({}, storage_reader=reader, planner=_Loading(parts), no_dist=True)


def stored_blanks(folder: Path) -> dict[str, Tensor]:
    """Returns a meta tensor with the unsharded shape and the dtype of each saved tensor."""
    stored = dcp.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    return {
        name: torch.empty(each.size, dtype=each.properties.dtype, device="meta")
        for name, each in stored.items()
        if isinstance(each, dcp.TensorStorageMetadata)
    }


class _Writer(dcp.HuggingFaceStorageWriter):
    """Bounds each file's size. The stock writer uses one tensor-to-file map for all ranks."""

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        plans = super().prepare_global_plan(plans)
        for plan in plans:
            sizes = (
                item.tensor_data.chunk.sizes.numel() for item in plan.items if item.tensor_data
            )
            starts = itertools.accumulate(sizes, initial=0)
            plan.storage_data["fqn_to_index_mapping"] = {
                item.index.fqn: 1 + start // _VALUES_PER_FILE
                for item, start in zip(plan.items, starts, strict=False)
            }
        return plans


class _Saving(dcp.DefaultSavePlanner):
    def __init__(self, parts: Mapping[str, TensorSlice]) -> None:
        super().__init__(flatten_state_dict=False)
        self._parts = parts

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for name, part in self._parts.items():
            data = TensorWriteData(part.chunk, TensorProperties(part.values.dtype), part.shape)
            index = MetadataIndex(name, part.chunk.offsets)
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        heartbeat.beat()
        return self._parts[index.fqn].values.detach().contiguous()


class _Loading(dcp.DefaultLoadPlanner):
    def __init__(self, parts: Mapping[str, TensorSlice]) -> None:
        super().__init__(flatten_state_dict=False)
        self._parts = parts

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for name, part in self._parts.items():
            stored = self.metadata.state_dict_metadata.get(name)
            if not isinstance(stored, dcp.TensorStorageMetadata) or stored.size != part.shape:
                raise RunError(f"The checkpoint has no {name} of shape {tuple(part.shape)}.")
            items += create_read_items_for_chunk_list(name, stored, [part.chunk])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        heartbeat.beat()
        return self._parts[index.fqn].values


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Unwraps torch's CheckpointException, a BaseException that wraps even Ctrl-C."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns if there is no process group
            yield
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
