"""All that is known about some runs."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rlexp.report.answers import answers, method
from rlexp.report.charts import Chart
from rlexp.report.comparisons import Comparison
from rlexp.report.findings import Result, Verdict
from rlexp.report.runs import Run
from rlexp.tracking.sweep_record import sweep_around

_OUTCOMES = {Result.FAIL: "failed", Result.UNSURE: "had no clear result", Result.PASS: "passed"}


@dataclass(frozen=True)
class Report:
    runs: list[Run]
    verdicts: list[Verdict]
    charts: list[Chart]
    table: list[list[str]]  # its heading first
    comparisons: Sequence[Comparison] = ()

    @cached_property
    def answers(self) -> list[str]:
        """Which value of each swept key is better, in sentences, and then how that was found."""
        found = answers(self.comparisons, self.runs)
        return [*found, method(self.comparisons)] if found else []

    @property
    def result(self) -> Result:
        found = {verdict.result for verdict in self.verdicts}
        if any(verdict.casts_doubt for verdict in self.verdicts):
            found.add(Result.UNSURE)
        return next((result for result in _OUTCOMES if result in found), Result.UNSURE)

    @property
    def failed(self) -> bool:
        return self.result is Result.FAIL

    @property
    def subject(self) -> str:
        """Says which sweep or runs these are, of which model, and from when."""
        sweeps = {sweep_around(run.folder) for run in self.runs}
        sweep = sweeps.pop() if len(sweeps) == 1 else None
        count, within = len(self.runs), os.path.commonpath([run.folder for run in self.runs])
        place = f"Run {within}" if count == 1 else f"{count} runs in {within}"
        if sweep and count > 1:
            place = f"Sweep {sweep}, {count} runs"
        models = list(dict.fromkeys(str(run.config.get("model.name", "")) for run in self.runs))
        model = ", ".join(models) if len(models) <= 3 else f"{len(models)} models"
        started = f"started {min(run.started for run in self.runs):%Y-%m-%d %H:%M}"
        return "; ".join(filter(None, (place, model, started)))

    @property
    def headline(self) -> str:
        counts = Counter(verdict.result for verdict in self.verdicts)
        checks, warnings = sum(counts[result] for result in _OUTCOMES), counts[Result.WARN]
        if not checks:
            return (
                "No two of these runs should have trained the same, so there is nothing to check."
            )
        caveat = f", with {warnings} warning{'s' * (warnings > 1)}" if warnings else ""
        plural = "s" * (checks > 1)
        if not counts[self.result]:
            return f"{checks} check{plural} passed, but a warning shows that training went wrong."
        return f"{counts[self.result]} of {checks} check{plural} {_OUTCOMES[self.result]}{caveat}."
