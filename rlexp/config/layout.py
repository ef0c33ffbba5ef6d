"""The arithmetic of a parallel layout: world size = data x context x pipeline x tensor."""

from dataclasses import replace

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
    if layout.ranks != layout.tp_size:
        raise UsageError(
            f"This layout is dp x cp x pp x tp = {layout.dp_size} x {layout.cp_size} x "
            f"{layout.pp_size} x {layout.tp_size}, and rlexp has only tensor parallelism."
            + _suggestions(layout)
        )


def _suggestions(layout: ParallelismConfig) -> str:
    sizes = dict.fromkeys((layout.tp_size, layout.ranks))
    lines = [_overrides(layout, ParallelismConfig(size, 1, 1, size)) for size in sizes]
    return "\nThe nearest layouts that work:" + "".join(f"\n  {line}" for line in lines)


def _overrides(given: ParallelismConfig, other: ParallelismConfig) -> str:
    before = vars(replace(given, world_size=given.world_size or other.ranks))
    changed = {key: size for key, size in vars(other).items() if size != before[key]}
    return " ".join(f"parallelism.{key}={size}" for key, size in changed.items())
