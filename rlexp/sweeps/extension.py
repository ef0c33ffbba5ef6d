"""Adds jobs to a sweep: `rlexp -m resume=SWEEP seed=0,1,2`.

A new job is composed from a sibling's overrides, with the new value in place of the sibling's.
What the new value does not touch is taken from the sibling's record, since a YAML file may have
been edited. A change that resumes have made to all jobs, such as more steps, holds for it too.
"""

import itertools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rlexp import console
from rlexp.config.keys import flatten, has_trait, keys_with
from rlexp.config.limits import MAX_JOBS
from rlexp.config.paths import anchored
from rlexp.config.schema import Trait
from rlexp.errors import UsageError
from rlexp.files.redaction import REDACTED, redact, secret_values, without_secrets
from rlexp.plan.compose import (
    RESUMED,
    compose_config,
    explained_hydra_errors,
    own_hydra,
    starting_from,
)
from rlexp.plan.resume import relocated, starting_settings
from rlexp.run.start import job_named
from rlexp.sweeps.grid import given_overrides, grid, grid_axes, key_of
from rlexp.sweeps.jobs import status_if_begun
from rlexp.sweeps.launchers import MULTIRUN, saved_config_dirs, saved_hydra_settings
from rlexp.tracking.names import distinguishing_names, varied_settings
from rlexp.tracking.sweep_record import JobRecord, SweepRecord
from rlexp.tracking.upgrade import by_dotted_key

Settings = dict[str, Any]


