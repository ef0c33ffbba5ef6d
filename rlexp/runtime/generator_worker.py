"""Builds one rank of a generator that has its own copy of the weights."""

import importlib
import os

from rlexp.errors import UsageError, first_line
from rlexp.generation.weight_sync.receiver import GeneratorSpec, Receiver, TorchGenerator
from rlexp.parallel.groups import Group
from rlexp.runtime.memory import tune_process

_VLLM_DEFAULTS = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TRITON_F32_DEFAULT": "ieee",  # or its float32 attention on a GPU has 10 bits
    # These reach into the other ranks' GPUs, and a rank sees only its own.
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}


def build_generator(spec: GeneratorSpec, group: Group) -> Receiver:
    tune_process(spec.device)
    if spec.backend.name == "torch":
        return TorchGenerator(spec, group)
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    for name, value in _VLLM_DEFAULTS.items():
        os.environ.setdefault(name, value)
    chosen = getattr(spec.backend, "engine_args", None) or {}
    if spec.device == "cpu" and chosen.get("enforce_eager", True):
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # or its sampler needs a C++ compiler
    try:
        module = importlib.import_module("rlexp.generation.vllm.generator")
    except ImportError as error:
        raise UsageError(
            f"A generator rank cannot import vLLM ({first_line(error)}). On every node, in a clone "
            "of rlexp: pip install '.[vllm]'"
        ) from None
    return module.VllmGenerator(spec, group)
