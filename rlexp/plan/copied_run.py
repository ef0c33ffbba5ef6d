"""A run folder that was copied: its own copies stand in for the user's files that are not here.

Code from a run folder may be anyone's, so it runs only on the word of whoever resumes or scores it.
"""

import os
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlexp import console
from rlexp.checkpoints.folder import digest
from rlexp.config.paths import with_files_replaced
from rlexp.config.schema import Config
from rlexp.errors import UsageError
from rlexp.files.redaction import REDACTED
from rlexp.tracking.folder import PROVENANCE
from rlexp.tracking.stretches import Stretch, read_stretches
from rlexp.usercode.sources import Sources


def with_own_copies(
    settings: dict[str, Any], run: Path, stretches: Sequence[Stretch]
) -> dict[str, Any]:
    """Points stored settings at the run's copy of each file that is gone. It runs nothing."""

    def held(_key: str, path: str) -> str:
        for stretch in reversed(stretches):
            original = Path(stretch.cwd or "", os.path.expanduser(path))
            if os.path.exists(original):  # It may be in a folder that this user cannot read.
                break
            if (record := _record_of(original, stretch)) and (run / record["copy"]).is_file():
                has_moved = os.path.isfile(path) and digest(Path(path)) == record["sha256"]
                return path if has_moved else str(run / record["copy"])
        return path

    return with_files_replaced(settings, held)


def check_trusted(config: Config, chosen: Collection[str]) -> None:
    """Refuses code from a run folder, unless the user has named it or said that it is trusted."""

    def check(key: str, path: str) -> str:
        file, is_allowed = Path(path), key in chosen or config.trust_run_code
        if file.suffix == ".py" and not is_allowed and _run_holding(file):
            raise UsageError(
                f"The file that the run had as {key} is not here, and the run holds a copy: "
                f"{file}. That is code from whoever made the run. Read its folder and add "
                f"trust_run_code=true, or name a file of your own with {key}."
            )
        return path

    with_files_replaced(asdict(config), check)


def check_copies(sources: Sources) -> None:
    """Warns of code from a run folder that was edited, and refuses it if it lacks a secret."""
    for file in map(Path, sources):
        stretches = read_stretches(run) if (run := _run_holding(file)) else []
        records = (each for stretch in stretches for each in stretch.files.values())
        known = [each["sha256"] for each in records if file.match(each.get("copy", "/"))]
        if not known or digest(file) in known:
            continue
        if REDACTED.encode() in sources[str(file)]:
            raise UsageError(
                f"{file} has {REDACTED} where the run's own file had what looked like a secret. "
                "Write the value in, or name the original file."
            )
        console.warn(f"{file} has been edited since the run had it.")


def _record_of(original: Path, stretch: Stretch) -> dict[str, str] | None:
    """Finds a file by its path or, where a link led to it, by a name that no other has."""
    copied = {Path(path): each for path, each in stretch.files.items() if "copy" in each}
    alike = [each for path, each in copied.items() if path.name == original.name]
    return copied.get(original.resolve()) or (alike[0] if len(alike) == 1 else None)


def _run_holding(file: Path) -> Path | None:
    run = next((each.parent for each in file.parents if each.name == PROVENANCE), None)
    return run if run and read_stretches(run) else None