def split_axes(sweep: Path, overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """Parts the overrides into those that ask for more jobs, and settings for all jobs."""
    swept = {key for entry in SweepRecord.read(sweep).jobs for key in entry.swept}
    axes, settings = list[str](), list[str]()
    with explained_hydra_errors(), own_hydra(saved_config_dirs(saved_hydra_settings(sweep))):
        for override in overrides:
            for_all = has_trait(key_of(override), Trait.ALL_JOBS) and key_of(override) not in swept
            (settings if for_all and len(grid([override])) == 1 else axes).append(override)
    return axes, settings


def extended(sweep: Path, record: SweepRecord, axes: Sequence[str]) -> SweepRecord:
    """Returns the record with the jobs that it lacks of all combinations. Writes nothing."""
    if not (saved := saved_hydra_settings(sweep)):
        raise UsageError(f"{sweep} has lost its {MULTIRUN}, which new jobs are composed from.")
    with explained_hydra_errors(), own_hydra(saved_config_dirs(saved)):
        combinations, keys = grid(axes), list(map(key_of, grid_axes(axes)))
        jobs = _with_overrides(record.jobs, saved)
    jobs = _with_shared_changes(sweep, record.cwd, jobs)
    siblings = [_Sibling(record.cwd, entry, saved) for entry in jobs]
    varied = [*keys, *(key for entry in jobs for key in entry.swept)]
    known = [_identity(sibling.recorded, varied) for sibling in siblings]
    by_rest = {tuple(sibling.overrides_without(keys)): sibling for sibling in siblings}
    if len(by_rest) * len(combinations) > MAX_JOBS:
        raise UsageError(f"The sweep would have more than {MAX_JOBS:,} jobs, the limit.")
    numbers = (n for n in itertools.count(jobs[-1].number + 1) if not (sweep / str(n)).exists())
    added = []
    for (rest, sibling), values in itertools.product(by_rest.items(), combinations):
        with job_named(" ".join(values)):
            settings = sibling.settings_with(rest, values)
        if (identity := _identity(settings, varied)) not in known:
            known.append(identity)
            typed = [redact(each, secret_values(settings)) for each in (*rest, *values)]
            number, config = next(numbers), _as_recorded(without_secrets(settings), record.cwd)
            added.append(JobRecord(number, str(number), "", {}, config, typed))
    console.say(f"Adding {len(added)} to the sweep's {len(jobs)} job{'s' * (len(jobs) > 1)}.")
    return record.with_jobs(_renamed([*jobs, *added], keys, saved["runtime"]["choices"]))


class _Sibling:
    def __init__(self, cwd: str | None, entry: JobRecord, hydra: Settings) -> None:
        self._overrides, self._hydra = entry.overrides or [], hydra
        self.recorded = relocated(entry.config, cwd)

    def overrides_without(self, keys: Sequence[str]) -> list[str]:
        return [each for each in self._overrides if key_of(each) not in keys]

    def settings_with(self, rest: Sequence[str], values: Sequence[str]) -> Settings:
        """Returns the record's settings, but for those that the values name or change."""
        new, old = self._compose([*rest, *values]), self._compose(self._overrides)
        typed = {".".join(key_of(value).split(".")[:2]) for value in values}
        for key, recorded in _by_key(self.recorded).items():
            if key in new and key not in typed and new[key] == old.get(key):
                new[key] = recorded
        return _nested(new)

    def _compose(self, overrides: Sequence[str]) -> Settings:
        given = [o for o in overrides if key_of(o) != "resume" and REDACTED not in o]
        if RESUMED in given:  # The sweep began from a run's settings, which the record has too.
            before = given[: given.index(RESUMED)]
            given = given[len(before) + 1 :]
            given = [*before, *starting_from(self.recorded, given), *given]
        folders, name = saved_config_dirs(self._hydra), self._hydra["job"]["config_name"]
        return _by_key(json.loads(json.dumps(asdict(compose_config(given, folders, name)))))


def _with_shared_changes(
    sweep: Path, cwd: str | None, jobs: Sequence[JobRecord]
) -> list[JobRecord]:
    """Writes into all entries what every job that has begun has changed alike since its start."""
    changes = []
    for entry in (entry for entry in jobs if status_if_begun(sweep / entry.folder)):
        recorded = _by_key(relocated(entry.config, cwd))
        actual = _by_key(_as_recorded(starting_settings(sweep / entry.folder), cwd))
        changes.append({k: v for k, v in actual.items() if recorded.get(k, v) != v})
    first = changes[0] if changes else {}
    shared = {k: v for k, v in first.items() if all((k, v) in each.items() for each in changes)}
    # No resume can change the adapter's keys. They differ where adapter.path has filled them in.
    for key in ("resume", "adapter.rank", "adapter.alpha", "adapter.targets"):
        shared.pop(key, None)
    return [replace(entry, config=_nested(_by_key(entry.config) | shared)) for entry in jobs]


def _identity(settings: Settings, varied: Sequence[str]) -> Settings:
    """Returns what is equal for two jobs only if one of them would be a repeat."""
    identity: Settings = by_dotted_key(anchored(without_secrets(settings), str(Path.cwd())))
    for key in (key for key in keys_with(Trait.PATH) if os.path.exists(identity.get(key) or "")):
        identity[key] = os.path.realpath(identity[key])
    return {
        key: value
        for key, value in identity.items()
        if not (key == "resume" or has_trait(key, Trait.ALL_JOBS)) or key.startswith(tuple(varied))
    }


def _as_recorded(settings: Settings, cwd: str | None) -> Settings:
    """Makes paths absolute, unless the sweep was started in the current folder."""
    return settings if cwd == str(Path.cwd()) else anchored(settings, str(Path.cwd()))


def _by_key(settings: Settings) -> Settings:
    """Flattens sections only, so that a setting that holds a dict stays one value."""
    flat: Settings = {}
    for name, value in settings.items():
        is_section = isinstance(value, dict)
        flat |= {f"{name}.{k}": v for k, v in value.items()} if is_section else {name: value}
    return flat


def _nested(flat: Settings) -> Settings:
    settings: Settings = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (settings.setdefault(section, {}) if section else settings)[name] = value
    return settings


def _with_overrides(jobs: Sequence[JobRecord], hydra: Settings) -> list[JobRecord]:
    if all(entry.overrides is not None for entry in jobs):
        return list(jobs)
    first = grid(given_overrides(hydra))
    return [replace(entry, overrides=entry.overrides or first[entry.number]) for entry in jobs]


def _renamed(
    jobs: Sequence[JobRecord], keys: Sequence[str], choices: Mapping[str, str]
) -> list[JobRecord]:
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
