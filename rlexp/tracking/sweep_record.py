"""A sweep's list of jobs, sweep.json, by which reports name them and a resume finds them."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from rlexp.errors import UsageError
from rlexp.tracking.folder import SWEEP, read_object, write_object


@dataclass(frozen=True)
class JobRecord:
    """One job. docs/outputs.md explains the fields."""

    number: int
    folder: str  # relative to the sweep's
    name: str
    swept: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    overrides: list[str] | None = None  # An older sweep has them only in multirun.yaml.


@dataclass(frozen=True)
class Search:
    """A sweep whose jobs are drawn one after another, so that they cannot be listed beforehand."""

    trials: int  # 0 where the sweeper does not say
    fixed_keys: list[str]  # of the overrides that all trials share


@dataclass(frozen=True)
class SweepRecord:
    cwd: str | None
    started: str | None
    jobs: list[JobRecord]
    search: Search | None = None

    @classmethod
    def read(cls, sweep: Path) -> "SweepRecord":
        record, names = read_object(sweep / SWEEP), {each.name for each in fields(JobRecord)}
        try:
            listed = (
                {"number": number, "folder": str(number), **job}
                for number, job in enumerate(record["jobs"])
            )
            jobs = [JobRecord(**{k: v for k, v in job.items() if k in names}) for job in listed]
            search = Search(**record["search"]) if record.get("search") else None
        except (KeyError, TypeError):
            raise UsageError(f"{sweep / SWEEP} is not the record of an rlexp sweep.") from None
        return cls(record.get("cwd"), record.get("started"), jobs, search)

    def write(self, sweep: Path) -> None:
        write_object(sweep / SWEEP, {"format": 1, **asdict(self)})

    def with_jobs(self, entries: Iterable[JobRecord]) -> "SweepRecord":
        """Adds the entries, in place of any that have their numbers."""
        by_number = {entry.number: entry for entry in (*self.jobs, *entries)}
        return replace(self, jobs=[by_number[number] for number in sorted(by_number)])


def enrol(sweep: Path, entry: JobRecord) -> None:
    """Lists a job as it starts. A launcher may start several at once, on several machines."""
    with ExitStack() as stack:
        # The sweep has already warned of a disk that has no locks.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(sweep / f".{SWEEP}.lock", fallback_to_soft=False))
        SweepRecord.read(sweep).with_jobs([entry]).write(sweep)


def sweep_around(run: Path) -> Path | None:
    """Returns the nearest folder above a run that holds a sweep."""
    return next((folder for folder in run.parents if os.path.isfile(folder / SWEEP)), None)
