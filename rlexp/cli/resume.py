"""What `resume=` on the command line starts from."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlexp.checkpoints.folder import run_of
from rlexp.run.preflight import Job
from rlexp.run.resume import saved_settings
from rlexp.tracking.folder import STATUS, SWEEP, read_object

_PATH_KEYS = ("model.name", "algorithm.reference", "dataset.path", "dataset.eval_path")


def resumed_path(arguments: Sequence[str]) -> Path | None:
    given = [a.removeprefix("resume=").strip("'\"") for a in arguments if a.startswith("resume=")]
    return Path(given[-1]).expanduser().resolve() if given and given[-1] != "null" else None


def starting_settings(path: Path) -> dict[str, Any]:
    run = run_of(path)
    status = read_object(run / STATUS) if run and (run / STATUS).exists() else {}
    return relocated(saved_settings(path), status.get("cwd"))


def relocated(settings: dict[str, Any], cwd: str | None) -> dict[str, Any]:
    """Keeps relative paths pointing where they did when the run was started in `cwd`."""
    if cwd is None or Path(cwd) == Path.cwd():
        return settings

    def anchored(path: str) -> str:
        return str(Path(cwd, path)) if Path(cwd, path).exists() else path

    for section, key in (name.split(".") for name in _PATH_KEYS):
        if settings[section].get(key):
            settings[section][key] = anchored(settings[section][key])
    dataset = settings["dataset"]
    dataset["reward"] = re.sub(r"[^\s+*:]+\.py(?=:)", lambda m: anchored(m[0]), dataset["reward"])
    return settings


def record_sweep(folder: Path, jobs: Sequence[Job], swept: Sequence[dict[str, str]]) -> None:
    """So that jobs which never started can be resumed too."""
    listed = [
        {"name": job.name, "swept": values, "config": asdict(job.config)}
        for job, values in zip(jobs, swept, strict=True)
    ]
    record = {"format": 1, "cwd": str(Path.cwd()), "jobs": listed}
    (folder / SWEEP).write_text(json.dumps(record, indent=2) + "\n")
