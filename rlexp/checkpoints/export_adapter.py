"""Writes a checkpoint's adapter as a PEFT folder. It needs nothing of the base model."""

import shutil
from pathlib import Path

import torch

from rlexp import console
from rlexp.checkpoints.export_folder import drafted, write_manifest
from rlexp.checkpoints.folder import MODEL, SOURCE, START_MODEL, Checkpoint
from rlexp.checkpoints.source import SourceRecord
from rlexp.checkpoints.trained import SavedWeights
from rlexp.errors import UsageError
from rlexp.modeling.lora import AdapterSpec
from rlexp.modeling.peft_folder import write_adapter

# With a config.json beside it, transformers would look for the base's weights in the folder too.
_OF_THE_BASE = shutil.ignore_patterns(SOURCE, "config.json", "generation_config.json")


def export_adapter(
    checkpoint: Checkpoint, out: Path, dtype: str | None = None, source: Path | None = None
) -> None:
    """`source` says where the base model is, if it has moved."""
    if not checkpoint.manifest.adapter:
        raise UsageError(f"{checkpoint.path} has no adapter. Export it without --adapter.")
    adapter = AdapterSpec.from_record(checkpoint.manifest.adapter)
    record, model = SourceRecord.read(checkpoint.path / MODEL), checkpoint.manifest.config["model"]
    saved, base = SavedWeights(checkpoint), str(source or record.name)
    kind = getattr(torch, dtype or "float32")
    factors = {name: factor.to(kind) for name, factor in saved.read(saved.sizes).items()}
    with drafted(out, source or Path(record.folder)) as draft:
        shutil.copytree(checkpoint.path / MODEL, draft, ignore=_OF_THE_BASE)
        write_adapter(draft, adapter, factors, base, None if source else model.get("revision"))
        write_manifest(draft, checkpoint, base)
    if Path(base).name == START_MODEL:
        console.warn(f"The adapter's base is {base}, in the run's folder. Keep that with it.")
    if model["tie_word_embeddings"]:
        console.warn("The run forced model.tie_word_embeddings=true. Load the base in that way.")
    console.say(f"Exported {checkpoint.path} to {out}: an adapter on {len(adapter.layers)} layers.")
