"""Plans every job before the first one starts, the cheap checks first."""

from __future__ import annotations

import importlib.util
import os
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

import cloudpickle

from rlexp import console
from rlexp.checkpoints.folder import run_of
from rlexp.config.paths import nearest_existing
from rlexp.config.schema import Config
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

    Rows that jobs share are read and tokenised once. The plans wait in a temporary file, since
    each holds a dataset and a sweep can have hundreds.
    """
    if len({job.config.cluster.address is None for job in jobs}) > 1:
        raise UsageError("A sweep runs all its jobs locally, or all at a cluster.address.")
    keys = [rows_key(job.config) for job in jobs]
    with tempfile.TemporaryFile() as file:
        offsets, needs, shared = [], [], defaultdict[str, SharedRows](SharedRows)
        for number, job in enumerate(console.progress("checking", "job", jobs)):
            with job_named(job.name):
                check_vllm(job.config)
                run = plan_job(job, shared=shared[keys[number]])
            if keys[number] not in keys[number + 1 :]:
                del shared[keys[number]]
            from rlexp.run.saving import check_disk, disk_needs

            needs.append(disk_needs(run.plan, job.folder))
            check_disk(needs, job.folder)
            offsets.append(file.tell())
            cloudpickle.dump(run, file)
            del run
        yield [partial(_unpickle, file, offset) for offset in offsets]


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


def _unpickle(file: IO[bytes], offset: int) -> PlannedRun:
    file.seek(offset)
    return pickle.load(file)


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
