"""Shares a machine or a Ray cluster among jobs that run side by side."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlexp.plan.hardware import fits, rank_room
from rlexp.plan.memory.checks import least_cpu_bytes, machine_bytes, scorer_bytes
from rlexp.plan.planner import Plan
from rlexp.runtime.placement import Node, Placement

_AUTO_HEADROOM = 2  # A job's least memory leaves out activations, so auto allows for twice that.
_QUEUE_SECONDS = 1e6


@dataclass(frozen=True)
class Demand:
    placement: Placement
    host_bytes: int = 0  # the least that its ranks need of this machine's memory

    @classmethod
    def of(cls, plan: Plan) -> "Demand":
        model, trains = plan.policy, plan.config.train.steps > 0
        by_muon = plan.config.train.optimizer == "muon"
        needed = least_cpu_bytes(
            model.source.config, model.spec, plan.placement, trains=trains, by_muon=by_muon
        )
        return cls(plan.placement, needed and needed + scorer_bytes(plan))


@dataclass(frozen=True)
class Allotment:
    """What one running job has for itself."""

    demand: Demand
    placement: Placement
    gpus: Sequence[str] = ()

    @property
    def environment(self) -> dict[str, str]:
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(self.placement.cores))
        return threads | ({"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {})


class Allocator:
    def __init__(self, nodes: Sequence[Node], wanted: int | str, demands: Sequence[Demand]) -> None:
        """`wanted` is `cluster.parallel_jobs`, and `demands` are those of the jobs to be run."""
        self._nodes, self._is_auto = nodes, wanted == "auto"
        self._cores, self._memory = len(os.sched_getaffinity(0)), machine_bytes()
        most = len(demands) if isinstance(wanted, str) else min(wanted, len(demands))
        smallest = sorted(demands, key=lambda each: (sum(each.placement.blocks), each.host_bytes))
        self.at_a_time = next(
            (n for n in range(1, most) if not self._hold(smallest[: n + 1])), most
        )
        self.threads = min(max(1, self._cores // self.at_a_time), demands[0].placement.cores)

    def share(self, demand: Demand, taken: Sequence[Allotment]) -> Allotment | None:
        """Returns a share beside those that are taken, or None if the job must wait."""
        together = [*(each.demand for each in taken), demand]
        if taken and not (len(together) <= self.at_a_time and self._hold(together)):
            return None
        placement = replace(demand.placement, cores=self.threads)
        if placement.address:
            # Ray may pack the jobs otherwise than we reckon, and then this one waits its turn.
            wait = _QUEUE_SECONDS if taken else placement.wait
            sharers = math.ceil(self.at_a_time / len(self._nodes))
            return Allotment(demand, replace(placement, wait=wait, sharers=sharers))
        if placement.device != "cuda":
            return Allotment(demand, placement)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else map(str, range(self._nodes[0].gpus))
        free = [gpu for gpu in gpus if not any(gpu in each.gpus for each in taken)]
        return Allotment(demand, placement, free[: sum(placement.blocks)])

    def _hold(self, demands: Sequence[Demand]) -> bool:
        placements = [demand.placement for demand in demands]
        blocks = [block for placement in placements for block in placement.blocks]
        if placements[0].address:
            grows = placements[0].wait and not self._is_auto
            return bool(grows) or fits(blocks, rank_room(placements[0], self._nodes))
        gpus = sum(sum(each.blocks) for each in placements if each.device == "cuda")
        memory = sum(demand.host_bytes for demand in demands)
        if self._is_auto and (sum(blocks) > self._cores or _AUTO_HEADROOM * memory > self._memory):
            return False
        return gpus <= self._nodes[0].gpus and memory <= self._memory
