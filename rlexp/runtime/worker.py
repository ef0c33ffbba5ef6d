"""One trainer rank: a plain class, which runs in this process or as a Ray actor."""

import ctypes
import gc
import platform
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from rlexp.config.schema import BackendConfig, ParallelismConfig, TrainConfig
from rlexp.generation.engine import Engine
from rlexp.generation.sender import Sender
from rlexp.modeling.base import LanguageModel
from rlexp.modeling.loading import ModelSpec, checkpoint_activations, load_model
from rlexp.modeling.source import silence_libraries
from rlexp.parallel.groups import Group
from rlexp.parallel.mesh import Mesh
from rlexp.training.trainer import Trainer, score
from rlexp.types import (
    Completion,
    Distribution,
    Example,
    Logprobs,
    Objective,
    Outcome,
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


class Worker:
    def __init__(self, spec: WorkerSpec, group: Group) -> None:
        silence_libraries()
        self._spec = spec
        mesh = Mesh.of(group, spec.parallelism, spec.device)
        model, self._tying = load_model(spec.policy, mesh)
        if spec.train.activation_checkpointing:
            checkpoint_activations(model.module)
        self.trainer = Trainer(model, spec.train)
        self.engine = Engine(model, spec.backend, spec.train.micro_batch_tokens)
        self._reference: LanguageModel | None = None
        if reference := spec.reference:
            if not reference.sharded:
                data_only = replace(spec.parallelism, tp_size=1, cp_size=1, pp_size=1)
                mesh = Mesh.of(group, replace(data_only, world_size=group.size), spec.device)
            self._reference, _ = load_model(reference, mesh)
        tune_process(spec.device)

    def describe(self) -> tuple[bool, list[str]]:
        """Whether the head is tied, and what loading found that the user should know."""
        return self._tying.tied, self._tying.notes

    def version(self) -> int:
        return self.trainer.updates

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

    def release_reference(self) -> None:
        self._reference = None
        release_memory()


def release_memory() -> None:
    gc.collect()  # hooks and wrapped forward passes put models in reference cycles
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def tune_process(device: str) -> None:
    if device == "cuda":  # cuDNN builds a plan for each new shape, and every decoding step has one
        torch.backends.cuda.enable_cudnn_sdp(False)
    elif platform.libc_ver()[0] == "glibc":
        # glibc unmaps each large tensor when it is freed, and the next one faults every page in.
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
