"""A rank's place in a layout: the groups that it belongs to."""

from dataclasses import dataclass
from functools import cache

import torch

from rlexp.config.schema import ParallelismConfig
from rlexp.parallel.groups import Group


@dataclass(frozen=True)
class Mesh:
    """A rank's process groups. Ranks are numbered with tp innermost, then cp, dp and pp."""

    world: Group
    tp: Group
    cp: Group
    pp: Group
    fsdp: Group  # dp x cp: they use the same weights on different tokens, so they share them out
    stage: Group  # dp x cp x tp
    device: torch.device
    offloads: bool

    @classmethod
    def of(cls, world: Group, layout: ParallelismConfig, device: str = "cpu") -> "Mesh":
        sizes = layout.pp_size, layout.dp_size, layout.cp_size, layout.tp_size
        grid = torch.arange(world.size, device="cpu").view(sizes)
        split = cache(world.split)

        def along(*dims: int) -> Group:
            parts = grid.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))
            return split(tuple(map(tuple, parts.flatten(0, -2).tolist())))

        groups = along(3), along(2), along(0), along(1, 2), along(1, 2, 3)
        return cls(world, *groups, torch.device(device), layout.cpu_offload)

    @property
    def dp_rank(self) -> int:
        return self.fsdp.rank // self.cp.size

    @property
    def dp_size(self) -> int:
        return self.fsdp.size // self.cp.size

    @property
    def is_last_stage(self) -> bool:
        return self.pp.rank == self.pp.size - 1

    @property
    def reports(self) -> bool:
        """Whether this is the one rank that reports its data-parallel replica's results."""
        return self.is_last_stage and self.tp.rank == 0 and self.cp.rank == 0
