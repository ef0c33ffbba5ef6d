"""Parts of tensors, saved at their place in the true shape by torch.distributed.checkpoint.

Its safetensors storage is used because the default one unpickles its metadata.
"""

import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from queue import Queue
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from rlexp.errors import RunError
from rlexp.parallel.groups import Group
from rlexp.parallel.sharding import Box, part_of
from rlexp.process import heartbeat

_VALUES_PER_FILE = 2**24  # Each thread holds a whole file in memory, and then a copy of it.
_MOST_THREADS = 4


@dataclass(frozen=True)
class TensorSlice:
    values: Tensor
    box: Box
    shape: torch.Size  # of the whole tensor

    @classmethod
    def whole(cls, values: Tensor) -> "TensorSlice":
        return cls(values, tuple(map(range, values.shape)), values.shape)

    @cached_property
    def chunks(self) -> dict[torch.Size, Tensor]:
        """Views of its contiguous pieces by their offsets. A fused weight's part has several."""
        chunks = {}
        for runs in itertools.product(*map(_runs, self.box)):
            offsets = torch.Size(own[run.start] for own, run in zip(self.box, runs, strict=True))
            chunks[offsets] = part_of(self.values, runs)
        return chunks

    @property
    def places(self) -> list[dcp.ChunkStorageMetadata]:
        return [dcp.ChunkStorageMetadata(at, piece.shape) for at, piece in self.chunks.items()]


def _runs(indices: Sequence[int]) -> list[range]:
    """Returns the places of each run of consecutive indices."""
    jumps = (
        [] if isinstance(indices, range) else (np.flatnonzero(np.diff(indices) > 1) + 1).tolist()
    )
    return [range(*pair) for pair in itertools.pairwise([0, *jumps, len(indices)])]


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


class _OnThreads(dcp.FileSystemWriter):
    def _write_data(self, planner: dcp.SavePlanner, file_queue: Queue[Any]) -> Future[Any]:
        """Writes on several threads. torch's own would swallow their errors, and lose files."""
        write, count = super()._write_data, min(torch.get_num_threads(), _MOST_THREADS)
        with ThreadPoolExecutor(count) as pool:
            shares = list(pool.map(lambda _: write(planner, file_queue).wait(), range(count)))
        written = Future[Any]()
        written.set_result(list(itertools.chain(*shares)))
        return written


class _Writer(dcp.HuggingFaceStorageWriter, _OnThreads):
    """Bounds each file's size, and puts a tensor's pieces in different files, under one name."""

    def _split_by_storage_plan(
        self, storage_plan: dict[str, int] | None, items: list[dcp.WriteItem]
    ) -> dict[int, list[dcp.WriteItem]]:
        files, pieces, start = defaultdict[tuple[int, int], list[Any]](list), Counter[str](), 0
        for item in items:
            files[start // _VALUES_PER_FILE, pieces[item.index.fqn]].append(item)
            pieces[item.index.fqn] += 1
            start += item.tensor_data.chunk.sizes.numel() if item.tensor_data else 0
        return dict(enumerate(files.values(), 1))


class _Saving(dcp.DefaultSavePlanner):
    def __init__(self, parts: Mapping[str, TensorSlice]) -> None:
        super().__init__(flatten_state_dict=False)
        self._parts = parts

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for name, part in self._parts.items():
            for place in part.places:
                data = TensorWriteData(place, TensorProperties(part.values.dtype), part.shape)
                index = MetadataIndex(name, place.offsets)
                items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        heartbeat.beat()
        return self._parts[index.fqn].chunks[torch.Size(index.offset or ())].detach().contiguous()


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
            items += create_read_items_for_chunk_list(name, stored, part.places)
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        heartbeat.beat()
        return self._parts[index.fqn].chunks[torch.Size(index.offset or ())]


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Unwraps torch's CheckpointException, a BaseException that wraps even Ctrl-C."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns if there is no process group
            yield
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
