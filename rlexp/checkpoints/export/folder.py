"""An export's folder: it appears only when it is whole, and may take an earlier export's place."""

import glob
import json
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rlexp import console
from rlexp.checkpoints.claims import Claim, unclaimed
from rlexp.checkpoints.folder import EXPORT_MANIFEST, TRAINED_PROMPTS, Checkpoint, digest
from rlexp.config.mix import dataset_title
from rlexp.errors import RunError, UsageError, first_line

CARD, _SPARE_CARD = "README.md", "README.new.md"
_IN_USE = "in_use"  # beside a draft
# What an export may write. Any of these that was left over would be taken for part of the new one.
_EXPORTED = (
    *(
        "model-?????-of-?????.safetensors",
        "model.safetensors.index.json",
        "adapter_model.safetensors",
    ),
    *("config.json", "adapter_config.json", "generation_config.json", "*processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "chat_template.*"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", TRAINED_PROMPTS),
)


def check_vacant(out: Path, *, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not (out / EXPORT_MANIFEST).is_file():
        only = " --overwrite replaces only an earlier export." if overwrite else ""
        raise UsageError(f"{out} is in use. Choose a new or empty folder.{only}")
    if not overwrite:
        raise UsageError(f"{out} is in use. Choose a new or empty folder, or add --overwrite.")


@contextmanager
def drafted(out: Path, source: Path) -> Iterator[Path]:
    """Yields a path for the export of a model that was trained from `source`, and moves it."""
    if out.resolve() == source.resolve():
        raise UsageError(f"{out} is the model that this run started from, and still needs.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(out)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
            Path(scratch, _IN_USE).touch()
            claim = Claim(Path(scratch, _IN_USE))
            yield (draft := Path(scratch, "model"))
            if (out / EXPORT_MANIFEST).exists():
                _replace(out, draft)
            else:
                draft.rename(out)
            claim.release()
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {out} ({first_line(error)}).") from None


def describe(folder: Path, checkpoint: Checkpoint, source: str, card: str, **more: Any) -> None:
    """Writes the manifest, for rlexp, and any model card, for people.

    An export with a card may be published, so it names no folder of this machine.
    """
    origin = {"checkpoint": str(checkpoint.path), "source": source}
    origin["dataset"] = dataset_title(checkpoint.manifest.config["dataset"])
    record: dict[str, Any] = {"step": checkpoint.manifest.step}
    if card:
        origin = {key: " + ".join(map(_public, text.split(" + "))) for key, text in origin.items()}
        (folder / CARD).write_text(card, "utf-8")
        record["card_sha256"] = digest(folder / CARD)
    if checkpoint.manifest.four_bit:  # The setting is null if the source is itself in NF4.
        record["quantize"] = checkpoint.manifest.config["model"]["quantize"]
    if options := checkpoint.manifest.config["model"].get("processor_kwargs"):
        more["processor_kwargs"] = options
    write_json(folder / EXPORT_MANIFEST, record | origin | more)


def _public(path: str) -> str:
    return Path(path).name if Path(path).is_absolute() else path


def write_json(file: Path, record: dict[str, Any]) -> None:
    file.write_text(json.dumps(record, indent=2, sort_keys=True) + "\n")


def _remove_abandoned(out: Path) -> None:
    """Removes the hidden folders that killed exports to the same place have left."""
    for folder in out.parent.glob(f".{glob.escape(out.name)}.{'?' * 8}/"):
        if (names := {each.name for each in folder.iterdir()}) and names <= {_IN_USE, "model"}:
            with unclaimed(folder / _IN_USE) as is_free:
                if is_free:
                    shutil.rmtree(folder, ignore_errors=True)


def _replace(out: Path, draft: Path) -> None:
    """Swaps the folders, and keeps what the user has added to the old one."""
    written = json.loads((out / EXPORT_MANIFEST).read_bytes()).get("card_sha256")
    if (out / CARD).is_file() and digest(out / CARD) != written:
        (draft / CARD).rename(draft / _SPARE_CARD)
        console.warn(f"{out / CARD} has your own text, so the new model card is {_SPARE_CARD}.")
    earlier = out.rename(out.with_name(f"{out.name}.replaced_{secrets.token_hex(4)}"))
    draft.rename(out)
    for entry in list(earlier.iterdir()):
        if not (out / entry.name).exists() and not any(map(entry.match, _EXPORTED)):
            entry.rename(out / entry.name)
    shutil.rmtree(earlier)
