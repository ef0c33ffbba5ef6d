"""The files that Hydra reads and writes for a job, as far as the run's record needs them."""

from pathlib import Path
from typing import Any

from rlexp.redaction import REDACTED, secret_values
from rlexp.run.compose import CONF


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


def redact_hydra_files(folder: Path, settings: Any) -> None:
    """Hydra has written the overrides as they were typed."""
    for secret in secret_values(settings):
        for file in (*folder.glob(".hydra/*.yaml"), *folder.parent.glob("multirun.yaml")):
            file.write_bytes(file.read_bytes().replace(secret.encode(), REDACTED.encode()))
