"""Checks every job before the first one starts, the cheap checks first."""

import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rlexp import console
from rlexp.config.schema import Config, GrpoConfig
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
    if len({config.cluster.address is None for _, config in jobs}) > 1:
        raise UsageError("A sweep runs all its jobs locally, or all at a cluster.address.")
    for name, config in console.progress("checking", "job", jobs):
        with job_named(name):
            _check_vllm(config)
            corpus = read_texts(config)
            from rlexp.run.plan import make_plan  # imports torch, so a bad file is reported first

            make_plan(config, corpus)


def _check_vllm(config: Config) -> None:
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
