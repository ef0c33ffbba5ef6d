"""Plans every job before the first one starts, the cheap checks first."""

from __future__ import annotations

import importlib.util
import os
import pickle
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

import cloudpickle

from rlexp import console
from rlexp.checkpoints.folder import run_of
from rlexp.config.keys import flatten, has_trait
from rlexp.config.paths import nearest_existing
from rlexp.config.schema import Config, Trait
from rlexp.errors import UsageError
from rlexp.plan.resume import find_resumption, start_in_checkpoint, start_in_folder
from rlexp.plan.rows import SharedRows, read_evaluation_rows, read_training_rows, rows_key
from rlexp.process.imports import paused_gc
from rlexp.tracking.folder import RUN_FILES, STATUS, SWEEP
from rlexp.tracking.lock import busy_error, is_locked
from rlexp.usercode.functions import NOTHING, Supplied

if TYPE_CHECKING:
    from rlexp.run.job import PlannedRun


@dataclass(frozen=True)
class Job:
    name: str  # empty for a single run
    config: Config
    folder: Path
    started: datetime | None = None  # its sweep's first start

    @property
    def resumes_in_place(self) -> bool:
        resumed = self.config.resume and Path(self.config.resume).expanduser().resolve()
        return bool(resumed and run_of(resumed) == self.folder.resolve())


def check_folder(folder: Path, key: str) -> None:
    traces = (STATUS, ".hydra", SWEEP, f"*/{STATUS}")
    if any(any(folder.glob(trace)) for trace in traces):
        raise UsageError(
            f"{folder} already holds a run. Choose another {key}, or go on with: "
            + console.resume_command(folder)
        )
    if name := next((name for name in RUN_FILES if (folder / name).exists()), None):
        raise UsageError(f"A run would overwrite {folder / name}. Choose another {key}.")
    nearest = nearest_existing(folder)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"Cannot write to {nearest}. Choose another {key}.")


def plan_run(job: Job, folder_key: str, supplied: Supplied = NOTHING) -> PlannedRun:
    """Plans a run that stands alone. `folder_key` is how the user chooses another folder."""
    if not job.resumes_in_place:
        check_folder(job.folder, folder_key)
    check_vllm(job.config)
    run = plan_job(job, supplied)
    from rlexp.run.saving import check_disk, disk_needs

    check_disk([disk_needs(run.plan, job.folder)], job.folder)
    return run


@contextmanager
def plan_sweep(jobs: Sequence[Job]) -> Iterator[list[Callable[[], PlannedRun]]]:
    """Plans all jobs, and yields a function for each that fetches its plan.

    Rows that jobs share are read and tokenised once. A job that differs from an earlier one only in
    its seed and its updates gets its plan from that one's when it is fetched, and only then are the
    rows of its own seed tokenised. The plans wait in a temporary file, since each holds a dataset.
    """
    if len({job.config.cluster.address is None for job in jobs}) > 1:
        raise UsageError("A sweep runs all its jobs locally, or all at a cluster.address.")
    firsts: dict[object, int] = {}
    likes = [firsts.setdefault(_kind(job.config) or n, n) for n, job in enumerate(jobs)]
    counts, shared = Counter(likes), defaultdict[str, SharedRows](SharedRows)
    keys = {number: rows_key(jobs[number].config) for number in counts}
    last_readers = {key: number for number, key in keys.items()}
    with tempfile.TemporaryFile() as file:
        offsets, needs = {}, list[tuple[int, int]]()
        for number, key in console.progress("checking", "job", keys.items()):
            with job_named((job := jobs[number]).name):
                check_vllm(job.config)
                run = plan_job(job, shared=shared[key])
            from rlexp.run.saving import check_disk, disk_needs

            needs += [disk_needs(run.plan, job.folder)] * counts[number]
            check_disk(needs, job.folder)
            offsets[number] = file.tell()
            cloudpickle.dump((run, [*shared[key].encoded.values()] * (counts[number] > 1)), file)
            del run
            if number == last_readers[key]:
                del shared[key]
        yield [
            partial(_fetch, file, offsets[like], None if like == number else jobs[number])
            for number, like in enumerate(likes)
        ]


def plan_job(
    job: Job, supplied: Supplied = NOTHING, shared: SharedRows | None = None
) -> PlannedRun:
    """Reads the data, probes the model and places the ranks. It writes nothing."""
    if is_locked(job.folder):
        raise busy_error(job.folder)
    config = job.config
    if config.resume and config.adapter.name != "none":  # The run recorded its folder's settings.
        from rlexp.plan.adapters import with_peft_folder

        config = with_peft_folder(config)
    resumption = find_resumption(config, verify=True)
    checkpoint, logs = (resumption.checkpoint, resumption.run) if resumption else (None, None)
    started = start_in_checkpoint(checkpoint) or job.started or start_in_folder(logs)
    shared = shared or SharedRows()
    if not shared.corpus:
        read = read_evaluation_rows if config.only_evaluates else read_training_rows
        shared.corpus = read(config, supplied)
    with paused_gc():  # These import torch, so a bad file has been reported before.
        from rlexp.plan.planner import plan_evaluation, plan_training
        from rlexp.run.evaluation_run import EvaluationRun
        from rlexp.run.training_run import TrainingRun

    if config.only_evaluates:
        plan = plan_evaluation(config, shared.corpus, supplied, started, shared.encoded)
        return EvaluationRun(config, plan, resumption, job.folder)
    plan = plan_training(config, shared.corpus, supplied, checkpoint, started, shared.encoded)
    return TrainingRun(plan, resumption, job.folder)


def _kind(config: Config) -> str | None:
    """Returns a text that is equal for new training runs which `plan_like` makes of each other."""
    if config.resume or config.only_evaluates:
        return None
    settings = flatten(asdict(config)) | {"seed": None}
    return repr({key: each for key, each in settings.items() if not has_trait(key, Trait.UPDATE)})


def _fetch(file: IO[bytes], offset: int, other: Job | None) -> PlannedRun:
    """Returns the run that was planned, or another job's that is like it."""
    from rlexp.plan.planner import plan_like
    from rlexp.run.training_run import TrainingRun

    file.seek(offset)
    run, encoded = pickle.load(file)
    if other is None:
        return run
    known = {id(each[0]): each for each in encoded}
    return TrainingRun(plan_like(run.plan, other.config, known), None, other.folder)


def check_vllm(config: Config) -> None:
    """Refuses a local run that needs vLLM and lacks it.

    A cluster's driver needs none. There the generator's ranks say if they lack it.
    """
    wanted = config.backend.name == "vllm" and config.algorithm.needs.generator
    if wanted and not config.cluster.address and not importlib.util.find_spec("vllm"):
        raise UsageError("backend=vllm needs vLLM. In a clone of rlexp: pip install '.[vllm]'")


@contextmanager
def job_named(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"In the job {name}: {error}" if name else str(error)) from None
