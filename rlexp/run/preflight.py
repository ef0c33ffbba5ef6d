"""Checks every job before the first one starts, the cheap checks first."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rlexp import console
from rlexp.config.schema import Config
from rlexp.errors import UsageError
from rlexp.run.texts import read_texts
from rlexp.tracking.folder import STATUS


def check_folder(folder: Path, key: str) -> None:
    if (folder / STATUS).exists() or any(folder.glob(f"*/{STATUS}")):
        raise UsageError(f"{folder} already holds a run. Choose another {key}, or remove that one.")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"Cannot write to {nearest}. Choose another {key}.")


def check_jobs(jobs: Sequence[tuple[str, Config]]) -> None:
    """Takes each job with its name, which is empty for a single run."""
    for name, config in console.progress("checking", "job", jobs):
        with job_named(name):
            corpus = read_texts(config)
            from rlexp.run.plan import make_plan  # imports torch, so a bad file is reported first

            make_plan(config, corpus)


@contextmanager
def job_named(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"In the job {name}: {error}" if name else str(error)) from None
