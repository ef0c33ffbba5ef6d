"""One rank: a plain class, which runs in this process or as a Ray actor."""

import ctypes
import gc
import platform
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rlexp.config.schema import BackendConfig, TrainConfig
from rlexp.generation.engine import Engine
from rlexp.modeling.base import LanguageModel
from rlexp.modeling.loading import ModelSpec, checkpoint_activations, load_model
from rlexp.modeling.source import silence_libraries
from rlexp.parallel.groups import Alone, Group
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
    device: str


class Worker:
    def __init__(self, spec: WorkerSpec, group: Group) -> None:
        silence_libraries()
        self._spec = spec
        model = load_model(spec.policy, group, torch.device(spec.device))
        if spec.train.activation_checkpointing:
            checkpoint_activations(model.module)
        self.trainer = Trainer(model, spec.train)
        self.engine = Engine(model, spec.backend, spec.train.micro_batch_tokens)
        self._reference: LanguageModel | None = None
        if reference := spec.reference:
            self._reference = load_model(
                reference, group if reference.sharded else Alone(), model.device
            )
        if spec.device == "cpu":
            _keep_freed_memory()
        else:  # cuDNN builds a plan for each new shape, and every decoding step has one
            torch.backends.cuda.enable_cudnn_sdp(False)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        return self.engine.generate(requests, sampling)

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


def _keep_freed_memory() -> None:
    """glibc unmaps each large tensor when it is freed, and the next one faults every page in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
