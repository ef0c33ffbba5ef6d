"""A run's held-out scores, by which it keeps its best checkpoints and decides to stop early."""

import itertools
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlexp.config.keys import has_trait
from rlexp.config.schema import Trait
from rlexp.errors import UsageError, did_you_mean
from rlexp.files.json_lines import whole_lines
from rlexp.tracking.folder import METRICS
from rlexp.tracking.stretches import Stretch, in_effect, read_stretches
from rlexp.tracking.upgrade import by_dotted_key

RANKED = ("reward", "accuracy", "teacher_kl", "loss")  # A run's usual score is the first it has.
_SECTION = re.compile(r"(?:source|benchmark)/[^/]+/")
_LOWER_IS_BETTER = re.compile(
    r"(?:\w+_)?(?:loss|kl)|truncation_rate|mean_gen_tokens_per_sample|tool_errors|unscored"
    r"|reward_fallbacks"
)


def split_metric(metric: str) -> tuple[str, str]:
    """Parts a held-out metric into any `benchmark/NAME/` or `source/NAME/`, and the rest."""
    section = match[0] if (match := _SECTION.match(metric)) else ""
    return section, metric.removeprefix(section)


def sign_of(metric: str) -> int:
    """Returns 1 if more of a metric is better, and -1 if less is."""
    return -1 if _LOWER_IS_BETTER.fullmatch(split_metric(metric)[1]) else 1


def held_out_names(metrics: Iterable[str]) -> list[str]:
    names = (name.partition("validation/") for name in metrics)
    return [name for before, mark, name in names if mark and not before]


def chosen_metric(settings: Mapping[str, Any]) -> str | None:
    """Returns `eval.metric` of settings by dotted key, without any `validation/`."""
    return (settings.get("eval.metric") or "").removeprefix("validation/") or None


def check_metric(key: str, metric: str, logged: Collection[str]) -> None:
    if metric.removeprefix("validation/") not in logged:
        useful = [name for name in logged if not name.endswith(("_stderr", "_low", "_high"))]
        raise UsageError(
            f"{key}{metric} is no held-out metric here.{did_you_mean(metric, useful)} They are: "
            f"{', '.join(useful) or 'none'}."
        )


def _yardstick(config: dict[str, Any], fingerprints: Mapping[str, str]) -> list[object]:
    """Returns what must be equal for two held-out scores of one run to compare."""
    settings = by_dotted_key(config)
    cuts: tuple[str, ...] = (
        ("sampling.top_p", "sampling.top_k") if settings.get("eval.temperature") else ()
    )
    if (chosen_metric(settings) or "").startswith("benchmark/"):
        cuts += ("eval.benchmarks",)
    code = map(fingerprints.get, ("held_out", "reward", "environment"))
    return [{k: v for k, v in settings.items() if k in cuts or has_trait(k, Trait.SCORING)}, *code]


def comparable_from(stretches: Sequence[Stretch]) -> list[int]:
    """Returns the first step of each period within which the held-out scores compare."""
    return [0] + [
        later.first_step - later.evaluates_first
        for earlier, later in itertools.pairwise(stretches)
        if not is_measured_alike(earlier, later.config, later.fingerprints)
    ]


def is_measured_alike(
    earlier: Stretch, config: dict[str, Any], fingerprints: Mapping[str, str]
) -> bool:
    known = fingerprints if earlier.fingerprints else {}  # The first release recorded none.
    return _yardstick(earlier.config, earlier.fingerprints) == _yardstick(config, known)


@dataclass(frozen=True)
class HeldOutScores:
    """Scores that compare with each other."""

    metric: str
    by_step: dict[int, float]  # in the order of the steps; NaN where a score was not finite

    @classmethod
    def read(cls, run: Path, last_step: float = math.inf) -> "HeldOutScores":
        """Returns the scores since the run's reward, held-out rows or limits last changed."""
        return cls.by_period(run, last_step)[-1]

    @classmethod
    def by_period(cls, run: Path, last_step: float = math.inf) -> list["HeldOutScores"]:
        lines = (line for line in whole_lines(run / METRICS) if b'"validation/' in line)
        rows = [row for row in map(json.loads, lines) if row["step"] <= last_step]
        stretches = in_effect(read_stretches(run), last_step)
        usual = next((m for m in RANKED if any(f"validation/{m}" in r for r in rows)), "reward")
        metric = (
            chosen_metric(by_dotted_key(stretches[-1].config)) if stretches else None
        ) or usual
        values = {row["step"]: row.get(f"validation/{metric}") for row in rows}
        starts = comparable_from(stretches)
        return [
            cls(metric, {s: math.nan if v is None else v for s, v in values.items() if a <= s < b})
            for a, b in itertools.pairwise([*starts, math.inf])
        ]

    @property
    def ranking(self) -> list[int]:
        """The steps with a finite score, from best to worst. A tie goes to the earlier step."""
        finite = (step for step, score in self.by_step.items() if math.isfinite(score))
        return sorted(finite, key=lambda step: -sign_of(self.metric) * self.by_step[step])

    def should_stop_early(self, patience: int | None) -> bool:
        """Says whether the last `patience` evaluations all failed to beat an earlier one."""
        best = next(iter(self.ranking), 0)
        return patience is not None and sum(step > best for step in self.by_step) >= patience

    def describe(self, step: int) -> str:
        return f"held-out {self.metric} {self.by_step[step]:.3f} at step {step}"
