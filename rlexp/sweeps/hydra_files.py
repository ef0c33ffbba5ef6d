"""The files that Hydra reads and writes for a job, as far as the run's record needs them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from rlexp.files.redaction import ENV_SET, REDACTED, secret_values
from rlexp.plan.compose import CONF


def config_files(context: Any) -> list[Path]:
    """Returns the user's own YAML files that a job was composed from."""
    runtime = context.runtime
    folders = [Path(each.path) for each in runtime.config_sources if each.schema == "file"]
    names = [context.job.config_name]
    names += [f"{group.partition('@')[0]}/{name}" for group, name in runtime.choices.items()]
    files = (
        folder.resolve() / f"{name.removesuffix('.yaml')}.yaml"
        for folder in folders
        if folder.resolve() != CONF.resolve()
        for name in names
    )
    return [file for file in files if file.is_file()]


def redact_hydra_files(folder: Path, settings: Any, sweep: Path | None = None) -> None:
    """Takes secrets out of the files in which Hydra has written the overrides as typed."""
    files = [*folder.glob(".hydra/*.yaml"), *(sweep.glob("multirun.yaml") if sweep else ())]
    for file in files:
        written = yaml.safe_load(file.read_bytes())
        if (clean := _cleaned(written, list(secret_values(settings)))) != written:
            draft = file.with_name(f".{file.name}.{os.getpid()}")  # Other jobs may be reading it.
            draft.write_text(yaml.safe_dump(clean, sort_keys=False), encoding="utf-8")
            draft.replace(file)


def _cleaned(value: Any, secrets: Sequence[str]) -> Any:
    """Hides the secrets, and the values of all variables that hydra.job.env_set sets."""
    if isinstance(value, dict):
        return {
            key: dict.fromkeys(item, REDACTED) if key == "env_set" else _cleaned(item, secrets)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_cleaned(item, secrets) for item in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = value.replace(secret, REDACTED)
    return ENV_SET.sub(rf"\1{REDACTED}", value)
