"""Small exact runs at staleness 2, and what must be the same however one of them went."""

from tests.commands import DIGITS, read_lines, read_samples, small, status

STALE = "train.staleness=2", "numerics=exact", "train.steps=6", "train.batch_size=3"
STALE += "algorithm.group_size=4", "sampling.max_new_tokens=8", "dataset.eval_size=4"
STALE += "eval.every=4", "logger.samples_per_step=null", "checkpoint.keep=null"
# The rewards in tests/fixtures that these add to the name differ only in how they fail or dawdle.
SLOW, FAILING, PAUSING = (f"{DIGITS}_{x}" for x in ("after_a_while", "unless_down", "then_pause"))


def stale(folder, *overrides):
    chosen = {each.partition("=")[0] for each in overrides}
    return small(folder, *(e for e in STALE if e.partition("=")[0] not in chosen), *overrides)


def evidence(run):
    metrics = [
        {k: v for k, v in step.items() if not k.startswith(("timing/", "train/reward/", "valid"))}
        | {"held out": step.get("validation/reward")}
        for step in read_lines(run / "metrics.jsonl")
    ]
    logs = ("samples", "batches", "worst_samples")
    return status(run)["weights"], metrics, [read_samples(run / f"{name}.jsonl") for name in logs]
