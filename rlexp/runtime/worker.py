"""One trainer rank: a plain class, which runs in the driver's process or in a Ray actor."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlexp.batching.micro_batches import Batching
from rlexp.config.schema import BackendConfig, ParallelismConfig, TrainConfig
from rlexp.files.pictures import Picture
from rlexp.generation.engine import Engine
from rlexp.generation.session import Session, SessionHost
from rlexp.generation.weight_sync.update import Sender, WeightSource
from rlexp.modeling.base import LanguageModel
from rlexp.modeling.loading import ModelSpec, checkpoint_activations, compile_blocks, load_model
from rlexp.modeling.source import silence_libraries
from rlexp.modeling.tying import Tying
from rlexp.modeling.vision.features import EncodedPicture
from rlexp.parallel.groups import Group
from rlexp.parallel.mesh import Mesh
from rlexp.runtime.memory import release_memory, tune_process
from rlexp.runtime.worker_group import Replicas
from rlexp.training.loss import Loss
from rlexp.training.shares import Share, ShareResult
from rlexp.training.state import WeightCopies
from rlexp.training.trainer import Trainer, forward_backward
from rlexp.types import Sampling


@dataclass(frozen=True)
class WorkerSpec:
    policy: ModelSpec
    reference: ModelSpec | None
    train: TrainConfig
    backend: BackendConfig
    parallelism: ParallelismConfig
    device: str


def load_trainer(spec: ModelSpec, config: TrainConfig, mesh: Mesh) -> tuple[Trainer, Tying]:
    model, tying = load_model(spec, mesh)
    if config.activation_checkpointing:
        checkpoint_activations(model.module)
    if config.compile:
        compile_blocks(model.module)
        model.is_compiled = True
    return Trainer(model, config), tying


class TrainerWorker(SessionHost):
    """Holds a rank's part of the policy and of the reference, and generates from the policy."""

    weight_source: WeightSource  # set where the generator has ranks of its own

    def __init__(self, spec: WorkerSpec, group: Group) -> None:
        silence_libraries()
        self.spec = spec
        mesh = Mesh.of(group, spec.parallelism, spec.device)
        self.trainer, self._tying = load_trainer(spec.policy, spec.train, mesh)
        self.copies = WeightCopies(self.trainer)
        self.engine = Engine(
            self.trainer.model, spec.backend, spec.train.most_pass_tokens, spec.policy.tokenizer
        )
        self._reference: LanguageModel | None = None
        self._starting_adapter: dict[str, Tensor] | None = None
        if spec.policy.adapter and spec.reference == spec.policy:  # The two share the frozen base.
            self._reference, self._starting_adapter = (
                self.trainer.model,
                self.trainer.copy_weights(),
            )
        elif reference := spec.reference:
            if not reference.sharded:
                mesh = Mesh.of(group, spec.parallelism.data_only(), spec.device)
            self._reference, _ = load_model(replace(reference, frozen=True), mesh)
        tune_process(spec.device)

    def tying(self) -> Tying:
        return self._tying

    @property
    def reference(self) -> LanguageModel:
        assert self._reference is not None, "The run has no reference, or has released it."
        return self._reference

    def score(self, share: Share, loss: Loss) -> ShareResult:
        """Has the reference score this replica's share of a batch."""
        with self._as_reference():
            return forward_backward(self.reference, share, loss)

    @property
    def trains_tower(self) -> bool:
        return bool((tower := self.trainer.model.tower) and tower.learns)

    def encode(self, pictures: Sequence[Picture]) -> list[EncodedPicture]:
        return self.trainer.model.encode(pictures)

    def encode_as_reference(self, pictures: Sequence[Picture]) -> list[EncodedPicture]:
        with self._as_reference():
            return self.reference.encode(pictures)

    def _as_reference(self) -> AbstractContextManager[None]:
        start = self._starting_adapter
        return nullcontext() if start is None else self.trainer.with_weights(start)

    def describe(self, model: LanguageModel) -> tuple[Batching, Replicas]:
        """Tells the driver how to split batches for one of this rank's models."""
        batching = model.batching(self.spec.train.micro_batch_tokens)
        return batching, Replicas.for_training(model.mesh)

    def session(self, sampling: Sampling) -> AbstractContextManager[Session]:
        return self.engine.session(sampling, self.trainer.progress.updates)

    def start_sender(self, dtype: str, limit: int) -> None:
        self.sender = Sender(self.trainer.model.sharding, getattr(torch, dtype), limit)

    def send_weights(self) -> None:
        if self.spec.backend.offload_optimizer:
            self.trainer.park_optimizer()
        self.weight_source.send(self.trainer.progress.updates)

    def release_reference(self) -> None:
        self._reference = self._starting_adapter = None
        release_memory()
