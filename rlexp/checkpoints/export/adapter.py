"""Writes a checkpoint's adapter as a PEFT folder. It needs nothing of the base model."""

import shutil
from contextlib import suppress
from pathlib import Path

import torch
from transformers import AutoTokenizer, PreTrainedModel

from rlexp import console
from rlexp.checkpoints.export.folder import describe, drafted
from rlexp.checkpoints.export.model import write_generation_config
from rlexp.checkpoints.export.weights import SavedWeights
from rlexp.checkpoints.folder import MODEL, SOURCE, START_MODEL, Checkpoint
from rlexp.checkpoints.source import SourceRecord
from rlexp.errors import UsageError
from rlexp.modeling.lora.adapter import AdapterSpec, layer_of, renamed
from rlexp.modeling.lora.peft_folder import write_adapter
from rlexp.modeling.lora.targets import shortest_targets
from rlexp.modeling.source import read_config
from rlexp.modeling.stored import find_origins, own_class

# With a config.json beside it, transformers would look for the base's weights in the folder too.
_OF_THE_BASE = shutil.ignore_patterns(SOURCE, "config.json")


def export_adapter(
    checkpoint: Checkpoint,
    out: Path,
    dtype: str | None = None,
    source: Path | None = None,
    card: str = "",
) -> None:
    """Writes the PEFT folder. `source` says where the base model is, if it has moved."""
    if not checkpoint.manifest.adapter:
        raise UsageError(f"{checkpoint.path} has no adapter. Export it without --adapter.")
    adapter = AdapterSpec.from_record(checkpoint.manifest.adapter)
    record, model = SourceRecord.read(checkpoint.path / MODEL), checkpoint.manifest.config["model"]
    saved, base = SavedWeights(checkpoint), str(source or record.name)
    kind = getattr(torch, dtype or "float32")
    factors = {name: factor.to(kind) for name, factor in saved.read(saved.sizes).items()}
    if whole := _own_class(checkpoint):
        names = _names_in(whole, record)
        layers = {names.get(name, name): layer for name, layer in adapter.layers.items()}
        adapter = AdapterSpec(layers, shortest_targets(layers, whole))
        factors = {renamed(name, names): factor for name, factor in factors.items()}
    with drafted(out, source or Path(record.folder)) as draft:
        shutil.copytree(checkpoint.path / MODEL, draft, ignore=_OF_THE_BASE)
        _keep_tokenizer_class(checkpoint.path / MODEL, draft)
        write_generation_config(draft, checkpoint)
        revision = None if source else model.get("revision")
        write_adapter(draft, adapter, factors, base, revision, type(whole) if whole else None)
        describe(draft, checkpoint, base, card)
    if Path(base).name == START_MODEL:
        console.warn(f"The adapter's base is {base}, in the run's folder. Keep that with it.")
    if model["tie_word_embeddings"]:
        console.warn("The run forced model.tie_word_embeddings=true. Load the base in that way.")
    console.say(f"Exported {checkpoint.path} to {out}: an adapter on {len(adapter.layers)} layers.")


def _keep_tokenizer_class(saved: Path, draft: Path) -> None:
    """Saves the tokenizer anew if its files alone would load as another class.

    transformers chooses some tokenizers by the model's config, which an adapter lacks.
    """
    with suppress(OSError, ValueError):  # One that comes with code names its class itself.
        trained, found = AutoTokenizer.from_pretrained(saved, trust_remote_code=False), None
        with suppress(ValueError):
            found = AutoTokenizer.from_pretrained(draft, trust_remote_code=False)
        if type(trained) is not type(found):
            trained.save_pretrained(draft)


def _own_class(checkpoint: Checkpoint) -> PreTrainedModel | None:
    """Returns a multimodal checkpoint's whole model, which is what PEFT's users load."""
    with suppress(UsageError):  # A model that comes with code has only the one class.
        return own_class(read_config(str(checkpoint.path / MODEL), trust_remote_code=False))
    return None


def _names_in(model: PreTrainedModel, record: SourceRecord) -> dict[str, str]:
    """Maps the trained layers to those of another class that are loaded from the same keys."""
    origins = find_origins(list(record.tensors), model)
    return {
        layer_of(ours): layer_of(theirs)
        for key, origin in {key: each for each in origins.values() for key in each.keys}.items()
        for ours, theirs in zip(record.tensors[key].names, origin.names, strict=False)
    }
