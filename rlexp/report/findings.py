"""A verdict, and the scores and groups of runs that verdicts rest on."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from rlexp.config.keys import has_trait
from rlexp.config.mix import benchmark_entry
from rlexp.config.schema import Trait
from rlexp.report.evaluations import scores_at
from rlexp.report.naming import meant_settings
from rlexp.report.runs import Run
from rlexp.report.statistics import Estimate, Scores, estimate
from rlexp.tracking.names import label
from rlexp.tracking.scores import split_metric

_Z = 1.96


class Result(StrEnum):
    FAIL = "fail"
    UNSURE = "cannot tell"
    WARN = "warning"
    PASS = "pass"
    NOTE = "note"


Finding = tuple[Result, str]


@dataclass(frozen=True)
class Verdict:
    result: Result
    text: str
    casts_doubt: bool = False  # Such a warning keeps the whole report from passing.
    at: tuple[Path, int] | None = None  # the run and step whose worst token it is about


def final_scores(run: Run, metric: str = "reward") -> Scores:
    """Returns the last held-out value, or else the mean over the last quarter of training."""
    if _ends_held_out(run, metric):
        return scores_at(run, metric, int(run.series(f"validation/{metric}").steps[-1]))
    recent = run.series(f"train/{metric}").recent()
    by_step = estimate([(1, [Scores(value) for value in recent.tolist()])])
    return Scores(by_step.value, by_step.margin / _Z if len(recent) > 1 else None)


def final_score(runs: Sequence[Run], metric: str = "reward") -> Estimate:
    """Averages the final scores of runs that are seeds of one experiment."""
    return estimate([(1, [final_scores(run, metric) for run in runs])])


def final_value(run: Run, metric: str) -> float:
    """Returns the final score alone, without reading any prompt's."""
    if _ends_held_out(run, metric):
        return float(run.series(f"validation/{metric}").values[-1])
    return final_scores(run, metric).value


def first_score(run: Run, metric: str = "reward") -> float:
    """Returns the starting score, from the series that `final_score` uses so that they compare."""
    if _ends_held_out(run, metric):
        return float(run.series(f"validation/{metric}").values[0])
    train = run.series(f"train/{metric}")
    return float(train.values[: max(len(train) // 4, 1)].mean())


def _ends_held_out(run: Run, metric: str) -> bool:
    held_out = run.series(f"validation/{metric}")
    return bool(held_out and (held_out.steps[-1] or not run.series(f"train/{metric}")))


def grouped(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups: dict[Hashable, list[Run]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return list(groups.values())


def intent(run: Run, *ignored: str) -> str:
    """Returns a key that is equal for runs that should learn the same, apart from the seed."""
    unstated = run.status.get("dtype"), sorted(run.fingerprints.items()), run.changes
    return meant_settings(run.config, *ignored) + repr(unstated)


def layout_of(run: Run) -> str:
    keys = (k for k in run.config if has_trait(k, Trait.LAYOUT) and k != "cluster.parallel_jobs")
    return repr([(key, run.config[key]) for key in sorted(keys)])


def seed_of(run: Run) -> int | None:
    return run.config.get("seed")


def yardstick(run: Run, metric: str) -> tuple[str, str | None, str | None, str | None]:
    """Returns the metric, the rows, the reward and the teacher that its values depend on."""
    section, name = split_metric(metric)
    rows, reward = (run.fingerprints.get(each) for each in ("held_out", "reward"))
    if section.startswith("benchmark/"):
        entry = benchmark_entry(run.config, section)
        reward, rows = entry.pop("reward"), repr(sorted(entry.items()))
    elif not _ends_held_out(run, metric):
        rows = f"trained on {run.fingerprints.get('train')}"
    is_of_sum = name == "reward" or (
        name.startswith("pass@") and not run.config.get("eval.pass_part")
    )
    teacher = run.config.get("algorithm.teacher") if name == "teacher_kl" else None
    return metric, rows, reward if is_of_sum else None, teacher


def fully_run(runs: Sequence[Run]) -> list[Run]:
    """Returns the finished runs, but for those of a setting whose other seeds were pruned.

    They were pruned because these did badly, so these are no fair sample of their setting.
    """
    pruned = [run.condition for run in runs if run.state == "pruned"]
    return [run for run in runs if run.state == "finished" and run.condition not in pruned]


def title(runs: Sequence[Run]) -> str:
    """Names a group of runs by the varied settings that they share."""
    if len(runs) == 1:
        return runs[0].name
    common = {k: v for k, v in runs[0].varied.items() if all(r.varied.get(k) == v for r in runs)}
    return label(common) or "all runs"
