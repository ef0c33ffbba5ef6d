"""A run's history. A stretch is the steps from one start or resume up to the next."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from rlexp.errors import UsageError
from rlexp.tracking.folder import PROVENANCE, read_object, write_object

_STRETCHES = f"{PROVENANCE}/stretches.json"

# Exact runs agree in their bits only within one method. 1 took its products in float64.
EXACT_METHOD = 2


@dataclass(frozen=True)
class Stretch:
    """docs/outputs.md explains the fields. The defaults serve runs that recorded no history."""

    first_step: int
    config: dict[str, Any]
    dtype: str | None = None
    device: str | None = None
    error_threshold: float | None = None
    cwd: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    started: str | None = None
    command: str | None = None
    rlexp_commit: str | None = None
    git_commit: str | None = None
    git_diff: str | None = None
    files: dict[str, dict[str, str]] = field(default_factory=dict)
    evaluates_first: bool = False
    exact_method: int = 1


def read_stretches(run: Path) -> list[Stretch]:
    """Returns every start in order, also those whose steps were later done again."""
    if not (file := run / _STRETCHES).exists():
        return []
    names = {each.name for each in fields(Stretch)}
    try:
        records = read_object(file)["stretches"]
        return [Stretch(**{k: v for k, v in each.items() if k in names}) for each in records]
    except (KeyError, TypeError, AttributeError):
        raise UsageError(f"{file} is not the history of an rlexp run.") from None


def write_stretches(run: Path, stretches: Sequence[Stretch]) -> None:
    (run / PROVENANCE).mkdir(exist_ok=True)
    write_object(run / _STRETCHES, {"stretches": list(map(asdict, stretches))})


def in_effect(stretches: Sequence[Stretch], last_step: float) -> list[Stretch]:
    """Returns those that made the steps up to `last_step`, as the logs now have them."""
    kept: list[Stretch] = []
    for stretch in stretches:
        kept = [*(each for each in kept if each.first_step < stretch.first_step), stretch]
    return [s for s in kept if s.first_step - s.evaluates_first <= last_step] or kept[:1]
