"""Sizes far beyond real use. Past them is a typing mistake, which would fill the memory or hang."""

from rlexp.config.mix import sources_of
from rlexp.config.schema import Config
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
    _check(layout.ranks, MAX_RANKS, "trainer ranks (parallelism.world_size, or tp x cp x pp)")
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
