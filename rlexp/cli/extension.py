"""Adds jobs to a sweep: `rlexp -m resume=SWEEP seed=0,1,2`.

A new job is composed from a sibling's overrides, with the new value in place of the sibling's.
Whatever else has come to differ since, such as an edited preset or a longer run after a resume,
it takes from the sibling, so that the two differ only in what their names say.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rlexp import console
from rlexp.cli.grid import given_overrides, grid, grid_axes, key_of
from rlexp.cli.launchers import MULTIRUN, saved_config_dirs, saved_hydra_settings
from rlexp.cli.members import status_if_begun
from rlexp.config.limits import MAX_JOBS
from rlexp.config.paths import anchored
from rlexp.errors import UsageError
from rlexp.redaction import REDACTED, redact, secret_values, without_secrets
from rlexp.run.compose import (
    RESUMED,
    compose_config,
    explained_hydra_errors,
    own_hydra,
    starting_from,
)
from rlexp.run.preflight import job_named
from rlexp.run.resume import relocated, starting_settings
from rlexp.tracking.folder import flatten
from rlexp.tracking.names import distinguishing_names, varied_settings
from rlexp.tracking.sweep_record import Entry, SweepRecord

# Given one value, these apply to the jobs that there are, as in any resume.
_FOR_ALL_JOBS = (
    "cluster.",
    "logger",
    "checkpoint.",
    "train.steps",
    "train.epochs",
    "eval.patience",
)

Settings = dict[str, Any]


def split_axes(sweep: Path, overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """Parts the overrides into those that ask for more jobs, and settings for all jobs."""
    swept = {key for entry in SweepRecord.read(sweep).jobs for key in entry.swept}
    axes, settings = list[str](), list[str]()
    with explained_hydra_errors(), own_hydra(saved_config_dirs(saved_hydra_settings(sweep))):
        for override in overrides:
            for_all = key_of(override).startswith(_FOR_ALL_JOBS) and key_of(override) not in swept
            (settings if for_all and len(grid([override])) == 1 else axes).append(override)
    return axes, settings


def extended(sweep: Path, record: SweepRecord, axes: Sequence[str]) -> SweepRecord:
    """Returns the record with the jobs that it lacks of all combinations. Writes nothing."""
    if not (saved := saved_hydra_settings(sweep)):
        raise UsageError(f"{sweep} has lost its {MULTIRUN}, which new jobs are composed from.")
    with explained_hydra_errors(), own_hydra(saved_config_dirs(saved)):
        combinations, keys = grid(axes), list(map(key_of, grid_axes(axes)))
        jobs = _with_overrides(record.jobs, saved)
    siblings = [_Sibling(sweep, record, entry, saved) for entry in jobs]
    known = [sibling.composed for sibling in siblings]
    by_rest = {tuple(sibling.overrides_without(keys)): sibling for sibling in siblings}
    if len(by_rest) * len(combinations) > MAX_JOBS:
        raise UsageError(f"The sweep would have more than {MAX_JOBS:,} jobs, the limit.")
    numbers = (n for n in itertools.count(jobs[-1].number + 1) if not (sweep / str(n)).exists())
    added = []
    for (rest, sibling), values in itertools.product(by_rest.items(), combinations):
        with job_named(" ".join(values)):
            composed = sibling.compose(overrides := [*rest, *values])
        if composed not in known:
            known.append(composed)
            added.append(sibling.entry_like(next(numbers), overrides, composed))
    console.say(f"Adding {len(added)} to the sweep's {len(jobs)} job{'s' * (len(jobs) > 1)}.")
    return record.with_jobs(_renamed([*jobs, *added], keys, saved["runtime"]["choices"]))


class _Sibling:
    def __init__(self, sweep: Path, record: SweepRecord, entry: Entry, hydra: Settings) -> None:
        run, self._entry, self._hydra = sweep / entry.folder, entry, hydra
        self._moved = record.cwd != str(Path.cwd())
        started = bool(status_if_begun(run))
        self._actual = starting_settings(run) if started else relocated(entry.config, record.cwd)
        self.composed = self.compose(self.overrides_without(()))

    def overrides_without(self, keys: Sequence[str]) -> list[str]:
        return [each for each in self._entry.overrides or () if key_of(each) not in keys]

    def compose(self, overrides: Sequence[str]) -> Settings:
        given = [o for o in overrides if key_of(o) != "resume" and REDACTED not in o]
        if RESUMED in given:  # The sweep began from a run's settings, which the sibling has too.
            before = given[: given.index(RESUMED)]
            given = given[len(before) + 1 :]
            given = [*before, *starting_from(self._actual, given), *given]
        folders, name = saved_config_dirs(self._hydra), self._hydra["job"]["config_name"]
        return json.loads(json.dumps(asdict(compose_config(given, folders, name))))

    def entry_like(self, number: int, overrides: Sequence[str], composed: Settings) -> Entry:
        settings = _carried_over(composed, self.composed, self._actual)
        if self._moved:
            settings = anchored(settings, str(Path.cwd()))
        settings["resume"] = self._entry.config["resume"]
        typed = [redact(each, secret_values(settings)) for each in overrides]
        return Entry(number, str(number), "", {}, without_secrets(settings), typed)


def _carried_over(new: Settings, sibling: Settings, actual: Settings) -> Settings:
    """Merges three ways: a setting that the new values leave alone is the sibling's actual one."""
    merged = dict(new)
    for key in new.keys() & sibling.keys() & actual.keys():
        if all(isinstance(each[key], dict) for each in (new, sibling, actual)):
            merged[key] = _carried_over(new[key], sibling[key], actual[key])
        elif new[key] == sibling[key]:
            merged[key] = actual[key]
    return merged


def _with_overrides(jobs: Sequence[Entry], hydra: Settings) -> list[Entry]:
    if all(entry.overrides is not None for entry in jobs):
        return list(jobs)
    first = grid(given_overrides(hydra))
    return [replace(entry, overrides=entry.overrides or first[entry.number]) for entry in jobs]


def _renamed(jobs: Sequence[Entry], keys: Sequence[str], choices: Mapping[str, str]) -> list[Entry]:
    """Names all jobs anew, as a key that was not swept before now tells them apart."""
    stated = []
    for entry in jobs:
        own, defaults = entry.overrides or [], flatten(entry.config) | dict(choices)
        given = {*map(key_of, own)}
        implied = (key for key in keys if key not in given and key in defaults)
        earlier = (f"{key}={value}" for key, value in entry.swept.items() if key not in given)
        stated.append([*own, *earlier, *(f"{key}={_typed(defaults[key])}" for key in implied)])
    named = zip(jobs, distinguishing_names(stated), varied_settings(stated), strict=True)
    return [replace(entry, name=name, swept=swept) for entry, name, swept in named]


def _typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
