"""One rank of a generator that has its own copy of the weights, and how each update is checked."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from rlexp.config.schema import BackendConfig, ParallelismConfig
from rlexp.errors import RunError
from rlexp.files.pictures import Picture
from rlexp.generation.engine import Engine
from rlexp.generation.session import Session, SessionHost
from rlexp.generation.weight_sync.buckets import BucketEntry, bucket_bytes, unpack
from rlexp.generation.weight_sync.links import Broadcast, Handle
from rlexp.generation.weight_sync.update import WeightSink
from rlexp.kernels.nf4 import ABSMAX
from rlexp.modeling.loading import ModelSpec, skeleton, wrap
from rlexp.modeling.lora.adapter import factors_in
from rlexp.modeling.source import silence_libraries
from rlexp.modeling.vision.features import EncodedPicture
from rlexp.parallel.groups import Group
from rlexp.parallel.mesh import Mesh
from rlexp.parallel.parallelize import catalogue_of
from rlexp.parallel.rendezvous import Rendezvous
from rlexp.types import Sampling

NamedTensors = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class GeneratorSpec:
    model: ModelSpec
    backend: BackendConfig
    device: str
    prefill_tokens: int
    max_length: int  # of a prompt with its completion
    stops_on_text: bool = False
    counts_kept: bool = False  # whether vLLM is to say how many tokens top-k and top-p left
    on_demand: bool = False  # whether replicas take work as they free up, or by a fixed split


class Receiver(SessionHost):
    """A generator rank. It reads no weights from disk: all arrive as checked updates."""

    weight_sink: WeightSink  # set once the ranks of both sides have started

    def __init__(self, spec: GeneratorSpec) -> None:
        silence_libraries()
        self.spec, self.device = spec, torch.device(spec.device)
        self.skeleton = skeleton(spec.model)
        packed = spec.model.four_bit.packed(self.skeleton) if spec.model.four_bit else []
        self._names = [*catalogue_of(self.skeleton), *(name + ABSMAX for name in packed)]
        self._needed = self._names
        self._arrived: set[str] = set()
        self._shared: Tensor | None = None

    @property
    def keeps_base(self) -> bool:
        """Whether it holds a frozen base apart from an adapter, so that it needs the base once."""
        return self.spec.model.adapter is not None

    def connect(self, rendezvous: Rendezvous, rank: int) -> None:
        self._broadcast = Broadcast(rendezvous, rank, self.device)

    def start_update(self, handle: Handle | None, with_base: bool) -> None:
        self._needed = self._names if with_base else factors_in(self._names)
        self._with_base = with_base
        self._arrived, self._shared = set(), handle() if handle else None
        self._open()

    def receive(self, entries: Sequence[BucketEntry]) -> None:
        bucket = self._shared
        if bucket is None:
            blank = torch.empty(bucket_bytes(entries), dtype=torch.uint8, device=self.device)
            bucket = self._broadcast(blank)
        names = {entry.name for entry in entries}
        refuse_if_any(names.difference(self._needed), "the generator has no place for")
        self._load(unpack(bucket, entries))
        self._arrived |= names
        if bucket.is_cuda:
            torch.cuda.synchronize()  # before the trainer fills the bucket again

    def finish_update(self, version: int) -> None:
        self._shared = None
        self._check_arrived(self._needed)
        self._close(version)

    def _check_arrived(self, names: Iterable[str]) -> None:
        refuse_if_any(set(names) - self._arrived, "the generator never received")

    @abstractmethod
    def sleep(self) -> None:
        """Gives the device's memory to the trainer, and forgets the weights."""

    @abstractmethod
    def wake(self) -> None:
        """Reclaims the rest of its device memory, after a weight update."""

    @abstractmethod
    def _open(self) -> None: ...

    @abstractmethod
    def _load(self, tensors: NamedTensors) -> None: ...

    @abstractmethod
    def _close(self, version: int) -> None: ...


class TorchGenerator(Receiver):
    """The built-in engine, on a layout of its own."""

    def __init__(self, spec: GeneratorSpec, group: Group) -> None:
        super().__init__(spec)
        mesh = Mesh.of(group, ParallelismConfig.of(tp=group.size), spec.device)
        model = wrap(self.skeleton, mesh, spec.model)
        self._engine = Engine(model, spec.backend, spec.prefill_tokens, spec.model.tokenizer)
        self._sharding = model.sharding
        self._weights = self._sharding.weights()
        self._version = -1

    def session(self, sampling: Sampling) -> AbstractContextManager[Session]:
        return self._engine.session(sampling, self._version)

    def encode(self, pictures: Sequence[Picture]) -> list[EncodedPicture]:
        return self._engine.model.encode(pictures)

    def sleep(self) -> None:
        self._engine.model.graphs = None
        for weight in self._weights.values():
            weight.untyped_storage().resize_(0)
        torch.cuda.empty_cache()

    def wake(self) -> None:
        """Does nothing, since the KV cache is allocated anew for each batch."""

    def _open(self) -> None:
        for weight in self._weights.values():
            if not weight.untyped_storage().nbytes():
                weight.untyped_storage().resize_(weight.nbytes)

    def _load(self, tensors: NamedTensors) -> None:
        for name, whole in tensors:
            self._weights[name].copy_(self._sharding.shards[name].held_part(whole))

    def _close(self, version: int) -> None:
        self._version = version


def refuse_if_any(names: Collection[str], fault: str) -> None:
    if names:
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise RunError(f"In a weight update, {fault} {', '.join(sorted(names)[:5])}{more}.")
