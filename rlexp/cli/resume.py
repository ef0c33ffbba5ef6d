"""What `resume=` on the command line starts from."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlexp.checkpoints.folder import run_of
from rlexp.config.paths import anchored
from rlexp.run.preflight import Job
from rlexp.run.resume import saved_settings
from rlexp.tracking.folder import SWEEP, read_status


def resumed_path(arguments: Sequence[str]) -> Path | None:
    given = [a.removeprefix("resume=").strip("'\"") for a in arguments if a.startswith("resume=")]
    return Path(given[-1]).expanduser().resolve() if given and given[-1] != "null" else None


def starting_settings(path: Path) -> dict[str, Any]:
    run = run_of(path)
    status = read_status(run) if run else {}
    return relocated(saved_settings(path), status.get("cwd"))


def relocated(settings: dict[str, Any], cwd: str | None) -> dict[str, Any]:
    return settings if cwd is None or Path(cwd) == Path.cwd() else anchored(settings, cwd)


def record_sweep(folder: Path, jobs: Sequence[Job], swept: Sequence[dict[str, str]]) -> None:
    """So that jobs which never started can be resumed too."""
    listed = [
        {"name": job.name, "swept": values, "config": asdict(job.config)}
        for job, values in zip(jobs, swept, strict=True)
    ]
    record = {"format": 1, "cwd": str(Path.cwd()), "jobs": listed}
    (folder / SWEEP).write_text(json.dumps(record, indent=2) + "\n")
