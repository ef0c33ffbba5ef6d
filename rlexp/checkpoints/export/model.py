"""Writes a checkpoint as a Hugging Face model folder, one shard at a time."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from rlexp import console
from rlexp.checkpoints.export.contents import Contents, Unit
from rlexp.checkpoints.export.folder import describe, drafted, write_json
from rlexp.checkpoints.folder import EXPORT_MANIFEST, MODEL, SOURCE, Checkpoint
from rlexp.checkpoints.source import open_saved_model
from rlexp.errors import UsageError
from rlexp.modeling.source import silence_libraries

_MOST_LOST = 0.5  # of what training changed, by norm
_MOST_LOST_OF_FLOAT32 = 0.1


@dataclass(frozen=True)
class ExportOptions:
    dtype: str | None = None  # None is float32, or the source's after a run in bfloat16
    strict: bool = False
    source: Path | None = None  # where the source model is now, if it has moved
    shard_mb: float = 2048
    card: str = ""  # the text of README.md


@dataclass
class _Rounding:
    """Sums the squared norms of what training changed, and of what a cast rounds away."""

    changed: float = 0
    lost: float = 0

    def add(self, trained: Tensor, cast: Tensor, original: Tensor) -> None:
        if cast.is_floating_point():
            for rows in zip(
                *(t.flatten().split(2**22) for t in (trained, cast, original)), strict=True
            ):
                self.changed += float((rows[0] - rows[2]).square().sum())
                self.lost += float((rows[0] - rows[1]).square().sum())

    @property
    def share(self) -> float:
        return (self.lost / self.changed) ** 0.5 if self.changed else 0


def export(checkpoint: Checkpoint, out: Path, options: ExportOptions) -> None:
    silence_libraries()
    adapter = checkpoint.manifest.adapter
    # Such a run computed with all that training changed, so in 16 bits it would score otherwise.
    needs_float32 = adapter or checkpoint.manifest.identity.get("dtype") != "bfloat16"
    if needs_float32 and not options.dtype:
        options = replace(options, dtype="float32")
    dtype = getattr(torch, options.dtype) if options.dtype else None
    contents = Contents(checkpoint, dtype, options.source)
    if not dtype and (reason := _case_for_float32(contents)):
        console.warn(f"Writing float32, since {reason}. --dtype chooses another.")
        options = replace(options, dtype="float32")
        contents = Contents(checkpoint, torch.float32, options.source)
    if contents.missing:
        text = (
            f"{len(contents.missing)} tensors were never loaded for training, and the source "
            f"{contents.record.name} is gone or no longer has them (--source names a copy):"
        ) + "".join(f"\n  {key}" for key in contents.missing)
        if options.strict:
            raise UsageError(text)
        console.warn(f"{text}\nAll else is exported, and {EXPORT_MANIFEST} lists them.")
    needed = options.source or Path(contents.record.folder)
    base = contents.record.name
    copied = [key for unit in contents.units if not unit.names for key in unit.dtypes]
    with drafted(out, needed) as draft:
        rounding = _write(checkpoint, contents, draft, options)
        describe(draft, checkpoint, base, options.card, copied=copied, missing=contents.missing)
    if rounding.share > (_MOST_LOST_OF_FLOAT32 if needs_float32 else _MOST_LOST):
        console.warn(
            f"Casting to the export's dtype rounds away {rounding.share:.0%} of what training "
            "changed, by norm. Export with --dtype float32 to keep it."
        )
    total = sum(len(unit.dtypes) for unit in contents.units)
    counts = f"{total - len(copied)} tensors trained, {len(copied)} copied"
    if adapter:
        merged = len(adapter["layers"])
        counts = f"{total} tensors in {options.dtype}, {merged} with the adapter merged in"
    console.say(f"Exported {checkpoint.path} to {out}: {counts}.")
    if checkpoint.manifest.four_bit:
        console.say(f"Its base is {base} as the run had it: quantised to NF4, and so rounded.")


def _case_for_float32(contents: Contents) -> str | None:
    """Returns why the export should be float32, or None if the source's dtype loses little."""
    narrow = [
        unit
        for unit in contents.units
        if unit.names and any(t.is_floating_point and t.itemsize < 4 for t in unit.dtypes.values())
    ]
    if any(contents.original(key) is None for unit in narrow[:1] for key in unit.dtypes):
        return "without the source model it is unknown how much its dtype would round away"
    rounding = _Rounding()
    for unit in console.progress("measuring", "tensor", narrow):
        _tensors(contents, [unit], rounding)
    if rounding.share <= _MOST_LOST:
        return None
    return f"the source's dtype would round away {rounding.share:.0%} of what training changed"


