"""Checks every job before the first one starts, the cheap checks first."""

import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rlexp import console
from rlexp.config.paths import nearest_existing
from rlexp.config.schema import Config, GrpoConfig
from rlexp.errors import UsageError
from rlexp.run.resume import find_resumption
from rlexp.run.texts import read_texts
from rlexp.tracking.folder import RUN_FILES, STATUS, SWEEP
from rlexp.tracking.lock import busy_error, is_locked


@dataclass(frozen=True)
class Job:
    name: str  # empty for a single run
    config: Config
    folder: Path


def check_folder(folder: Path, key: str) -> None:
    traces = (STATUS, ".hydra", SWEEP, f"*/{STATUS}")
    if any(any(folder.glob(trace)) for trace in traces):
        raise UsageError(
            f"{folder} already holds a run. Choose another {key}, or go on with resume={folder}."
        )
    for name in (name for name in RUN_FILES if (folder / name).exists()):
        raise UsageError(f"A run would overwrite {folder / name}. Choose another {key}.")
    nearest = nearest_existing(folder)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"Cannot write to {nearest}. Choose another {key}.")


def check_jobs(jobs: Sequence[Job]) -> None:
    if len({job.config.cluster.address is None for job in jobs}) > 1:
        raise UsageError("A sweep runs all its jobs locally, or all at a cluster.address.")
    needs = []
    for job in console.progress("checking", "job", jobs):
        with job_named(job.name):
            if is_locked(job.folder):
                raise busy_error(job.folder)
            check_vllm(job.config)
            resumption = find_resumption(job.config, verify=False)
            corpus = read_texts(job.config)
            # These import torch, so a bad file is reported first.
            from rlexp.run.plan import make_plan
            from rlexp.run.saving import Saver, check_disk, disk_needs

            start = resumption.checkpoint if resumption else None
            plan = make_plan(job.config, corpus, start)
            if start:
                Saver(plan, job.folder).check_identity(start)
            needs.append(disk_needs(plan, job.folder))
        check_disk(needs, job.folder)


def check_vllm(config: Config) -> None:
    """A cluster's driver needs none. There the generator's ranks say if they lack it."""
    wanted = config.backend.name == "vllm" and isinstance(config.algorithm, GrpoConfig)
    if wanted and not config.cluster.address and not importlib.util.find_spec("vllm"):
        raise UsageError("backend=vllm needs vLLM. In a clone of rlexp: pip install '.[vllm]'")


@contextmanager
def job_named(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"In the job {name}: {error}" if name else str(error)) from None
