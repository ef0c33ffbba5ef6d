"""Checkpoints as folders: made whole or not at all, checked, and pruned. It needs no torch."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from safetensors import safe_open

from rlexp.checkpoints.claims import Claim, unclaimed
from rlexp.errors import UsageError, first_line
from rlexp.process.background import leave_if_closed
from rlexp.types import Progress

# Each is written in the lowest that holds it: 2 has an adapter, 3 work in flight, 4 has factors
# on experts or routes in flight, 5 is of a model that was shown pictures, and 6 has a 4-bit base
# or Muon's momentum.
FORMAT = 6
CHECKPOINTS, MANIFEST = "checkpoints", "checkpoint.json"
WEIGHTS, OPTIMIZER, MODEL = "weights", "optimizer", "model"
SOURCE = "source.json"  # in MODEL
TRAINED_PROMPTS = "trained_prompts.bin"  # in MODEL, and so in an export: their hashes
START_MODEL = "start_model"  # in a run that began from another run's weights
EXPORT_MANIFEST = "export_manifest.json"  # in an export
BEST = "best"  # in a run: a link to its best checkpoint
WITH_TOWER = "with_tower"  # in the identity of a checkpoint whose model was loaded for pictures
_DRAFT = ".draft_"
_OPTIONAL = ("adapter", "in_flight", "four_bit")  # Earlier formats have no such fields.

Stamps = frozenset[tuple[str, int, int, int]]
Hasher = Callable[[Sequence[Path]], list[str]]  # gives each file's SHA-256


class DamagedError(Exception):
    """A checkpoint is not as it was written. The message says how."""


@dataclass(frozen=True)
class InFlight:
    """A later step's rollouts: either they are stored, or the weights to sample them from are."""

    step: int
    done: int  # the steps that those weights were trained for
    token_hashes: list[str] = field(default_factory=list)  # of its prompts, if it is stored
    version: int | None = None  # the weights' count of updates, if they are

    @property
    def folder(self) -> str:
        return f"in_flight/step_{self.step}"

    @property
    def weights(self) -> str:
        return f"in_flight/weights_{self.done}"


@dataclass(frozen=True)
class Manifest:
    step: int
    rows_drawn: int  # the position in the data
    progress: Progress
    tied: bool
    identity: dict[str, str]  # fingerprints of the model, the reference and the dataset
    config: dict[str, Any]
    adapter: dict[str, Any] | None = None  # its layers, if the weights are only an adapter's
    in_flight: Sequence[InFlight] = ()  # by step, the stored ones first
    four_bit: dict[str, Any] | None = None  # the matrices of the adapter's base that are quantised


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest
    claim: Claim | None = field(default=None, compare=False)  # keeps its run from pruning it
    notes: tuple[str, ...] = ()  # warnings about the damaged ones that were passed over for it

    def release(self) -> None:
        if self.claim:
            self.claim.release()


@contextmanager
def drafting(run: Path) -> Iterator[Path]:
    """Yields a folder that no reader takes for a checkpoint. It goes unless it is published."""
    draft = run / CHECKPOINTS / f"{_DRAFT}{secrets.token_hex(4)}"
    try:
        draft.mkdir(parents=True)
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _format(draft: Path, manifest: Manifest) -> int:
    if manifest.four_bit or manifest.config.get("train", {}).get("optimizer") == "muon":
        return 6
    if WITH_TOWER in manifest.identity:
        return 5
    layers = manifest.adapter["layers"].values() if manifest.adapter else ()
    batches = (safe_open(file, "numpy") for file in draft.glob("*/*/batch.safetensors"))
    has_routes = any("routes" in batch.keys() for batch in batches)  # noqa: SIM118 - It is no dict.
    if has_routes or any("on_parameter" in layer for layer in layers):
        return 4
    return 3 if manifest.in_flight else 2 if manifest.adapter else 1


def publish(draft: Path, manifest: Manifest, digests: dict[str, str]) -> Checkpoint:
    """Makes a draft a checkpoint. `digests` has the hashes that the ranks have taken."""
    files = {}
    for file in sorted(path for path in draft.rglob("*") if path.is_file()):
        name = file.relative_to(draft).as_posix()
        files[name] = {"bytes": file.stat().st_size, "sha256": digests.get(name) or digest(file)}
    record = {"format": _format(draft, manifest), **asdict(manifest), "files": files}
    record = {key: value for key, value in record.items() if value or key not in _OPTIONAL}
    (draft / MANIFEST).write_text(json.dumps(record | {"sha256": _seal(record)}, indent=1) + "\n")
    for path in (*draft.rglob("*"), draft):
        _flush(path)
        leave_if_closed()
    path = draft.rename(draft.with_name(f"step_{manifest.step}"))
    _flush(path.parent)
    return Checkpoint(path, manifest)


def prune(run: Path, keep: int | None, spared: Collection[int] = ()) -> None:
    """Removes all but the `keep` newest and the `spared` steps, and what a crash left half done."""
    for old in saved_steps(run)[keep:] if keep else ():
        if step_of(old) not in spared:
            with unclaimed(old / MANIFEST) as is_free:  # One that is being read goes next time.
                if is_free:  # It is renamed first, so that it goes at once.
                    old.rename(old.with_name(f"{_DRAFT}{secrets.token_hex(4)}"))
    for draft in (run / CHECKPOINTS).glob(f"{_DRAFT}*"):
        shutil.rmtree(draft, ignore_errors=True)


