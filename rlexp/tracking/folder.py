"""The files of a run folder, and the writing of them."""

import json
import math
import platform
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from rlexp.errors import RunError, UsageError, first_line
from rlexp.types import Metrics, Sample

FORMAT = 1
STATUS, CONFIG = "status.json", "config.json"
METRICS, SAMPLES, REFERENCE = "metrics.jsonl", "samples.jsonl", "reference_logprobs.jsonl"
MISMATCHES = "mismatches.jsonl"
_LIBRARIES = ("rlexp", "torch", "transformers", "ray", "vllm", "hydra-core", "wandb")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._status: dict[str, Any] = {"format": FORMAT, "step": 0, "error": None}

    def update_status(self, **changes: Any) -> None:
        self._status |= changes
        draft = self.path / f".{STATUS}"
        draft.write_text(json.dumps(self._status, indent=2) + "\n")
        draft.replace(self.path / STATUS)  # a reader never sees half of it

    def log(self, step: int, metrics: Metrics, samples: Iterable[Sample]) -> None:
        self._append(SAMPLES, step, map(asdict, samples))
        self._append(METRICS, step, [metrics])
        self.update_status(step=step)

    def log_mismatches(self, step: int, samples: Iterable[Sample]) -> None:
        self._append(MISMATCHES, step, map(asdict, samples))

    def _append(self, name: str, step: int, records: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / name).open("a") as file:
            file.writelines(
                json.dumps(_finite({"step": step, **record})) + "\n" for record in records
            )


@contextmanager
def open_run_folder(path: Path, config: Mapping[str, Any], name: str) -> Iterator[RunFolder]:
    """Marks the run as running, and on the way out as whatever it became."""
    path.mkdir(parents=True, exist_ok=True)
    (path / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    folder = RunFolder(path)
    folder.update_status(state="running", name=name, versions=_versions())
    try:
        yield folder
    except KeyboardInterrupt:
        folder.update_status(state="interrupted")
        raise
    except BaseException as error:
        explained = isinstance(error, UsageError | RunError)
        folder.update_status(state="failed", error=str(error) if explained else first_line(error))
        raise
    folder.update_status(state="finished")


def _finite(value: Any) -> Any:
    """JSON has no NaN, and most readers refuse Python's spelling of it."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _versions() -> dict[str, str]:
    found = (next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES)
    return {"python": platform.python_version()} | {d.name: d.version for d in found if d}