def _write(
    checkpoint: Checkpoint, contents: Contents, folder: Path, options: ExportOptions
) -> _Rounding:
    shutil.copytree(checkpoint.path / MODEL, folder, ignore=shutil.ignore_patterns(SOURCE))
    _write_config(folder, checkpoint.manifest.tied, options.dtype)
    write_generation_config(folder, checkpoint)
    shards, rounding, files = (
        _shards(contents.units, options.shard_mb * 2**20),
        _Rounding(),
        dict[str, str](),
    )
    for number, shard in enumerate(console.progress("exporting", "shard", shards), start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(_tensors(contents, shard, rounding), folder / file, {"format": "pt"})
        (folder / file).chmod((folder / "config.json").stat().st_mode)  # it is saved as 0600
        files |= {key: file for unit in shard for key in unit.dtypes}
    size = sum(unit.size for unit in contents.units)
    write_json(
        folder / "model.safetensors.index.json",
        {"metadata": {"total_size": size}, "weight_map": files},
    )
    return rounding


def _tensors(contents: Contents, shard: Sequence[Unit], rounding: _Rounding) -> dict[str, Tensor]:
    tensors = {}
    for unit in shard:
        trained = contents.trained(unit) if unit.names else {}
        for key, dtype in unit.dtypes.items():
            original = contents.original(key)
            values = trained.get(key, original)
            assert values is not None
            # A fused tensor's parts are views of it, which safetensors does not take.
            copy = len(unit.dtypes) > 1
            tensors[key] = values.to(dtype, copy=copy).contiguous()
            if original is not None and dtype != values.dtype:
                rounding.add(values, tensors[key], contents.as_computed(key, original))
    return tensors


def _shards(units: Sequence[Unit], limit: float) -> list[list[Unit]]:
    shards: list[list[Unit]] = []
    room = 0.0
    for unit in units:
        if not shards or unit.size > room:
            shards.append([])
            room = limit
        shards[-1].append(unit)
        room -= unit.size
    return shards


def _write_config(folder: Path, tied: bool, dtype: str | None) -> None:
    """Edits the source's config.json, so that settings unknown to transformers are kept."""
    config = json.loads((folder / "config.json").read_bytes())
    for part in (config, config.get("text_config") or {}):
        part["tie_word_embeddings"] = tied
        part.pop("quantization_config", None)  # An export holds the dequantised weights.
        if dtype:
            part |= dict.fromkeys({"dtype"} | part.keys() & {"torch_dtype"}, dtype)
    write_json(folder / "config.json", config)


def write_generation_config(folder: Path, checkpoint: Checkpoint) -> None:
    """Adds the chat template's end of turn, which a base model's generation config lacks."""
    saved, file = checkpoint.path / MODEL, folder / "generation_config.json"
    if not file.exists():
        model = json.loads((saved / "config.json").read_bytes())
        keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        write_json(file, {key: model[key] for key in keys if key in model})
    try:
        stop_ids = frozenset(map(int, checkpoint.manifest.identity.get("stop_ids", "").split()))
        stop_ids = stop_ids or open_saved_model(checkpoint, trust_remote_code=False).end_ids
    except UsageError:
        console.warn(
            "The tokenizer cannot be loaded without running the model's own code, so check that "
            "eos_token_id in generation_config.json has the chat template's end of turn."
        )
        return
    config = json.loads(file.read_bytes())
    stated = config.get("eos_token_id")
    known = [i for i in (stated if isinstance(stated, list) else [stated]) if i is not None]
    if missing := sorted(stop_ids - set(known)):
        write_json(file, config | {"eos_token_id": known + missing})
