"""A rank's place in a layout: the groups that it belongs to."""

from dataclasses import dataclass
from functools import cache

import torch

from rlexp.config.schema import ParallelismConfig
from rlexp.parallel.groups import Group


@dataclass(frozen=True)
class Mesh:
    """A rank's process groups. Ranks are numbered with tp innermost, then cp, dp and pp.

    Expert-parallel ranks are neighbours among the data-parallel ones.
    """

    world: Group
    tp: Group
    cp: Group
    pp: Group
    fsdp: Group  # They use the same weights on different tokens, so they share them out.
    stage: Group  # dp x cp x tp
    device: torch.device
    offloads: bool
    # They hold the same FSDP shard. With no `shard_size` there is one, and `fsdp` is dp x cp.
    replicas: Group
    copy: Group  # fsdp x tp, which hold the stage's weights once
    ep: Group  # Of `fsdp`, they each hold other experts.
    expert_fsdp: Group  # Of `fsdp`, they hold the same ones.

    @classmethod
    def of(cls, world: Group, layout: ParallelismConfig, device: str = "cpu") -> "Mesh":
        sharing = layout.shard_size or layout.dp_size
        data = layout.dp_size // sharing, sharing // layout.ep_size, layout.ep_size
        sizes = layout.pp_size, *data, layout.cp_size, layout.tp_size
        grid = torch.arange(world.size, device="cpu").view(sizes)
        pp, replicas, others, ep, cp, tp = range(grid.ndim)
        split = cache(world.split)

        def along(*dims: int) -> Group:
            parts = grid.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))
            return split(tuple(map(tuple, parts.flatten(0, -2).tolist())))

        return cls(
            world,
            tp=along(tp),
            cp=along(cp),
            pp=along(pp),
            fsdp=along(others, ep, cp),
            stage=along(replicas, others, ep, cp, tp),
            device=torch.device(device),
            offloads=layout.cpu_offload,
            replicas=along(replicas),
            copy=along(others, ep, cp, tp),
            ep=along(ep),
            expert_fsdp=along(others, cp),
        )

    @property
    def data_rank(self) -> int:
        """This rank's place among the dp x cp ranks, each of which works on other tokens."""
        return self.stage.rank // self.tp.size

    @property
    def data_size(self) -> int:
        return self.stage.size // self.tp.size

    @property
    def dp_rank(self) -> int:
        return self.data_rank // self.cp.size

    @property
    def dp_size(self) -> int:
        return self.data_size // self.cp.size

    @property
    def is_last_stage(self) -> bool:
        return self.pp.rank == self.pp.size - 1

    @property
    def reports(self) -> bool:
        """Whether this is the one rank that reports its data-parallel replica's results."""
        return self.is_last_stage and self.tp.rank == 0 and self.cp.rank == 0
