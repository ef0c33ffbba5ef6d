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


def redact_hydra_files(folder: Path, settings: Any, sweep: Path | None = None) -> None:
    """Takes secrets out of the files in which Hydra has written the overrides as typed."""
    files = [*folder.glob(".hydra/*.yaml"), *(sweep.glob("multirun.yaml") if sweep else ())]
    for secret in secret_values(settings):
        for file in files:
            if secret.encode() in (text := file.read_bytes()):
                file.write_bytes(text.replace(secret.encode(), REDACTED.encode()))
