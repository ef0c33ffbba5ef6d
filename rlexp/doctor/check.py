"""One line of the doctor's findings."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    name: str
    measure: str  # what the figure is
    figure: float
    tolerance: float
    cause: str = ""  # the likely cause, shown on a failure

    @classmethod
    def of(
        cls, name: str, measure: str, figure: float, tolerance: float, explain: Callable[[], str]
    ) -> "Check":
        """Builds a check. `explain` is called only on a failure, so it may be slow."""
        return cls(name, measure, figure, tolerance, "" if figure <= tolerance else explain())

    @property
    def passed(self) -> bool:
        return self.figure <= self.tolerance  # NaN fails

    def __str__(self) -> str:
        figures = f"{self.measure} {self.figure:.7g}, tolerance {self.tolerance:g}"
        line = f"{'PASS' if self.passed else 'FAIL'}  {self.name:<38}{figures}"
        return line if self.passed else f"{line}\n      {self.cause}"
