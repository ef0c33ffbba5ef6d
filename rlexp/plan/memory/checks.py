"""Refuses a run that surely cannot fit this machine, and warns of one that may not."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import torch
from transformers import PreTrainedConfig

from rlexp.errors import UsageError
from rlexp.modeling.loading import ModelSpec, skeleton, with_codes
from rlexp.plan.memory.estimate import GIB, Estimator, Hardware, MemoryEstimate
from rlexp.plan.memory.lengths import Lengths
from rlexp.runtime.placement import Placement

if TYPE_CHECKING:
    from rlexp.plan.planner import Plan

_PROCESS_BYTES = 300 * 2**20  # A rank needs at least this for Python, Ray and torch.
_BEYOND_DOUBT = 1.5  # times the memory, which is well past the estimate's measured error


def estimate_run(plan: Plan, *, sampled: int | None = None) -> MemoryEstimate:
    """Estimates a run on its own rows. `sampled` stands in for the completions' length."""
    lengths = Lengths.of(plan.config, plan.dataset, sampled=sampled)
    estimator = Estimator(
        plan.policy.source.config,
        local_hardware(plan.placement),
        plan.other_model.source.config if plan.other_model else None,
        plan.reward_models.values(),
    )
    return estimator.estimate(plan.config, plan.policy.spec, plan.placement, lengths)


def check_room(plan: Plan, estimate: MemoryEstimate) -> list[str]:
    """Refuses a training run that cannot fit even if its completions are short. Returns notes."""
    policy, hardware = plan.policy, local_hardware(plan.placement)
    by_muon = plan.config.train.optimizer == "muon"
    check_memory(policy.source.config, policy.spec, plan.placement, trains=True, by_muon=by_muon)
    if not (likely := estimate.shortfalls(hardware, usable=1)):
        return []
    room = f"--gpu-memory {hardware.gpu / GIB:.0f}" if hardware.gpu else "cluster.device=cpu"
    room += f" --host-memory {(hardware.host or 0) / GIB:.0f}"
    advice = f"For settings that fit, give the same ones to: rlexp plan {room}"
    least = estimate_run(plan, sampled=1)
    state = max(holding.state for holding in least.holdings)
    if least.shortfalls(hardware, usable=_BEYOND_DOUBT) or (hardware.gpu and state > hardware.gpu):
        raise UsageError(f"This run cannot fit: {' and '.join(likely)}. {advice}")
    return [f"This run may not fit: by estimate, {' and '.join(likely)}. {advice}"]


def local_hardware(placement: Placement) -> Hardware:
    """Returns this machine's memory. That of a cluster's nodes is not known."""
    if placement.address:
        return Hardware()
    if placement.device == "cpu" or not torch.cuda.is_available():
        return Hardware(host=machine_bytes())
    gpus = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    return Hardware(max(gpu.total_memory for gpu in gpus), machine_bytes(), len(gpus))


def least_cpu_bytes(
    model: PreTrainedConfig,
    spec: ModelSpec,
    placement: Placement,
    *,
    trains: bool,
    by_muon: bool = False,
) -> int:
    """Returns the least memory of a job's ranks, if they run on this machine's CPU, and else 0."""
    if placement.device != "cpu" or placement.address:
        return 0
    copies = 4 - by_muon if trains else 1  # with gradients, and AdamW's two moments or Muon's one
    weights = with_codes(skeleton(spec, model), spec).parameters()
    state = sum(each.nbytes * (copies if each.requires_grad else 1) for each in weights)
    return placement.processes * _PROCESS_BYTES + state


def scorer_bytes(plan: Plan) -> int:
    """Counts the reward models, and a reference or teacher that is another model."""
    parameters = sum(model.parameters for model in plan.reward_models.values())
    total = plan.placement.reward_ranks * parameters * plan.policy.spec.torch_dtype.itemsize
    if other := plan.other_model:
        module = with_codes(skeleton(other.spec, other.source.config), other.spec)
        total += sum(each.nbytes for each in module.parameters())
    return total


def check_memory(
    model: PreTrainedConfig,
    spec: ModelSpec,
    placement: Placement,
    *,
    trains: bool,
    scorers: int = 0,
    by_muon: bool = False,
) -> None:
    """Refuses CPU ranks that cannot fit. An evaluation and the doctor need only the weights.

    `scorers` are the bytes of the other models that are loaded beside this one.
    """
    own = least_cpu_bytes(model, spec, placement, trains=trains, by_muon=by_muon)
    ranks = placement.processes
    if own and (needed := own + scorers) > (memory := machine_bytes()):
        models = "this model and those that score it" if scorers else "this model"
        raise UsageError(
            f"{ranks:,} CPU rank{'s' * (ranks > 1)} of {models} would need at least "
            f"{needed / 2**30:,.1f} GiB, and this machine has {memory / 2**30:,.1f} GiB. Use fewer "
            "ranks (parallelism.world_size, backend.replicas), a smaller model, or cluster.address."
        )


def machine_bytes() -> int:
    """Counts swap, and heeds a container's limit."""
    limit = Path("/sys/fs/cgroup/memory.max")
    capped = [int(text)] if limit.exists() and (text := limit.read_text().strip()).isdigit() else []
    return min([psutil.virtual_memory().total, *capped]) + psutil.swap_memory().total
