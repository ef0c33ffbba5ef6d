"""What two runs were made from differently: settings, data, code and versions."""

import difflib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlexp.checkpoints.folder import newest_whole
from rlexp.config.keys import hashed_keys
from rlexp.console import shortened
from rlexp.errors import UsageError
from rlexp.report.history import FINGERPRINTS, settings_of
from rlexp.report.runs import Run

_MOST_LINES = 20
_WIDEST = 100


@dataclass(frozen=True)
class Difference:
    kind: str  # "settings", "data", "code" or "versions"
    key: str  # a setting's key, a fingerprint's name or a library's
    text: str
    lines: Sequence[str] = ()  # of an edited file
    is_inert: bool = False  # It names another place, which holds the same thing.


def differences(a: Run, b: Run) -> list[Difference]:
    return [*_settings(a, b), *_fingerprints(a, b), *_files(a, b), *_versions(a, b)]


def _settings(a: Run, b: Run) -> Iterator[Difference]:
    moved = a.stretches[0].cwd != b.stretches[0].cwd
    ours, theirs = (settings_of(run.stretches[0], absolute=moved) for run in (a, b))
    for run, settings in ((a, ours), (b, theirs)):
        settings["model.dtype"] = run.stretches[0].dtype or settings.get("model.dtype")
        settings["cluster.device"] = run.stretches[0].device or settings.get("cluster.device")
    models, prints = [_starting_model(run) for run in (a, b)], a.stretches[0].fingerprints
    same = {
        name for name, value in b.stretches[0].fingerprints.items() if prints.get(name) == value
    }
    inert = {key for key, name in hashed_keys().items() if name in same}
    for key in [key for key in inert if ".custom_" in key]:  # Only their files are hashed.
        if len({str(each.get(key)).rpartition(":")[2] for each in (ours, theirs)}) > 1:
            inert.remove(key)
    if models[0] and models[0] == models[1]:
        inert.add("model.name")
    for difference in _unequal("settings", ours, theirs):
        yield replace(difference, is_inert=difference.key in inert)
    for name, run, other in (("A", a, b), ("B", b, a)):
        for change in (each for each in run.changes if each not in other.changes):
            text = f"{name} was resumed at step {change.step} with {change}"
            yield Difference("settings", change.name, text)
    if (scored := [run.status.get("scored") for run in (a, b)])[0] != scored[1] and all(scored):
        yield Difference("data", "model.name", f"the checkpoint: {scored[0]} against {scored[1]}")
    if all(models) and models[0] != models[1]:
        yield Difference("data", "model.name", "the starting model's weights, config or tokenizer")


def _starting_model(run: Run) -> str | None:
    """Returns the fingerprint of the model that a run began from, which its checkpoints hold."""
    with suppress(UsageError, OSError):
        if checkpoint := newest_whole(run.folder, check=()):
            return checkpoint.manifest.identity.get("model")
    return None


def _fingerprints(a: Run, b: Run) -> Iterator[Difference]:
    ours, theirs = (run.stretches[0].fingerprints for run in (a, b))
    for key, name in FINGERPRINTS.items() if ours and theirs else ():
        if ours.get(key) != theirs.get(key):
            yield Difference("code" if name.endswith("code") else "data", key, f"the {name}")


def _files(a: Run, b: Run) -> Iterator[Difference]:
    ours, theirs = _copies(a), _copies(b)
    pairs = {name: (ours[name], theirs[name]) for name in ours if name in theirs}
    if len(own := ours.keys() - theirs) == len(other := theirs.keys() - ours) == 1:
        name, renamed = own.pop(), other.pop()
        pairs[f"{name} against {renamed}"] = ours[name], theirs[renamed]
    for name, texts in pairs.items():
        if lines := list(difflib.unified_diff(*texts, n=1, lineterm=""))[2:]:
            more = ["..."] if len(lines) > _MOST_LINES else []
            yield Difference("code", "file", f"{name}:", [*lines[:_MOST_LINES], *more])
    first, second = a.stretches[0], b.stretches[0]
    if first.git_commit and second.git_commit:
        commits = ({"git commit": each.git_commit} for each in (first, second))
        yield from _unequal("code", *commits)
        if _lines(a.folder, first.git_diff) != _lines(b.folder, second.git_diff):
            yield Difference("code", "git diff", "uncommitted changes, in provenance/1/git.diff")


def _copies(run: Run) -> dict[str, list[str]]:
    copies = (each["copy"] for each in run.stretches[0].files.values() if "copy" in each)
    return {Path(copy).name: _lines(run.folder, copy) for copy in copies}


def _lines(run: Path, name: str | None) -> list[str]:
    if name and (run / name).is_file():
        return (run / name).read_text("utf-8", errors="replace").splitlines()
    return []


def _versions(a: Run, b: Run) -> Iterator[Difference]:
    starts = (run.stretches[0] for run in (a, b))
    ours, theirs = (each.versions | {"rlexp's commit": each.rlexp_commit} for each in starts)
    yield from _unequal("versions", ours, theirs)


def _unequal(kind: str, ours: dict[str, Any], theirs: dict[str, Any]) -> Iterator[Difference]:
    def typed(values: dict[str, Any], key: str) -> str:
        text = json.dumps(values[key], ensure_ascii=False) if key in values else "nothing"
        return shortened(text, _WIDEST)

    for key in dict.fromkeys([*ours, *theirs]):
        if ours.get(key) != theirs.get(key):
            yield Difference(kind, key, f"{key}: {typed(ours, key)} against {typed(theirs, key)}")
