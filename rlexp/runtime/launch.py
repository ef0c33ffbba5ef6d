"""Starts a run's ranks as Ray actors in one placement group."""

import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rlexp import console
from rlexp.errors import UsageError
from rlexp.parallel.rendezvous import Rendezvous
from rlexp.runtime.environment import drivers_variables
from rlexp.runtime.host import Host
from rlexp.runtime.placement import Node, Placement, describe_nodes, fits, rank_room
from rlexp.runtime.ray_group import POLLS, Rank, RankLog, RayWorkerGroup
from rlexp.runtime.ray_session import Pulse, free_resources, joined_ray, local_ray, ray_nodes

_SCHEDULING_SECONDS = 20  # for a cluster that has the room to say so
_WHOLE_NODE_SECONDS = 5


@dataclass(frozen=True)
class Team:
    """A run's ranks on Ray, and the endpoint at which they rendezvous."""

    trainer: RayWorkerGroup[Any]
    generator: RayWorkerGroup[Any]  # replica after replica; none if the trainer generates
    endpoint: str | tuple[str, int]
    reward: RayWorkerGroup[Any] | None = None  # for reward models

    def check_shared(self, folder: Path) -> None:
        """Refuses a folder that some ranks cannot see.

        Each trainer rank writes its own part of a checkpoint.
        """
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".shared_") as token:
            ranks = self.trainer.ranks
            seen = self.trainer.finish(
                {r.actor.sees.remote(Path(token.name)): r.name for r in ranks}
            )
        if apart := {str(rank.node) for rank, sees in zip(ranks, seen, strict=True) if not sees}:
            raise UsageError(
                f"{folder} is not shared with the node {', '.join(sorted(apart))}, so checkpoints "
                "would be incomplete. Put hydra.run.dir on a shared disk, or set "
                "checkpoint.every=0."
            )


@dataclass(frozen=True)
class _Slot:
    strategy: Any  # Ray's way to name a bundle
    node: Node


@contextmanager
def launch(placement: Placement) -> Iterator[Team]:
    """Yields ranks that have joined their process groups, and host no worker yet."""
    if placement.address:
        with joined_ray(placement.address) as ray:
            yield _assemble(ray, placement, None)
    else:
        devices = sum(placement.blocks)
        with local_ray(devices, devices * (placement.device == "cuda")) as (ray, scratch):
            yield _assemble(ray, placement, str(scratch / "store"))


def _assemble(ray: Any, placement: Placement, file: str | None) -> Team:
    slots, layout = _reserve(ray, placement), placement.generator
    reward_start = len(slots) - (placement.reward_devices or 0)
    own_slots, shares = slots[placement.ranks : reward_start], bool(layout and layout.colocated)
    start = partial(_start, ray, placement, slots)
    trainer, gpus = start("trainer", slots[: placement.ranks])
    count = layout.ranks if layout else 0
    if shares:
        generator, _ = start("generator", slots[:count], gpus[:count])
    else:
        generator, _ = start("generator", own_slots)
    if placement.reward_devices == 0:
        reward, _ = start("reward", slots[:1], gpus[:1])
        for rank in (*trainer.ranks[:1], *generator.ranks[:shares]):
            rank.actor.share_device.remote()
    else:
        reward, _ = start("reward", slots[reward_start:])
    pulse, everyone = Pulse(), [*trainer.ranks, *generator.ranks, *reward.ranks]
    for rank in everyone:
        rank.actor.report_progress.remote(pulse, placement.timeout / POLLS)
    trainer, generator, reward = (
        replace(each, pulse=pulse) for each in (trainer, generator, reward)
    )

    first = trainer.ranks[0]
    address = first.node.address
    # On one machine a file serves, and opens no port.
    endpoint = file or (address, ray.get(first.actor.serve_store.remote(address)))
    team = with_logs(
        Team(trainer, generator, endpoint, reward if reward.size else None), placement.logs
    )
    groups, size = {"trainer": trainer}, layout.tp_size if layout else 1
    groups |= {f"generator {i // size}": generator[i : i + size] for i in range(0, count, size)}
    groups |= {f"reward {i}": reward[i : i + 1] for i in range(reward.size)}
    joining = {}
    for label, group in groups.items():
        rendezvous = Rendezvous(endpoint, label, group.names, placement.timeout)
        for index, rank in enumerate(group.ranks):
            joining[rank.actor.join.remote(rendezvous, index, placement.device)] = rank.name
    team.trainer.finish(joining)
    return team


