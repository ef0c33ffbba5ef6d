"""The files of a run folder, and the writing of them."""

import errno
import json
import math
import os
import platform
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from rlexp import console
from rlexp.checkpoints.folder import CHECKPOINTS, START_MODEL
from rlexp.errors import RunError, UsageError, first_line
from rlexp.files.json_lines import cut_back
from rlexp.files.redaction import redact
from rlexp.types import THUMBNAILS, Metrics, Sample

FORMAT = 1
STATUS, CONFIG = "status.json", "config.json"
METRICS, SAMPLES, REFERENCE = "metrics.jsonl", "samples.jsonl", "reference_logprobs.jsonl"
MISMATCHES, SWEEP = "mismatches.jsonl", "sweep.json"
HELD_OUT, WORST, BATCHES = "held_out_samples.jsonl", "worst_samples.jsonl", "batches.jsonl"
SCORES, PROVENANCE, RANK_LOGS = "held_out_scores.jsonl", "provenance", "rank_logs"
_LOGS = METRICS, SAMPLES, MISMATCHES, HELD_OUT, SCORES, WORST, BATCHES
RUN_FILES = (CONFIG, REFERENCE, *_LOGS, CHECKPOINTS, PROVENANCE, START_MODEL, THUMBNAILS)
_LIBRARIES = ("rlexp", "torch", "transformers", "ray", "vllm", "hydra-core", "wandb")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        # A resumed run keeps what it had, such as its name and its wandb run.
        earlier = read_status(path)
        self._status: dict[str, Any] = {"step": 0, **earlier, "format": FORMAT, "error": None}

    @property
    def wandb_names(self) -> dict[str, Any]:
        status = self._status
        return {"id": status["wandb_id"], "name": status["name"], "group": status["group"]}

    @property
    def state(self) -> str:
        return self._status["state"]

    @property
    def step(self) -> int:
        """The last step that the logs hold whole."""
        return self._status["step"]

    @property
    def unevaluated(self) -> int | None:
        """A step that was saved before its evaluation had ended."""
        return self._status.get("unevaluated")

    def begin(self, name: str, group: str | None) -> None:
        given_id = None if group else os.environ.get("WANDB_RUN_ID")  # It would merge a sweep.
        names = {"name": name, "group": group, "wandb_id": given_id or secrets.token_hex(6)}
        self._status = names | self._status
        self._status.pop("behind", None)
        self.update_status(state="running", versions=library_versions(), cwd=str(Path.cwd()))

    def update_status(self, **changes: Any) -> None:
        self._status |= changes
        write_object(self.path / STATUS, self._status)

    def fail(self, error: BaseException) -> None:
        explained = isinstance(error, UsageError | RunError)
        cause = str(error) if explained else first_line(error)
        self.update_status(state="failed", error=redact(cause))

    def log(self, step: int, metrics: Metrics, samples: Iterable[Sample]) -> None:
        self.append(SAMPLES, step, (each.record for each in samples))
        self.append(METRICS, step, [metrics])
        self.update_status(step=step)

    def amend(self, step: int, metrics: Metrics) -> None:
        """Adds to the last row of metrics, which is the step's."""
        file = self.path / METRICS
        *earlier, last = file.read_bytes().splitlines(keepends=True)
        row = json.loads(last) | {"step": step} | _finite(metrics)
        draft = file.with_name(f".{METRICS}")
        draft.write_bytes(b"".join(earlier) + json.dumps(row).encode() + b"\n")
        draft.replace(file)

    def log_mismatches(self, step: int, samples: Iterable[Sample]) -> None:
        self.append(MISMATCHES, step, (each.record for each in samples))

    def keep_thumbnails(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            for picture, name in zip(sample.pictures, sample.images.get("images", ()), strict=True):
                if not (file := self.path / name).exists():
                    file.parent.mkdir(exist_ok=True)
                    file.write_bytes(picture.thumbnail())

    def flush(self) -> None:
        for log in (*self._logs(), self.path / CONFIG, *self.path.glob(f"{PROVENANCE}/*.json")):
            with log.open("a") as file:
                os.fsync(file.fileno())

    def take_over(self, other: Path) -> None:
        """Copies another folder's logs, so that this one has the whole history."""
        if other == self.path:
            return
        for name in (*_LOGS, REFERENCE):
            if (other / name).exists():
                shutil.copyfile(other / name, self.path / name)
        for name in (PROVENANCE, THUMBNAILS):
            if (other / name).exists():
                shutil.copytree(other / name, self.path / name, dirs_exist_ok=True)
        self.update_status(unevaluated=read_status(other).get("unevaluated"))

    def rewind(self, step: int | None, later: Sequence[Path]) -> Path | None:
        """Cuts the logs back to `step`, or empties them if that is None.

        The `later` checkpoints, or logs that no checkpoint covers, would be lost for good. They
        are moved to a folder, which is returned.
        """
        aside = None
        if later or (step is None and self._logs()):
            (self.path / "superseded").mkdir(exist_ok=True)
            aside = self.path / "superseded" / str(len(list(self.path.glob("superseded/*"))) + 1)
            aside.mkdir()
            for log in self._logs():
                shutil.copyfile(log, aside / log.name)
            for checkpoint in later:
                checkpoint.rename(aside / checkpoint.name)
        for log in self._logs():
            cut_back(log, lambda line: _is_within(line, step))
        if step is None:
            (self.path / REFERENCE).unlink(missing_ok=True)  # the reference may be another now
        self.update_status(step=step or 0)
        return aside

    def append(self, name: str, step: int, records: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / name).open("a") as file:
            file.writelines(
                json.dumps(_finite({"step": step, **record})) + "\n" for record in records
            )

    def _logs(self) -> list[Path]:
        return [self.path / name for name in _LOGS if (self.path / name).exists()]


@contextmanager
def open_run_folder(
    path: Path, config: Mapping[str, Any], name: str, group: str | None = None
) -> Iterator[RunFolder]:
    """Marks the run as running, and on the way out as whatever it became."""
    path.mkdir(parents=True, exist_ok=True)
    write_object(path / CONFIG, config)
    folder = RunFolder(path)
    folder.begin(name, group)
    try:
        yield folder
    except (KeyboardInterrupt, SystemExit):  # A launcher exits when it has requeued the job.
        folder.update_status(state="interrupted")
        raise
    except BaseException as error:
        failure = error
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            failure = RunError(
                f"The disk is full ({first_line(error)}). Saved checkpoints are whole. Make room, "
                f"then: {console.resume_command(path)}"
            )
        with suppress(OSError):  # there may be no room even for this
            folder.fail(failure)
        if failure is error:
            raise
        raise failure from None
    if folder.state == "running":  # It may have paused.
        folder.update_status(state="finished")


def read_status(run: Path) -> dict[str, Any]:
    """Returns an empty status for a run that has not started, or whose file a power cut emptied."""
    file = run / STATUS
    return read_object(file) if file.exists() and file.read_bytes().strip(b"\0\n") else {}


def read_object(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError, OSError) as error:
        raise UsageError(f"{file} cannot be read: {error}") from None


def write_object(file: Path, record: Mapping[str, Any]) -> None:
    """Replaces the file in one step, so that a reader never sees half of it."""
    draft = file.with_name(f".{file.name}")
    draft.write_text(json.dumps(record, indent=2) + "\n")
    draft.replace(file)


def _is_within(line: bytes, step: int | None) -> bool:
    found = re.match(rb'\{"step": (\d+)', line)
    return bool(found and step is not None and int(found[1]) <= step)


def _finite(value: Any) -> Any:
    """Replaces numbers that are not finite with None.

    JSON has no NaN, and most readers refuse Python's spelling of it.
    """
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def library_versions() -> dict[str, str]:
    found = (next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES)
    return {"python": platform.python_version()} | {d.name: d.version for d in found if d}
