"""The arithmetic of a parallel layout: world size = data x context x pipeline x tensor."""

from rlexp.config.schema import ParallelismConfig
from rlexp.errors import UsageError


def check_layout(layout: ParallelismConfig) -> None:
    replica = layout.ranks_per_replica
    if layout.ranks % replica:
        raise UsageError(
            f"parallelism.world_size={layout.ranks} is not a multiple of tp x cp x pp = "
            f"{layout.tp_size} x {layout.cp_size} x {layout.pp_size} = {replica} "
            f"({layout.ranks} = {layout.ranks // replica} x {replica} + {layout.ranks % replica})."
            + _suggestions(layout)
        )
    if layout.shard_size and layout.dp_size % layout.shard_size:
        divisors = (
            str(n) for n in range(1, min(layout.dp_size, 1024) + 1) if not layout.dp_size % n
        )
        raise UsageError(
            f"parallelism.shard_size={layout.shard_size} must divide the number of data-parallel "
            f"ranks, which is {layout.dp_size}. It can be {', '.join(divisors)}."
        )


def _suggestions(layout: ParallelismConfig) -> str:
    """Suggests the nearest world sizes that fit, and the nearest tp_size that fits this one."""
    replica, others = layout.ranks_per_replica, layout.cp_size * layout.pp_size
    below = layout.ranks // replica * replica
    lines = [f"parallelism.world_size={size}" for size in (below, below + replica) if size]
    fitting = [
        tp for tp in range(1, min(layout.ranks, 1024) + 1) if not layout.ranks % (tp * others)
    ]
    if fitting:
        lines.append(f"parallelism.tp_size={min(fitting, key=lambda tp: abs(tp - layout.tp_size))}")
    return "\nThe nearest layouts that work:" + "".join(f"\n  {line}" for line in lines)
