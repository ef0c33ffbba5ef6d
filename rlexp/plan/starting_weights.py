"""Starts a new run from another run's weights, where `model.name` is a run or a checkpoint.

They are exported into the new run's folder, as its reference and its resumes need them for longer
than the other run keeps a checkpoint. From then on they are a model folder like any other.
"""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rlexp import console
from rlexp.checkpoints.export.model import ExportOptions, export
from rlexp.checkpoints.folder import EXPORT_MANIFEST, MODEL, START_MODEL, Checkpoint, run_of
from rlexp.checkpoints.source import SourceRecord, open_saved_model
from rlexp.config.schema import Config
from rlexp.errors import UsageError
from rlexp.modeling.source import ModelSource, open_model
from rlexp.plan.adapters import with_peft_folder
from rlexp.plan.evaluation import saved_checkpoint, with_own_kwargs
from rlexp.tracking.folder import read_object

if TYPE_CHECKING:
    from rlexp.plan.planner import Plan


@dataclass(frozen=True)
class StartingModel:
    config: Config  # with what a saved run or a PEFT folder stands for written out
    source: ModelSource | None = None  # None is `model.name` as an ordinary model
    origin: Checkpoint | None = None  # the checkpoint that has yet to be exported


def find_starting_model(
    config: Config, start: Checkpoint | None = None, *, trains: bool = True
) -> StartingModel:
    """Settles what `model.name` stands for. Unless the run `trains`, no weight is verified."""
    config, trust = with_peft_folder(config, trains=trains), config.model.trust_remote_code
    if exported := _earlier_export(config, start):
        return StartingModel(config, open_model(str(exported), trust_remote_code=trust))
    if not (origin := saved_checkpoint(config.model.name, verify=trains)):
        return StartingModel(config)
    if start:
        raise UsageError(
            f"model.name={config.model.name} is a run or a checkpoint, and the resumed run has no "
            f"{START_MODEL}/ that was made from it. `rlexp export` it with --dtype float32, and "
            "give the export as model.name."
        )
    if config.model.quantize and config.adapter.name != "none":
        console.warn(
            f"model.quantize=nf4 rounds the weights of {origin.path}, which can undo most of its "
            "training. To go on training an adapter, `rlexp export --adapter` it and start there."
        )
    # The run that it names may go on, so the step is recorded.
    model = replace(with_own_kwargs(config.model, origin), name=str(origin.path))
    source = open_saved_model(origin, trust_remote_code=trust)
    return StartingModel(replace(config, model=model), source, origin)


def with_exported_origin(plan: Plan, run: Path) -> Plan:
    assert plan.origin is not None
    folder, policy = run / START_MODEL, plan.policy
    if folder.exists():  # The run starts again, and from other weights.
        shutil.rmtree(folder)
    export(plan.origin, folder, ExportOptions("float32"))
    plan.origin.release()
    vision = policy.spec.vision
    if vision:  # The checkpoint, with the processor's files, may now be deleted.
        vision = replace(vision, processor=replace(vision.processor, name=str(folder)))
    source = replace(policy.source, name=str(folder), vision=vision)
    spec = replace(policy.spec, name=str(folder), vision=vision)
    exported = replace(policy, source=source, spec=spec)
    reference = exported if plan.reference is policy else plan.reference
    if reference and reference.source is policy.source:  # It is the same start, but quantised.
        reference = replace(exported, spec=replace(spec, four_bit=reference.spec.four_bit))
    return replace(plan, policy=exported, reference=reference, origin=None)


def _earlier_export(config: Config, start: Checkpoint | None) -> Path | None:
    run = run_of(Path(config.resume).expanduser().resolve()) if config.resume else None
    folders = [run / START_MODEL] if run else []
    if start:  # A fork uses that of the run which it was forked from.
        folders.append(Path(SourceRecord.read(start.path / MODEL).folder))
    for folder in (each for each in folders if os.path.exists(each / EXPORT_MANIFEST)):
        if read_object(folder / EXPORT_MANIFEST).get("checkpoint") == config.model.name:
            return folder
    return None
