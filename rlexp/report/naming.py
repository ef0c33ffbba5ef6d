"""Finds what sets runs apart: their names, and the sets within which they can be compared."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rlexp.config.keys import flatten, keys_with
from rlexp.config.schema import Trait
from rlexp.report.history import FINGERPRINTS, settings_of
from rlexp.tracking.names import distinguishing_names, varied_settings
from rlexp.tracking.sweep_record import SweepRecord, sweep_around

if TYPE_CHECKING:
    from rlexp.report.runs import Run

_LONGEST_NAME = 80
# For a run that recorded no fingerprints, these settings stand in.
DATA_KEYS = ("path", "generate", "task", "task_args", "subset", "split", "eval_path", "eval_split")
_STAND_INS = {
    "train": DATA_KEYS,
    "held_out": ("eval_size",),
    "reward": ("reward", "reward_pattern"),
}


def told_apart(runs: Sequence[Run]) -> list[Run]:
    if len({run.stretches[-1].cwd for run in runs}) > 1:
        runs = [replace(run, config=settings_of(run.stretches[-1], absolute=True)) for run in runs]
    runs = [replace(run, fingerprints=_fingerprints(run, runs)) for run in runs]
    if len(tasks := list(dict.fromkeys(run.task for run in runs))) > 1:
        runs = [replace(run, set_number=tasks.index(run.task) + 1) for run in runs]
    named = with_names(runs)
    if len(tasks) == 1 or _swept(runs) or max(len(run.name) for run in named) <= _LONGEST_NAME:
        return named
    # Runs of unrelated tasks differ in nearly everything, so each goes by its place in its own set.
    by_folder = {}
    for task in tasks:
        peers = [run for run in runs if run.task == task]
        for run in with_names(peers) if len(peers) > 1 else peers:
            by_folder[run.folder] = replace(run, name=f"set {run.set_number}: {run.name}")
    return [by_folder[run.folder] for run in runs]


def with_names(runs: Sequence[Run]) -> list[Run]:
    stated = zip(_swept(runs) or _settings(runs), _unstated(runs), strict=True)
    settings = [own + more for own, more in stated]
    named = zip(runs, distinguishing_names(settings), varied_settings(settings), strict=True)
    return [replace(run, name=name, varied=varied) for run, name, varied in named]


def _swept(runs: Sequence[Run]) -> list[list[str]] | None:
    """Returns each run's swept overrides, if all are one sweep's. One can set many settings."""
    if not (sweep := sweep_around(runs[0].folder)):
        return None
    jobs = {sweep / job.folder: job for job in SweepRecord.read(sweep).jobs}
    if any(run.folder not in jobs for run in runs):
        return None
    # A resume may have changed some jobs and not others. Paths and steps change by themselves.
    fluid = (
        *keys_with(Trait.LAYOUT),
        *keys_with(Trait.PATH),
        "dataset.reward",
        "algorithm.custom_",
        "train.steps",
        *keys_with(Trait.SELECTION),
    )
    fluid += (
        "environment.tools",
        "environment.factory",
        "environment.dialogue",
        "environment.agent",
    )
    changed = {
        key
        for run in runs
        for key, value in flatten(jobs[run.folder].config).items()
        if run.config.get(key, value) != value and not key.startswith(fluid)
    }
    names = (
        jobs[run.folder].swept | {key: run.config.get(key) for key in sorted(changed)}
        for run in runs
    )
    return [[f"{key}={value}" for key, value in each.items()] for each in names]


def _unstated(runs: Sequence[Run]) -> list[list[str]]:
    """Names what sets runs apart where their settings do not."""
    meant = [meant_settings(run.config) for run in runs]

    def is_hidden(name: str) -> bool:
        pairs = {(m, run.fingerprints.get(name)) for m, run in zip(meant, runs, strict=True)}
        return len(pairs) > len(set(meant))

    hidden, labels = list(filter(is_hidden, FINGERPRINTS)), []
    for run in runs:
        prints = {name: run.fingerprints.get(name, "unknown") for name in hidden}
        own = [f"{k}={v if k == 'template_date' else v[:7]}" for k, v in prints.items()]
        changed = ",".join(f"{change.name}@{change.step}" for change in run.changes)
        labels.append([*own, f"changed={changed}"] if changed else own)
    return labels


def meant_settings(config: dict[str, Any], *ignored: str) -> str:
    """Returns a key that is equal for settings that should learn the same, but for the seed."""
    # An encoding matters only through the rows, which have a fingerprint.
    skipped = (
        *keys_with(Trait.LAYOUT),
        "seed",
        "dataset.encoding",
        *keys_with(Trait.SELECTION),
        *ignored,
    )
    return repr(sorted(item for item in config.items() if not item[0].startswith(skipped)))


def _fingerprints(run: Run, runs: Sequence[Run]) -> dict[str, str]:
    """Returns a run's fingerprints.

    A run that recorded none takes those of the runs with its settings, if they all agree.
    """
    if run.fingerprints:
        return run.fingerprints

    def stand_ins(each: Run) -> dict[str, str]:
        settings = [(key.split("."), value) for key, value in sorted(each.config.items())]
        return {
            name: _hash([v for k, v in settings if k[0] == "dataset" and k[1] in keys])
            for name, keys in _STAND_INS.items()
        }

    own, algorithm = stand_ins(run), run.config.get("algorithm.name")
    known = [
        other.fingerprints
        for other in runs
        if other.fingerprints
        and (stand_ins(other), other.config.get("algorithm.name")) == (own, algorithm)
    ]
    return known[0] if known and all(each == known[0] for each in known) else own


def _hash(values: list[Any]) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _settings(runs: Sequence[Run]) -> list[list[str]]:
    """Returns each run's settings, less those that come with a choice such as `algorithm=dapo`."""

    def implied(key: str) -> bool:
        choice = f"{key.partition('.')[0]}.name"
        pairs = {(run.config.get(choice), repr(run.config.get(key))) for run in runs}
        return key != choice and 1 < len(pairs) == len({name for name, _ in pairs})

    keys = [key for key in dict.fromkeys(k for run in runs for k in run.config) if not implied(key)]
    keys = [key for key in keys if key not in keys_with(Trait.SELECTION)]
    return [[f"{key}={run.config[key]}" for key in keys if key in run.config] for run in runs]
