"""An export's model card: its base, data, settings and scores, and no path of this machine."""

import copy
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from rlexp.checkpoints.folder import MODEL, SOURCE, Checkpoint, run_of
from rlexp.config.keys import flatten, has_trait
from rlexp.config.mix import source_settings
from rlexp.config.paths import with_files_replaced
from rlexp.config.schema import Trait
from rlexp.files.json_lines import records
from rlexp.files.redaction import redact
from rlexp.tracking.folder import METRICS, read_object, read_status
from rlexp.tracking.scores import RANKED, held_out_names, split_metric

_HUB_ID = re.compile(r"\w[\w.-]*/[\w-]+(\.\d[\w-]*)*")
_SECTIONS = ("model.", "adapter.", "algorithm.", "dataset.", "train.")
# A card is for publishing, and these may hold private text or addresses.
_PRIVATE = re.compile(
    r"dataset\.(judge|mix|system_prompt|template)|\w+\.(task_args|chat_template_kwargs)"
)


def model_card(checkpoint: Checkpoint, title: str, *, is_adapter: bool) -> str:
    """Returns the text of README.md, with the metadata that the Hugging Face Hub reads."""
    manifest, settings = checkpoint.manifest, _public_settings(checkpoint)
    algorithm, base = settings["algorithm"]["name"], settings["model"]["name"]
    sources = [each["path"] or each["generate"] for each in source_settings(settings["dataset"])]
    metadata = {
        "library_name": "peft" if is_adapter else "transformers",
        "base_model": base if _HUB_ID.fullmatch(base) else None,
        "datasets": [each for each in sources if _HUB_ID.fullmatch(str(each))],
        "tags": ["rlexp", algorithm],
    }
    data = " and ".join(map(_code, sources))
    lines = [
        f"---\n{yaml.safe_dump({key: value for key, value in metadata.items() if value})}---\n",
        f"# {title}\n",
        f"{_kind(checkpoint, _code(base), is_adapter=is_adapter)} It was trained with rlexp, by "
        f"{algorithm.upper()} for {manifest.step:,} steps, on {data}.\n",
        f"## Scores\n\n{_scores(checkpoint)}",
        f"## Settings\n\n{_table(('Setting', 'Value'), _settings(settings))}",
    ]
    return redact("\n".join(lines))


def _kind(checkpoint: Checkpoint, base: str, *, is_adapter: bool) -> str:
    if not checkpoint.manifest.adapter:
        return f"This is a fine-tune of {base}."
    if checkpoint.manifest.four_bit:
        base += " quantised to NF4" + ("" if is_adapter else " and dequantised again")
    return f"This is a LoRA adapter{' for' if is_adapter else ', merged into'} {base}."


def _public_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the settings with only the last name of any path that is not surely a hub id."""
    run, settings = run_of(checkpoint.path), copy.deepcopy(checkpoint.manifest.config)
    cwd = read_status(run).get("cwd") if run else None
    base = read_object(checkpoint.path / MODEL / SOURCE)["name"]  # A folder's is absolute.

    def public(key: str, path: str) -> str:
        is_nowhere = cwd and os.path.isdir(cwd) and not os.path.exists(Path(cwd, path))
        is_on_hub = path == base if key == "model.name" else is_nowhere
        return path if is_on_hub and _HUB_ID.fullmatch(path) else Path(path).name

    return with_files_replaced(settings, public)


def _scores(checkpoint: Checkpoint) -> str:
    run, step = run_of(checkpoint.path), checkpoint.manifest.step
    rows = (row for row in records(run / METRICS) if row["step"] <= step) if run else ()
    if not (scored := [row for row in rows if held_out_names(row)]):
        return "No held-out scores were recorded.\n"
    ends = list({row["step"]: row for row in (scored[0], scored[-1])}.values())
    names = [
        name
        for name in held_out_names(ends[-1])
        if split_metric(name)[1] in RANKED or split_metric(name)[1].startswith("pass@")
    ]
    figures = [
        (_code(name), *(_figure(row.get(f"validation/{name}")) for row in ends)) for name in names
    ]
    return _table(("Held out", *(f"Step {row['step']:,}" for row in ends)), figures)


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _settings(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Lists those that are set, and that change what is learned."""
    samples = "group_size" in settings["algorithm"]
    sections = (*_SECTIONS, "seed", "numerics", *["sampling.", "environment."] * samples)
    return [
        (_code(key), _code(value))
        for key, value in flatten(settings).items()
        if key.startswith(sections) and not _PRIVATE.match(key)
        if value is not None and not has_trait(key, Trait.LAYOUT)
    ]


def _code(value: Any) -> str:
    """Shows a value as text, whatever marks it has."""
    text = " ".join((value if isinstance(value, str) else json.dumps(value)).split())
    return "`" + text.replace("`", "'").replace("|", "\\|") + "`"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
