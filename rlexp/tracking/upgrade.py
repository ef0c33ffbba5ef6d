"""Upgrades what an earlier release stored, as it is read: a run's settings, and its history.

A run resumes as it was trained, so where a default has changed, it keeps the old one.
"""

import json
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from rlexp.config.keys import flatten, schema_defaults
from rlexp.files.text import read_bytes
from rlexp.tracking.folder import CONFIG, read_object, read_status
from rlexp.tracking.stretches import Stretch, read_stretches

_MOVED_TOOLS = {"rlexp.data.lookup:lookup": "rlexp.datasets.tasks.lookup:lookup"}


def by_dotted_key(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns stored settings in a form that compares with those of any release."""
    flat = flatten(upgraded(settings))
    options = flat.get("algorithm.name"), flat.get("backend.name"), flat.get("adapter.name", "none")
    return schema_defaults(*options) | flat


def upgraded(settings: dict[str, Any], *, read_files: bool = False) -> dict[str, Any]:
    """Returns stored settings as today's release writes them."""
    return _with_moved_tools(_with_earlier_defaults(settings, read_files))


def upgraded_for_staleness(settings: dict[str, Any]) -> dict[str, Any]:
    """Reopens the correction of a run that turns stale. Earlier releases stored `auto` as none."""
    algorithm = settings.get("algorithm", {})
    if algorithm.get("correction") != "none" or settings.get("train", {}).get("staleness"):
        return settings
    return settings | {"algorithm": algorithm | {"correction": "auto"}}


def read_history(run: Path) -> list[Stretch]:
    """Returns a started run's stretches. Format 1 recorded none, so its files stand in for them."""
    if not (stretches := read_stretches(run)):
        if not (run / CONFIG).exists():
            return []
        stretches = [unrecorded_stretch(read_object(run / CONFIG), read_status(run))]
    if stretches[0].started:
        return stretches
    files = run / ".hydra" / "config.yaml", run / CONFIG  # A resume does not rewrite the former.
    written = min(file.stat().st_mtime for file in files if file.exists())
    started = datetime.fromtimestamp(written).astimezone().isoformat()
    return [replace(stretches[0], started=started), *stretches[1:]]


def unrecorded_stretch(config: dict[str, Any], status: dict[str, Any]) -> Stretch:
    """Returns what is known of the steps of a run that recorded no history."""
    known = ("dtype", "device", "error_threshold", "cwd", "versions")
    return Stretch(1, config, **{name: status[name] for name in known if name in status})


def _with_moved_tools(settings: dict[str, Any]) -> dict[str, Any]:
    if not (tools := settings.get("environment", {}).get("tools")):
        return settings
    if isinstance(tools, str):
        moved: str | list[str] = _MOVED_TOOLS.get(tools, tools)
    else:
        moved = [_MOVED_TOOLS.get(each, each) for each in tools]
    return settings | {"environment": settings["environment"] | {"tools": moved}}


def _with_earlier_defaults(settings: dict[str, Any], read_files: bool) -> dict[str, Any]:
    """Writes out what settings from before `dataset.encoding` left to the defaults of their day."""
    if "encoding" in (dataset := settings.get("dataset", {"encoding": None})):
        return settings
    sources = [dataset, *(dataset.get("mix") or ())]
    has_own = any(each.get("eval_path") or each.get("eval_split") for each in sources)
    dataset = dataset | {"eval_pick": "first" if has_own else "unseen"}
    if read_files:
        mix = dataset.get("mix") and list(map(_with_encoding, dataset["mix"]))
        dataset = _with_encoding(dataset) | {"mix": mix}
    if dataset.get("judge", {}).get("key_variable") == "OPENAI_API_KEY":  # Any address got it.
        dataset["judge"] = dataset["judge"] | {"key_variable": None}
    train = {"minibatches": 1} | settings.get("train", {})
    return settings | {"dataset": {"encoding": None} | dataset, "train": train}


def _with_encoding(source: dict[str, Any]) -> dict[str, Any]:
    """Names Windows-1252 for a text file that is no Unicode, since that is how it was read."""
    file = Path(source.get("path") or "").expanduser()
    if not file.is_file() or ".parquet" in file.suffixes:
        return source
    try:
        (data := read_bytes(file)).decode(json.detect_encoding(data))
    except UnicodeError:
        return source | {"encoding": "cp1252"}
    return source
