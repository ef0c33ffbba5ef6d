"""Reads the settings that a run stored, which may be those of an earlier release.

A run resumes as it was trained, so where a default has changed, it keeps the old one.
"""

import json
from pathlib import Path
from typing import Any

from rlexp.config.keys import flatten, schema_defaults
from rlexp.files.text import read_bytes

_MOVED_TOOLS = {"rlexp.data.lookup:lookup": "rlexp.datasets.tasks.lookup:lookup"}


def by_dotted_key(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns stored settings in a form that compares with those of any release."""
    flat = flatten(upgraded(settings))
    options = flat.get("algorithm.name"), flat.get("backend.name"), flat.get("adapter.name", "none")
    return schema_defaults(*options) | flat


def upgraded(settings: dict[str, Any], *, read_files: bool = False) -> dict[str, Any]:
    """Returns stored settings as today's release writes them."""
    return _with_moved_tools(_with_earlier_defaults(settings, read_files))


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
