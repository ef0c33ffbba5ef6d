"""A run's held-out scores, by which it keeps its best checkpoints and decides to stop early."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from rlexp.json_lines import whole_lines
from rlexp.tracking.folder import METRICS

# A run is ranked by the first of these that it has. The sign says which way is better.
RANKED = {"reward": 1, "accuracy": 1, "teacher_kl": -1, "loss": -1}


@dataclass(frozen=True)
class HeldOutScores:
    metric: str
    by_step: dict[int, float]  # in the order of the steps; NaN where a score was not finite

    @classmethod
    def read(cls, run: Path, last_step: float = math.inf) -> "HeldOutScores":
        lines = (line for line in whole_lines(run / METRICS) if b'"validation/' in line)
        rows = [row for row in map(json.loads, lines) if row["step"] <= last_step]
        metric = next((m for m in RANKED if any(f"validation/{m}" in r for r in rows)), "reward")
        values = {row["step"]: row.get(f"validation/{metric}") for row in rows}
        return cls(metric, {step: math.nan if v is None else v for step, v in values.items()})

    @property
    def ranking(self) -> list[int]:
        """The steps with a finite score, from best to worst. A tie goes to the earlier step."""
        finite = (step for step, score in self.by_step.items() if math.isfinite(score))
        return sorted(finite, key=lambda step: -RANKED[self.metric] * self.by_step[step])

    def exhaust(self, patience: int | None) -> bool:
        """Says whether the last `patience` evaluations all failed to beat an earlier one."""
        best = next(iter(self.ranking), 0)
        return patience is not None and sum(step > best for step in self.by_step) >= patience

    def describe(self, step: int) -> str:
        return f"held-out {self.metric} {self.by_step[step]:.3f} at step {step}"
