"""A rank's memory: how it is allocated and given back, and what to say when it runs out."""

import ctypes
import gc
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rlexp.errors import RunError, first_line

_SHARE_OUT = "raise parallelism.world_size or parallelism.tp_size"
_ADVICE = {
    "generate": "Lower backend.cache_tokens, backend.max_sequences or sampling.max_new_tokens.",
    "reward": "Lower train.micro_batch_tokens, or set dataset.reward_devices to at least 1.",
    "encode": "Have the processor make pictures smaller, with model.processor_kwargs.",
    "load": f"For the trainer, {_SHARE_OUT}; for a generator, backend.tp_size.",
}
TRAINING_ADVICE = (
    "Lower train.micro_batch_tokens (to 512, say) or train.max_length, "
    f"set train.activation_checkpointing=true, or {_SHARE_OUT}. "
    "With vLLM on the same GPUs, lower backend.memory_fraction."
)


@contextmanager
def explained_exhaustion(activity: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (exhausted or re.search("can't allocate memory|out of memory", str(error))):
            raise
        advice = _ADVICE.get(activity, TRAINING_ADVICE)
        raise RunError(f"Out of memory in `{activity}`. {advice}\n{first_line(error)}") from None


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
