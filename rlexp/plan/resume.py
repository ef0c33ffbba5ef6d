"""Finds where a resumed run starts, and whether its settings allow that. It loads no torch."""

import json
import os
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from rlexp.checkpoints.folder import (
    Checkpoint,
    check_best_exists,
    is_checkpoint,
    newest_whole,
    run_of,
    saved_steps,
    step_of,
)
from rlexp.config.keys import flatten, has_trait
from rlexp.config.paths import anchored
from rlexp.config.schema import Config, Trait
from rlexp.errors import UsageError
from rlexp.files.redaction import REDACTED, without_secrets
from rlexp.plan.copied_run import with_own_copies
from rlexp.runtime.digests import hasher_for
from rlexp.tracking.folder import CONFIG, STATUS, SWEEP, read_object, read_status
from rlexp.tracking.stretches import in_effect, read_stretches
from rlexp.tracking.upgrade import by_dotted_key, read_history, upgraded


@dataclass(frozen=True)
class Resumption:
    checkpoint: Checkpoint | None  # None starts again from the first step
    run: Path | None  # where the logs so far are
    changes: dict[str, tuple[Any, Any]]  # of settings
    notes: list[str]


def is_saved_run(name: str) -> bool:
    """Says whether a model's name is that of a run, a sweep or a checkpoint."""
    path = Path(name).expanduser().resolve()
    check_best_exists(path)
    marked = any((path / mark).exists() for mark in (STATUS, SWEEP))
    return marked or is_checkpoint(path) or bool(saved_steps(path))


def start_in_checkpoint(checkpoint: Checkpoint | None) -> datetime | None:
    """Returns when the checkpoint's run began, if it recorded that."""
    started = checkpoint and checkpoint.manifest.identity.get("started")
    return datetime.fromisoformat(started) if started else None


def start_in_folder(run: Path | None) -> datetime | None:
    history = read_history(run) if run else []
    return datetime.fromisoformat(history[0].started or "") if history else None


def starting_settings(path: Path) -> dict[str, Any]:
    """Returns a run's or a checkpoint's settings, as they can be used from the current folder."""
    if not (run := run_of(path)):
        return relocated(saved_settings(path), None)
    stretches, step = read_stretches(run), step_of(path) if run != path else None
    places = [*(each.cwd for each in stretches), read_status(run).get("cwd")]
    own = in_effect(stretches, step) if step else stretches
    settings = with_own_copies(saved_settings(path), run, own)
    return relocated(settings, next(filter(None, reversed(places)), None))


def relocated(settings: dict[str, Any], cwd: str | None) -> dict[str, Any]:
    """Returns stored settings as they can be used from the current folder."""
    settings = _without_redacted(settings)
    settings.pop("trust_run_code", None)  # No stored run can vouch for itself.
    if cwd and not os.path.isdir(cwd):  # It has travelled, and its maker's trust does not.
        settings["model"]["trust_remote_code"] = False
    is_here = cwd is None or Path(cwd) == Path.cwd()
    return upgraded(settings if is_here else anchored(settings, str(cwd)), read_files=True)


def _without_redacted(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_redacted(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if value != REDACTED
    }


def saved_settings(path: Path) -> dict[str, Any]:
    """Returns a run's settings as it was last started, or a checkpoint's as it was saved."""
    if is_checkpoint(path):
        found = newest_whole(path, check=())
        assert found is not None
        return found.manifest.config
    check_best_exists(path)
    if not (path / CONFIG).exists():
        raise UsageError(f"resume={path} is not a run folder, a checkpoint or a sweep folder.")
    return read_object(path / CONFIG)


def find_resumption(config: Config, *, verify: bool) -> Resumption | None:
    if config.resume is None:
        return None
    path, notes = Path(config.resume).expanduser().resolve(), list[str]()
    before = by_dotted_key(without_secrets(saved_settings(path)))
    after = flatten(json.loads(json.dumps(without_secrets(asdict(config)))))
    notes += [
        f"{key} is a secret, so the run did not store it. Give it again if it is needed."
        for key, value in before.items()
        if value == REDACTED and key not in after
    ]
    changes = {key: (old, after[key]) for key, old in before.items() if after.get(key, old) != old}
    for entry in sorted(before.keys() ^ after.keys()):  # Such keys of a dict came or went.
        if ("_kwargs." in entry or "_args." in entry) and before.get(entry) != REDACTED:
            changes[entry] = before.get(entry), after.get(entry)
    changes = {k: v for k, v in changes.items() if k not in ("resume", "trust_run_code")}
    check, hasher = ("",) if verify else (), hasher_for(config.cluster)
    status = read_status(path)
    checkpoint = newest_whole(path, check=check, hasher=hasher)
    if checkpoint is None and status.get("state") == "finished":
        raise UsageError(f"{path} finished with no checkpoint, so there is nothing to resume.")
    if checkpoint is None and (origin := status.get("origin")):
        checkpoint = newest_whole(Path(origin), check=check, hasher=hasher)
        if checkpoint is None:
            raise UsageError(f"{path} has no checkpoint, and {origin}, where it began, is gone.")
    if checkpoint is None:
        notes.append(f"{path} has no checkpoint, so it starts again from the first step.")
        return Resumption(None, path, changes, notes)
    if key := next((key for key in changes if has_trait(key, Trait.FIXED)), None):
        raise UsageError(
            f"{key} was {json.dumps(changes[key][0])} and cannot change in a resumed run. To go on "
            "from its weights, start a new run with it as model.name."
        )
    if config.train.steps < checkpoint.manifest.step and not config.train.epochs:
        raise UsageError(
            f"{checkpoint.path} is past train.steps={config.train.steps}. Raise that, or resume "
            "from an earlier checkpoint."
        )
    return Resumption(checkpoint, run_of(path), changes, [*notes, *checkpoint.notes])
