"""Runs one job of a sweep, so that its failure does not end the others."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlexp import console
from rlexp.api import RunResult
from rlexp.console import show_error
from rlexp.errors import UsageError
from rlexp.files.redaction import without_secrets
from rlexp.run.start import Job, plan_job
from rlexp.tracking.folder import CONFIG, RunFolder, read_status, write_object
from rlexp.tracking.lock import is_locked

if TYPE_CHECKING:
    from rlexp.run.job import PlannedRun
    from rlexp.run.leftovers import Leftovers


@dataclass(frozen=True)
class Member:
    job: Job
    sweep: Path
    number: int
    count: int  # of the sweep's jobs; 0 if that is not known
    planned: "Callable[[], PlannedRun] | None" = None  # fetches a plan made beforehand
    config_files: Sequence[Path] = ()
    cwd: Path = field(default_factory=Path.cwd)  # where it is planned, even under hydra.job.chdir
    pauses: Callable[[], bool] | None = None  # under eval.prune
    variables: Mapping[str, str] = field(default_factory=dict)  # hydra.job.env_set, if it waited

    @property
    def title(self) -> str:
        of_all = f" of {self.count}" if self.count else ""
        return f"Job {self.number + 1}{of_all}: {self.job.name}"

    def plan(self) -> "PlannedRun":
        with chdir(self.cwd):
            return self.planned() if self.planned else plan_job(self.job)

    def run(self, leftovers: "Leftovers | None" = None) -> None:
        console.say(f"\n{self.title}")
        self.execute(leftovers)

    def execute(self, leftovers: "Leftovers | None" = None) -> None:
        with self.recording_failure():
            group = wandb_group(self.sweep)
            run = self.plan()
            run.pauses, run.leftovers = self.pauses, leftovers
            run.execute(self.job.folder, self.job.name, group, self.config_files)

    def run_launched(self) -> None:
        """Runs under a launcher, which starts a job again in the same folder if it is requeued."""
        folder, job = self.job.folder, self.job
        if (status := status_if_begun(folder)) and not job.resumes_in_place:
            if status["state"] == "finished":
                return
            job = replace(job, config=replace(job.config, resume=str(folder)))
        replace(self, job=job).run()

    @contextmanager
    def with_variables(self) -> Iterator[None]:
        before = {name: os.environ[name] for name in self.variables if name in os.environ}
        os.environ.update(self.variables)
        try:
            yield
        finally:
            for name in self.variables:
                del os.environ[name]
            os.environ.update(before)

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - It is in status.json, and the others go on.
            show_error(error)
            if not is_locked(self.job.folder):  # A job can fail before it opens its folder.
                with suppress(OSError):
                    self.open_folder().fail(error)

    def open_folder(self) -> RunFolder:
        """Returns its run folder, with enough in it for a report even if it never started."""
        folder = RunFolder(self.job.folder)
        if not (folder.path / CONFIG).exists():
            folder.path.mkdir(parents=True, exist_ok=True)
            write_object(folder.path / CONFIG, without_secrets(asdict(self.job.config)))
            folder.update_status(name=self.job.name, cwd=str(self.cwd))
        return folder


def status_if_begun(run: Path) -> dict[str, Any]:
    """Returns an empty status for a job that has not started, or that failed its checks."""
    status = read_status(run) if (run / CONFIG).exists() else {}
    return status if "wandb_id" in status else {}


def score_of(run: Path) -> float:
    """Returns what a search optimises. It is NaN for a job that did not finish."""
    with suppress(UsageError):
        if read_status(run).get("state") == "finished":
            return RunResult(run).score
    return math.nan


def wandb_group(sweep: Path) -> str:
    return "/".join(sweep.resolve().parts[-2:])
