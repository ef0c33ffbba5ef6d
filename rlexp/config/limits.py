"""The sizes that a run may have: its layout must divide, and none may be far beyond real use.

Past these limits is a typing mistake, which would fill the memory or hang.
"""

from rlexp.config.mix import sources_of
from rlexp.config.schema import Config, ParallelismConfig
from rlexp.errors import UsageError

MAX_SAMPLES = 2**20  # in one step or one evaluation
MAX_RANKS = 2**16
MAX_UPDATES_PER_ROLLOUT = 10_000
MAX_JOBS = 4096
MAX_GENERATED_ROWS = 10_000_000


def check_limits(config: Config) -> None:
    needs, layout, backend = config.algorithm.needs, config.parallelism, config.backend
    samples = config.train.batch_size * max(needs.group_size, 1) * needs.batches_per_step
    factors = "train.batch_size"
    if needs.generator:
        factors += " x algorithm.group_size x algorithm.max_rollouts"
    _check(samples, MAX_SAMPLES, f"samples in a step ({factors})")
    _check(layout.ranks, MAX_RANKS, "trainer ranks (parallelism.world_size, or tp x cp x pp x ep)")
    generators = (backend.replicas or 1) * (backend.tp_size or 1)
    _check(generators, MAX_RANKS, "generator ranks (backend.replicas x backend.tp_size)")
    passes = getattr(config.algorithm, "updates_per_rollout", 1)
    _check(passes, MAX_UPDATES_PER_ROLLOUT, "passes over a batch (algorithm.updates_per_rollout)")
    for source in sources_of(config.dataset):
        if isinstance(rows := (source.dataset.task_args or {}).get("size"), int):
            _check(rows, MAX_GENERATED_ROWS, "generated rows (dataset.task_args.size)")
    check_evaluation_size(config, 1)


def check_evaluation_size(config: Config, rows: int) -> None:
    if config.algorithm.needs.generator:
        what = "samples in an evaluation (eval.samples x the held-out rows; see dataset.eval_size)"
        _check(rows * config.eval.samples, MAX_SAMPLES, what)


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise UsageError(f"That makes {count:,} {what}, and the limit is {limit:,}.")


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
    if (sharing := layout.shard_size or layout.dp_size) % layout.ep_size:
        key = "shard_size" if layout.shard_size else "world_size"
        wanted = layout.ep_size * (1 if layout.shard_size else replica)
        raise UsageError(
            f"parallelism.ep_size={layout.ep_size} must divide the {sharing} data-parallel ranks "
            f"that share out the weights. Make parallelism.{key} a multiple of {wanted}."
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
