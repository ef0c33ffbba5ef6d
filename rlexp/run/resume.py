"""Finds where a resumed run starts, and whether its settings allow that. It loads no torch."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rlexp.checkpoints.folder import Checkpoint, is_checkpoint, newest_whole, run_of
from rlexp.config.paths import anchored
from rlexp.config.schema import Config
from rlexp.errors import UsageError
from rlexp.tracking.folder import CONFIG, IMPLIED_SETTINGS, flatten, read_object, read_status

# Another value would make the saved weights, optimizer state or reference those of another run,
# or have the report judge the steps so far by the wrong standard.
_FIXED = ("algorithm.name", "model.tie_word_embeddings", "numerics")


@dataclass(frozen=True)
class Resumption:
    checkpoint: Checkpoint | None  # None starts again from the first step
    run: Path | None  # where the logs so far are
    changes: dict[str, tuple[Any, Any]]  # of settings
    notes: list[str]

    @property
    def step(self) -> int:
        return self.checkpoint.manifest.step if self.checkpoint else 0


def resumed_path(arguments: Sequence[str]) -> Path | None:
    given = [a.removeprefix("resume=").strip("'\"") for a in arguments if a.startswith("resume=")]
    return Path(given[-1]).expanduser().resolve() if given and given[-1] != "null" else None


def starting_settings(path: Path) -> dict[str, Any]:
    run = run_of(path)
    status = read_status(run) if run else {}
    return relocated(saved_settings(path), status.get("cwd"))


def relocated(settings: dict[str, Any], cwd: str | None) -> dict[str, Any]:
    return settings if cwd is None or Path(cwd) == Path.cwd() else anchored(settings, cwd)


def saved_settings(path: Path) -> dict[str, Any]:
    """Returns a run's settings as it was last started, or a checkpoint's as it was saved."""
    if is_checkpoint(path):
        found = newest_whole(path, [], check=())
        assert found is not None
        return found.manifest.config
    if not (path / CONFIG).exists():
        raise UsageError(f"resume={path} is not a run folder, a checkpoint or a sweep folder.")
    return read_object(path / CONFIG)


def find_resumption(config: Config, *, verify: bool) -> Resumption | None:
    if config.resume is None:
        return None
    path, notes = Path(config.resume).expanduser().resolve(), list[str]()
    before = IMPLIED_SETTINGS | flatten(saved_settings(path))
    after = flatten(json.loads(json.dumps(asdict(config))))
    changes = {key: (old, after[key]) for key, old in before.items() if after.get(key, old) != old}
    changes.pop("resume", None)
    check = ("",) if verify else ()
    status = read_status(path)
    checkpoint = newest_whole(path, notes, check=check)
    if checkpoint is None and status.get("state") == "finished":
        raise UsageError(f"{path} finished with no checkpoint, so there is nothing to resume.")
    if checkpoint is None and (origin := status.get("origin")):
        checkpoint = newest_whole(Path(origin), notes, check=check)
        if checkpoint is None:
            raise UsageError(f"{path} has no checkpoint, and {origin}, where it began, is gone.")
    if checkpoint is None:
        notes.append(f"{path} has no checkpoint, so it starts again from the first step.")
        return Resumption(None, path, changes, notes)
    if key := next((key for key in _FIXED if key in changes), None):
        raise UsageError(
            f"{key} was {json.dumps(changes[key][0])} and cannot change in a resumed run. To go on "
            "from its weights, `rlexp export` them and start a new run."
        )
    if config.train.steps < checkpoint.manifest.step and not config.train.epochs:
        raise UsageError(
            f"{checkpoint.path} is past train.steps={config.train.steps}. Raise that, or resume "
            "from an earlier checkpoint."
        )
    return Resumption(checkpoint, run_of(path), changes, notes)
