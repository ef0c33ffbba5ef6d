"""A generator with workers of its own, as the driver sees it. No weight passes through here."""

import importlib
import os
from collections.abc import Sequence
from functools import partial

from rlexp.errors import UsageError, first_line
from rlexp.generation.engine import share_requests
from rlexp.generation.receiver import GeneratorSpec, Receiver, TorchGenerator
from rlexp.parallel.groups import Group
from rlexp.parallel.meeting import Meeting
from rlexp.runtime.actors import Calls
from rlexp.runtime.launch import Team
from rlexp.runtime.memory import tune_process
from rlexp.runtime.placement import GeneratorLayout
from rlexp.types import Completion, Request, Sampling

_VLLM_DEFAULTS = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TRITON_F32_DEFAULT": "ieee",  # or its float32 attention on a GPU has 10 bits
    # These reach into the other ranks' GPUs, and a rank sees only its own.
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}


class Generators:
    def __init__(self, team: Team, layout: GeneratorLayout, spec: GeneratorSpec) -> None:
        self._trainer, self._ranks, self._layout = team.trainer, team.generator, layout
        self._venue = team.venue
        self._awake = True
        self.version: int | None = None  # of the weights that it holds
        self._ranks.host(partial(build_generator, spec))
        # The built-in generator keeps float32 weights, as the trainer does.
        dtype = spec.model.dtype if spec.backend.name == "vllm" else "float32"
        self._trainer.call("start_sender", dtype, spec.backend.bucket_mb * 2**20)

    def connect(self) -> None:
        if self._layout.colocated:
            self.sleep()
            return
        sender, count = self._trainer[:1], self._layout.ranks
        members = sender.names + self._ranks.names
        meeting = Meeting(self._venue, "weight update", members, sender.timeout)
        joining = self._ranks.start_each("connect", [(meeting, 1 + i) for i in range(count)])
        sender.finish(joining | sender.start("sender.connect", meeting))

    def update(self, version: int) -> None:
        """Colocated, generator rank i reads each bucket where trainer rank i gathered it."""
        trainer, ranks, shared = self._trainer, self._ranks, self._layout.colocated
        readers = [(shared and i < self._layout.ranks,) for i in range(len(trainer.ranks))]
        counts, handles = zip(*trainer.call_each("sender.start_update", readers), strict=True)
        ranks.call_each(
            "start_update", [(handles[i] if shared else None,) for i in range(self._layout.ranks)]
        )
        for index in range(counts[0]):
            entries = trainer.call("sender.fill", index)
            sending = {} if shared else trainer[:1].start("sender.send", entries)
            ranks.finish(ranks.start("receive", entries) | sending)
        ranks.call("finish_update", version)
        trainer.call("sender.finish_update")
        ranks.call("wake")  # only now is the bucket's memory free
        self.version, self._awake = version, True

    def sleep(self) -> None:
        if self._layout.colocated and self._awake:
            self._ranks.call("sleep")
            self.version, self._awake = None, False

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        size, calls = self._layout.tp_size, Calls()
        shares = share_requests(requests, sampling, self._layout.replicas)
        for replica, share in enumerate(shares):
            ranks = self._ranks[replica * size : (replica + 1) * size]
            calls |= ranks.start("generate", [requests[index] for index in share], sampling)
        answers = self._ranks.finish(calls)[::size]
        done = {
            index: group
            for share, groups in zip(shares, answers, strict=True)
            for index, group in zip(share, groups, strict=True)
        }
        return [done[index] for index in range(len(requests))]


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
        module = importlib.import_module("rlexp.generation.vllm_generator")
    except ImportError as error:
        raise UsageError(
            f"A generator rank cannot import vLLM ({first_line(error)}). On every node, in a clone "
            "of rlexp: pip install '.[vllm]'"
        ) from None
    return module.VllmGenerator(spec, group)
