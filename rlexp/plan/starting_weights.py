"""Starts a new run from another run's weights, where `model.name` is a run or a checkpoint.

They are exported into the new run's folder, as its reference and its resumes need them for longer
than the other run keeps a checkpoint. From then on they are a model folder like any other.
"""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rlexp.checkpoints.export.model import ExportOptions, export
from rlexp.checkpoints.folder import EXPORT_MANIFEST, MODEL, START_MODEL, Checkpoint, run_of
from rlexp.checkpoints.source import SourceRecord, open_saved_model
from rlexp.config.schema import Config
from rlexp.errors import UsageError
from rlexp.modeling.source import ModelSource, open_model
from rlexp.plan.evaluation import saved_checkpoint
from rlexp.tracking.folder import read_object

if TYPE_CHECKING:
    from rlexp.plan.planner import Plan


def find_origin(
    config: Config, start: Checkpoint | None, notes: list[str]
) -> tuple[ModelSource | None, Checkpoint | None]:
    """Returns the model to plan with, and the checkpoint if that has yet to be exported.

    Both are None for an ordinary model.
    """
    trust = config.model.trust_remote_code
    if exported := _earlier_export(config, start):
        return open_model(str(exported), trust_remote_code=trust), None
    if not (origin := saved_checkpoint(config.model.name, notes)):
        return None, None
    if start:
        raise UsageError(
            f"model.name={config.model.name} is a run or a checkpoint, and the resumed run has no "
            f"{START_MODEL}/ that was made from it. `rlexp export` it with --dtype float32, and "
            "give the export as model.name."
        )
    return open_saved_model(origin, trust_remote_code=trust), origin


def with_exported_origin(plan: Plan, run: Path) -> Plan:
    assert plan.origin is not None
    folder, policy = run / START_MODEL, plan.policy
    if folder.exists():  # The run starts again, and from other weights.
        shutil.rmtree(folder)
    export(plan.origin, folder, ExportOptions("float32"))
    plan.origin.release()
    source, spec = replace(policy.source, name=str(folder)), replace(policy.spec, name=str(folder))
    exported = replace(policy, source=source, spec=spec)
    reference = exported if plan.reference is policy else plan.reference
    return replace(plan, policy=exported, reference=reference, origin=None)


def _earlier_export(config: Config, start: Checkpoint | None) -> Path | None:
    run = run_of(Path(config.resume).expanduser().resolve()) if config.resume else None
    folders = [run / START_MODEL] if run else []
    if start:  # A fork uses that of the run which it was forked from.
        folders.append(Path(SourceRecord.read(start.path / MODEL).folder))
    for folder in (each for each in folders if (each / EXPORT_MANIFEST).exists()):
        if read_object(folder / EXPORT_MANIFEST).get("checkpoint") == config.model.name:
            return folder
    return None