def link_best(run: Path, step: int | None) -> None:
    """Points RUN/best at a step's checkpoint, or removes the link if there is no such step."""
    link = run / BEST
    if step is not None:
        draft = run / CHECKPOINTS / f"{_DRAFT}{BEST}"
        draft.unlink(missing_ok=True)
        draft.symlink_to(f"{CHECKPOINTS}/step_{step}")  # It is relative, as the run may move.
        draft.replace(link)
    elif link.is_symlink():
        link.unlink()


def check_best_exists(path: Path) -> None:
    if path.name == BEST and not path.exists() and (path.parent / CHECKPOINTS).is_dir():
        kept = ", ".join(f"{CHECKPOINTS}/{each.name}" for each in saved_steps(path.parent))
        raise UsageError(
            f"There is no {path}: a run has it only with checkpoint.keep_best=1 or more. This one "
            f"has {kept or 'no checkpoint'}."
        )


def saved_steps(run: Path) -> list[Path]:
    """Returns a run's checkpoints, the newest first."""
    found = [path for path in (run / CHECKPOINTS).glob("step_*") if step_of(path) is not None]
    return sorted(found, key=lambda path: step_of(path) or 0, reverse=True)


def step_of(path: Path) -> int | None:
    match = re.fullmatch(r"step_(\d+)", path.name)
    return int(match[1]) if match else None


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).exists() or (path.is_dir() and path in saved_steps(path.parent.parent))


def run_of(path: Path) -> Path | None:
    """Returns the run folder of a run or a checkpoint, or None for one that was moved out."""
    if not is_checkpoint(path):
        return path
    return path.parent.parent if path.parent.name == CHECKPOINTS else None


def start_model_beside(checkpoint: Path, source: str) -> Path | None:
    """Finds a checkpoint's source model if that is in its run folder, which may have moved."""
    run = run_of(checkpoint) if Path(source).name == START_MODEL else None
    return run / START_MODEL if run and (run / START_MODEL).is_dir() else None


def newest_whole(
    path: Path, *, check: Sequence[str] = ("",), hasher: Hasher | None = None
) -> Checkpoint | None:
    """Returns a run's newest undamaged checkpoint, or the newest that is not after a given one.

    The content of the files whose names start as in `check` is verified, and the size of all.
    """
    check_best_exists(path)
    run, candidates = run_of(path), [path] if is_checkpoint(path) else []
    last = step_of(path) if candidates else None
    candidates += [
        p for p in (saved_steps(run) if run else ()) if not last or (step_of(p) or 0) < last
    ]
    faults = []
    for candidate in candidates:
        try:
            found = read_checkpoint(candidate, check, hasher)
        except DamagedError as error:
            faults.append(f"{candidate} is damaged: {error}.")
        else:
            return replace(
                found, notes=tuple(f"{each} Using {found.path.name}." for each in faults)
            )
    if faults:
        raise UsageError("\n".join(["There is no whole checkpoint.", *faults]))
    return None


def claim_newest(path: Path, check: Sequence[str]) -> Checkpoint | None:
    """Returns the newest whole checkpoint, which no live run prunes while the result lives."""
    while True:
        listed = saved_steps(run_of(path) or path)
        claims = {each: Claim(each / MANIFEST) for each in (path, *listed)}
        if listed == saved_steps(run_of(path) or path):  # or one was pruned before its claim
            break
    found = newest_whole(path, check=check)
    return found and replace(found, claim=claims.get(found.path) or Claim(found.path / MANIFEST))


def read_checkpoint(
    path: Path, check: Sequence[str] = ("",), hasher: Hasher | None = None
) -> Checkpoint:
    try:
        record = dict(json.loads((path / MANIFEST).read_bytes()))
        if record["format"] > FORMAT:
            raise UsageError(f"{path} is in format {record['format']}, and needs a newer rlexp.")
        if record.pop("sha256") != _seal(record):
            raise DamagedError(f"{MANIFEST} does not match its checksum")
        files = record["files"]
        sizes = {name: (path / name).stat().st_size for name in files}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(first_line(error)) from None
    for name, size in sizes.items():
        if size != files[name]["bytes"]:
            raise DamagedError(f"{name} has {size:,} bytes, not {files[name]['bytes']:,}")
    for stray in (file.relative_to(path).as_posix() for file in path.glob("*/*.safetensors")):
        if stray not in files:  # it would be read along with the rest
            raise DamagedError(f"{stray} does not belong to it")
    names = [name for name in files if name.startswith(tuple(check))]
    hashes = (hasher or digests)([path / name for name in names]) if names else []
    for name, found in zip(names, hashes, strict=True):
        if found != files[name]["sha256"]:
            raise DamagedError(f"{name} does not match its checksum")
    record = dict.fromkeys(_OPTIONAL) | record
    record["in_flight"] = tuple(InFlight(**each) for each in record["in_flight"] or ())
    record["progress"] = Progress(**record["progress"])
    return Checkpoint(path, Manifest(*(record[each.name] for each in fields(Manifest))))


def file_stamps(folder: Path, pattern: str = "**/*") -> Stamps:
    """Returns what changes whenever a file is written or replaced, without reading any."""
    stats = ((file, file.stat()) for file in folder.glob(pattern) if file.is_file())
    return frozenset((str(file), s.st_ino, s.st_size, s.st_mtime_ns) for file, s in stats)


def digests(files: Sequence[Path]) -> list[str]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(digest, files))


def digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _seal(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
