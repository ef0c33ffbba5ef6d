"""What is checked, in parts that can each run alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.gpu_check import agreement, costs
from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.recorded import HASHES
from rlexp.doctor.check import Check


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[Bench], Sequence[Check]]
    needs: str = ""  # modules to import, and "cuda", with spaces between


_LAYOUTS = {
    "tp 2": "parallelism=tp2",
    "dp 2": "parallelism=fsdp",
    "cp 2": "parallelism=cp2",
    "pp 2": "parallelism=pp2",
}
_COPIES = "parallelism.world_size=4 parallelism.shard_size=2"
_TP, _DP, _PP = (_LAYOUTS[name] for name in ("tp 2", "dp 2", "pp 2"))
_APART, _GRAPHS = "backend.colocated=false", "backend.cuda_graphs=true"
_STALE, _IN_TURN = "train.staleness=2", "backend.colocated=true"
_COLOCATED = f"{_DP} backend.tp_size=2"  # With another layout, it has weights of its own.
_BFLOAT16, _EXACT, _LORA = "model.dtype=bfloat16", "numerics=exact", "adapter=lora"
_VLLM = "backend=vllm backend.memory_fraction=0.2 cluster.timeout=400"  # It compiles at first.
_NF4, _MUON = f"{_LORA} model.quantize=nf4", "train.optimizer=muon"
_SHAPES = "dataset=shapes"
_TOWER = f"{_SHAPES} model.freeze_vision=false"
_EP = "parallelism=ep2"
_CUTS = "sampling.top_k=100 sampling.top_p=0.9"
# A random model seldom ends its turn, so a 7 does.
_EPISODES = (
    "environment.dialogue=benchmarks.workloads:ThreeTurns sampling.max_new_tokens=128 "
    "sampling.stop=['7']"
)


def _same(name: str, layout: str, both: str = "", needs: str = "", shape: str = "tiny") -> Case:
    return Case(name, partial(agreement.as_one_rank, layout=layout, both=both, shape=shape), needs)


def _agrees(name: str, settings: str, needs: str = "", shape: str = "tiny") -> Case:
    return Case(name, partial(agreement.generator_agrees, settings=settings, shape=shape), needs)


def _near_float32(name: str, layout: str, shape: str = "tiny") -> Case:
    return Case(f"{name}, in bfloat16", partial(agreement.near_float32, layout=layout, shape=shape))


def _identical(name: str, layout: str, shape: str = "tiny") -> Case:
    return Case(name, partial(agreement.bit_identical, layout=layout, shape=shape))


def _resumes(name: str, first: str, second: str, both: str = "") -> Case:
    return Case(name, partial(agreement.resumes, first=first, second=second, both=both))


PARTS = {
    "layouts": [
        Case("one rank against the CPU", agreement.as_on_the_cpu, "cuda"),
        *(_same(name, layout) for name, layout in _LAYOUTS.items()),
    ],
    "combined": [
        _same("dp 2 x tp 2", "parallelism.world_size=4 parallelism.tp_size=2"),
        _same("dp 4, shard_size 2", _COPIES),
        _same("dp 2, offloaded", f"{_DP} parallelism.cpu_offload=true", needs="cuda"),
    ],
    "bfloat16": [
        _agrees("one rank, with a reference", f"{_BFLOAT16} {_CUTS} algorithm.kl_coef=0.1"),
        *(_agrees(name, f"{_BFLOAT16} {layout}") for name, layout in _LAYOUTS.items()),
    ],
    "gradients": [
        *(_near_float32(name, layout) for name, layout in {"one rank": "", **_LAYOUTS}.items()),
        _near_float32("experts at dp 2", _DP, "tiny experts"),
    ],
    "experts": [
        _same("ep 2", _EP, shape="tiny experts"),
        _same("ep 2 x tp 2, LoRA", f"{_EP} parallelism.tp_size=2", _LORA, shape="tiny experts"),
        _agrees("replay in bfloat16", f"{_BFLOAT16} {_EP}", shape="tiny experts"),
        _agrees("graphs in bfloat16", f"{_BFLOAT16} {_GRAPHS}", "cuda", "tiny experts"),
    ],
    "recurrent": [
        *(_same(name, _LAYOUTS[name], shape="tiny hybrid") for name in ("tp 2", "cp 2")),
        _agrees("episodes in bfloat16", f"{_EPISODES} {_BFLOAT16}", shape="tiny hybrid"),
    ],
    "pictures": [
        *(_same(name, _LAYOUTS[name], _TOWER, shape="tiny pictures") for name in ("tp 2", "pp 2")),
        _same("dp 2, frozen tower", _DP, _SHAPES, shape="tiny pictures"),
        _same("offloaded", "parallelism.cpu_offload=true", _TOWER, "cuda", "tiny pictures"),
        _agrees("cp 2 in bfloat16", f"{_TOWER} {_BFLOAT16} parallelism=cp2", shape="tiny pictures"),
        _agrees("graphs, LoRA", f"{_TOWER} {_GRAPHS} {_LORA}", "cuda", "tiny pictures"),
    ],
    "generators": [
        _same("apart", f"{_PP} {_APART}"),
        _same("colocated", _COLOCATED),
        Case(
            "colocated, expandable segments, optimizer offloaded",
            partial(
                agreement.with_expandable_segments,
                layout=f"{_COLOCATED} backend.offload_optimizer=true",
            ),
            "cuda",
        ),
    ],
    "graphs": [
        *(
            _same(name, f"{_GRAPHS} {layout}", needs="cuda")
            for name, layout in {"one rank": "", "tp 2": _TP, "dp 2": _DP, "pp 2": _PP}.items()
        ),
        _agrees("episodes, LoRA, bfloat16", f"{_GRAPHS} {_EPISODES} {_LORA} {_BFLOAT16}", "cuda"),
        Case("exact", partial(agreement.bit_identical, layout=_GRAPHS), "cuda"),
    ],
    "checkpoints": [
        _resumes("tp 2 to one rank", _TP, "parallelism.tp_size=1"),
        _resumes("one rank to dp 2", "", "parallelism.world_size=2"),
    ],
    "exact": [
        *(Case(f"the recorded hash, {n}", partial(agreement.as_recorded, dtype=n)) for n in HASHES),
        _identical("tp 2", _TP),
        _identical("hybrid, cp 2", _LAYOUTS["cp 2"], "tiny hybrid"),
        _identical("experts, ep 2", _EP, "tiny experts"),
        _identical("pp 2", _PP),
        _identical("dp 4, shard_size 2", _COPIES),
        _resumes("tp 2 resumed on one rank", _TP, "parallelism.tp_size=1", _EXACT),
    ],
    "lora": [
        _same("tp 2", _TP, _LORA),
        _same("dp 2", _DP, _LORA),
        _agrees("dp 2 in bfloat16", f"{_LORA} {_BFLOAT16} {_DP}"),
    ],
    "nf4": [
        Case("against the CPU", partial(agreement.as_on_the_cpu, both=_NF4), "cuda bitsandbytes"),
        *(_same(name, _LAYOUTS[name], _NF4, "bitsandbytes") for name in ("tp 2", "dp 2")),
        _agrees("dp 2 in bfloat16", f"{_NF4} {_BFLOAT16} {_DP}", "bitsandbytes"),
        _agrees("graphs in bfloat16", f"{_NF4} {_BFLOAT16} {_GRAPHS}", "cuda bitsandbytes"),
    ],
    "muon": [
        Case("against the CPU", partial(agreement.as_on_the_cpu, both=_MUON), "cuda"),
        _same("tp 2", _TP, _MUON),
        _same("dp 2, offloaded", f"{_DP} parallelism.cpu_offload=true", _MUON, "cuda"),
    ],
    "episodes": [
        _same("tp 2", _TP, _EPISODES),
        _agrees("in bfloat16", f"{_EPISODES} {_BFLOAT16}"),
        Case(
            "exact, pp 2",
            partial(agreement.bit_identical, layout=_PP, both=f"{_EXACT} {_EPISODES}"),
        ),
    ],
    "staleness": [
        _same("overlapped", _APART, _STALE),
        Case(
            "exact, overlapped with dp 2",
            partial(agreement.bit_identical, layout=f"{_APART} {_DP}", both=f"{_EXACT} {_STALE}"),
        ),
        _resumes("exact, resumed in turn", f"{_APART} {_DP}", _IN_TURN, f"{_EXACT} {_STALE}"),
    ],
    "memory": [
        Case(
            f"{case}, adapter={adapter}",
            partial(costs.peak_is_as_planned, case=case, adapter=adapter),
        )
        for case in ("SFT, 2,000 tokens", "GRPO, 1,000 + 64 tokens")
        for adapter in ("none", "lora")
    ],
    "speed": [
        Case(name, partial(costs.faster_than_trl, workload=workload), "trl")
        for name, workload in (("GRPO", "short"), ("GRPO with LoRA", "short_lora"))
    ],
    "vllm": [
        _agrees("colocated", _VLLM, "vllm"),
        _agrees("apart, with top-k and top-p", f"{_VLLM} {_APART} {_CUTS}", "vllm"),
        _agrees("overlapped", f"{_VLLM} {_APART} {_STALE}", "vllm"),
        _agrees("episodes", f"{_VLLM} {_EPISODES}", "vllm"),
        _agrees("experts, with replay", f"{_VLLM} {_BFLOAT16}", "vllm", "tiny experts"),
        _agrees("pictures", f"{_VLLM} {_TOWER}", "vllm", "tiny pictures"),
        # At this rate, an adapter that never arrived would be far outside the limit.
        _agrees("LoRA in bfloat16", f"{_VLLM} {_LORA} {_BFLOAT16} train.lr=2e-2", "vllm"),
    ],
}