def _reserve(ray: Any, placement: Placement) -> list[_Slot]:
    """Reserves one slot for each device: the trainer's, the generator's, the reward models'."""
    # Ray's packing is no promise, and may give part of the trainer's node to the generator.
    whole, nodes = replace(placement, together=placement.ranks), ray_nodes(ray)
    if whole != placement and len(nodes) > 1 and fits(whole.blocks, rank_room(whole, nodes)):
        if slots := _try_to_reserve(ray, whole, _WHOLE_NODE_SECONDS):
            return slots
        console.warn(
            "No node has room for the whole trainer now, so it may be spread over several."
        )
    if slots := _try_to_reserve(ray, placement, placement.wait + _SCHEDULING_SECONDS):
        return slots
    raise UsageError(
        f"This run needs {placement.describe_needs()}, and they did not come free. The cluster "
        f"has {free_resources(ray)} free, of:{describe_nodes(ray_nodes(ray))}\n"
        "cluster.wait=SECONDS waits for other jobs to end, or for an autoscaler."
    )


def _try_to_reserve(ray: Any, placement: Placement, seconds: float) -> list[_Slot]:
    cuda, blocks = placement.device == "cuda", placement.blocks
    group = ray.util.placement_group([{"CPU": n, "GPU": n * cuda} for n in blocks], "PACK")
    if not group.wait(seconds):
        ray.util.remove_placement_group(group)
        return []
    nodes = {node.id: node for node in ray_nodes(ray)}
    homes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    trainers = placement.ranks // placement.together
    rewards = len(blocks) - (placement.reward_devices or 0)
    order = sorted(range(len(blocks)), key=lambda b: (b >= trainers, b >= rewards, homes[b]))
    in_bundle = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
    return [_Slot(in_bundle(group, b), nodes[homes[b]]) for b in order for _ in range(blocks[b])]


def _start(
    ray: Any,
    placement: Placement,
    all_slots: Sequence[_Slot],
    role: str,
    slots: Sequence[_Slot],
    gpus: Sequence[str] = (),
) -> tuple[RayWorkerGroup[Any], list[str]]:
    """Starts a role's ranks. Given `gpus`, they share devices that others have reserved."""
    own = int(not gpus)
    remote = ray.remote(num_cpus=own, num_gpus=own * (placement.device == "cuda"))(Host)
    # Roles that take turns may each use all cores. More busy threads than cores make OpenMP's
    # spinning waits many times slower.
    neighbours = Counter(slot.node for slot in (all_slots if placement.overlaps else slots))
    ranks, settling = [], {}
    for index, (slot, gpu) in enumerate(itertools.zip_longest(slots, gpus)):
        actor = remote.options(scheduling_strategy=slot.strategy).remote()
        ranks.append(Rank(f"{role} rank {index}", actor, slot.node))
        cores = slot.node.cpus // placement.sharers if placement.address else placement.cores
        threads = max(1, cores // neighbours[slot.node])
        call = actor.settle.remote(slot.node.address, threads, drivers_variables(), gpu)
        settling[call] = ranks[-1].name
    workers = RayWorkerGroup[Any](ray, ranks, placement.timeout)
    return workers, workers.finish(settling)


def with_logs(team: Team, folder: Path | None) -> Team:
    """Has each rank write its stderr to a file in the folder."""
    if folder is None:
        return team
    ranks = [
        *team.trainer.ranks,
        *team.generator.ranks,
        *(team.reward.ranks if team.reward else ()),
    ]
    logs = {r.name: RankLog.open(folder / f"{r.name.replace(' ', '_')}.log") for r in ranks}
    calls = {r.actor.keep_stderr.remote(logs[r.name].file): r.name for r in ranks}
    if not all(kept := team.trainer.finish(calls)):
        console.warn(f"Some nodes cannot see {folder}, so their ranks' stderr is in Ray's logs.")
    logs = {name: log for (name, log), is_kept in zip(logs.items(), kept, strict=True) if is_kept}
    trainer, generator = (replace(each, logs=logs) for each in (team.trainer, team.generator))
    return Team(trainer, generator, team.endpoint, team.reward and replace(team.reward, logs=logs))
