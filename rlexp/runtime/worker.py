"""One trainer rank: a plain class, which runs in this process or as a Ray actor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from rlexp.checkpoints.folder import Checkpoint
from rlexp.config.schema import BackendConfig, ParallelismConfig, TrainConfig
from rlexp.generation.engine import Engine
from rlexp.generation.sender import Sender
from rlexp.modeling.base import LanguageModel
from rlexp.modeling.loading import ModelSpec, checkpoint_activations, compile_blocks, load_model
from rlexp.modeling.source import silence_libraries
from rlexp.modeling.tying import Tying
from rlexp.parallel.groups import Group
from rlexp.parallel.mesh import Mesh
from rlexp.runtime.memory import release_memory, tune_process
from rlexp.training.state import restore_state, save_state
from rlexp.training.trainer import Trainer, score
from rlexp.types import (
    Completion,
    Distribution,
    Example,
    Logprobs,
    Objective,
    Outcome,
    Progress,
    Request,
    Sampling,
)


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
    return Trainer(model, config), tying


class Worker:
    def __init__(self, spec: WorkerSpec, group: Group) -> None:
        silence_libraries()
        self._spec = spec
        mesh = Mesh.of(group, spec.parallelism, spec.device)
        self.trainer, self._tying = load_trainer(spec.policy, spec.train, mesh)
        self.engine = Engine(self.trainer.model, spec.backend, spec.train.micro_batch_tokens)
        self._reference: LanguageModel | None = None
        if reference := spec.reference:
            if not reference.sharded:
                data_only = replace(spec.parallelism, tp_size=1, cp_size=1, pp_size=1)
                mesh = Mesh.of(group, replace(data_only, world_size=group.size), spec.device)
            self._reference, _ = load_model(reference, mesh)
        tune_process(spec.device)

    def tying(self) -> Tying:
        return self._tying

    def version(self) -> int:
        return self.trainer.progress.updates

    def digest(self) -> str:
        return self.trainer.model.sharding.digest()

    def start_sender(self, dtype: str, limit: int) -> None:
        self.sender = Sender(self.trainer.model.sharding, getattr(torch, dtype), limit)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        return self.engine.generate(requests, sampling, self.version())

    def train(self, examples: Sequence[Example], objective: Objective, lr: float) -> Outcome:
        return self.trainer.step(examples, objective, lr)

    def measure(self, examples: Sequence[Example], objective: Objective) -> Outcome:
        return self.trainer.measure(examples, objective)

    def score_reference(
        self, examples: Sequence[Example], distribution: Distribution
    ) -> list[Logprobs]:
        assert self._reference is not None
        return score(self._reference, examples, distribution, self._spec.train.micro_batch_tokens)

    def save(self, folder: Path) -> tuple[dict[str, str], Progress]:
        return save_state(self.trainer, folder), self.trainer.progress

    def restore(self, checkpoint: Checkpoint) -> None:
        restore_state(self.trainer, checkpoint, optimizer=self._spec.train.steps > 0)

    def release_reference(self) -> None:
        self._reference = None
        release_memory()
