"""What a run asks of the hardware."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Node:
    address: str
    cpus: int
    gpus: int
    id: str = ""  # Ray's; two nodes can have one address

    def __str__(self) -> str:
        return f"{self.address} ({self.id[:6]})" if self.id else self.address


@dataclass(frozen=True)
class GeneratorLayout:
    """The layout of a generator that has its own copy of the weights."""

    tp_size: int
    replicas: int
    colocated: bool

    @property
    def ranks(self) -> int:
        return self.tp_size * self.replicas


@dataclass(frozen=True)
class Placement:
    ranks: int  # the trainer's
    device: str
    cores: int  # that the ranks of a local run share
    timeout: float  # seconds
    together: int = 1  # this many consecutive trainer ranks must share a node
    generator: GeneratorLayout | None = None
    address: str | None = None  # of the Ray cluster to join
    wait: float = 0  # seconds for the cluster to grow
    offloads: bool = False
    logs: Path | None = None  # the folder for each rank's stderr
    sharers: int = 1  # jobs that share the cores of each node of a cluster
    # The devices that are reserved for reward models. At 0 they share the trainer's first.
    reward_devices: int | None = None
    overlaps: bool = False  # whether roles with devices of their own work at the same time

    @property
    def reward_ranks(self) -> int:
        return 0 if self.reward_devices is None else max(self.reward_devices, 1)

    @property
    def in_process(self) -> bool:
        """One rank alone runs in the driver, which spares Ray's start-up."""
        return self.processes == 1 and not (self.address or self.offloads)

    @property
    def processes(self) -> int:
        return self.ranks + (self.generator.ranks if self.generator else 0) + self.reward_ranks

    @property
    def blocks(self) -> list[int]:
        """The sizes of the sets of devices that must each be on one node, the trainer's first."""
        blocks = [self.together] * (self.ranks // self.together)
        if self.generator and not self.generator.colocated:
            blocks += [self.generator.tp_size] * self.generator.replicas
        return blocks + [1] * (self.reward_devices or 0)

    def describe_needs(self) -> str:
        unit = "GPU" if self.device == "cuda" else "CPU"
        total, scoring = sum(self.blocks), self.reward_devices or 0
        uses = {"train": self.ranks, "generate": total - self.ranks - scoring, "reward": scoring}
        *first, last = (f"{count} to {use}" for use, count in uses.items() if count)
        split = f" ({', '.join(first)} and {last})" if first else ""
        largest = max(self.blocks)
        together = f", up to {largest} of them on one node" if self.address and largest > 1 else ""
        return f"{total} {unit}{'s' * (total > 1)}{split}{together}"


def describe_nodes(nodes: list[Node]) -> str:
    return "".join(f"\n  {n}: {n.cpus} CPUs, {n.gpus} GPUs" for n in nodes)


def rank_room(placement: Placement, nodes: Sequence[Node]) -> list[int]:
    """Returns how many ranks each node of a cluster can hold."""
    return [min(n.cpus, n.gpus) if placement.device == "cuda" else n.cpus for n in nodes]


def fits(blocks: list[int], room: list[int]) -> bool:
    """Says whether each block of ranks finds one node with room for it."""
    for block in sorted(blocks, reverse=True):
        if not (fitting := [free for free in room if free >= block]):
            return False
        room[room.index(min(fitting))] -= block
    return True
