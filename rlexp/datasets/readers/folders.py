"""Decides which files of a folder belong to a dataset's split."""

import re
from collections.abc import Collection
from pathlib import Path

from rlexp.errors import UsageError
from rlexp.files import pictures
from rlexp.files.text import DECOMPRESSORS

JSON, TABLE = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv")
SUFFIXES = (*JSON, *TABLE, ".parquet")
_SPLITS = {"train", "test", "validation"}
_SYNONYMS = {"training": "train", "testing": "test"} | dict.fromkeys(
    ("valid", "val", "dev", "eval", "evaluation"), "validation"
)
_ABOUT_THE_DATA = re.compile(r"dataset_infos?\.json|(readme|licen[sc]e)(\.(md|txt|rst))?", re.I)


def uncompressed(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() in DECOMPRESSORS else file


def is_saved_dataset(folder: Path) -> bool:
    """Says whether `save_to_disk` wrote it."""
    return (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()


def is_in_splits(folder: Path) -> bool:
    saved = (folder / "dataset_dict.json").exists()
    return saved or any(_SPLITS & _words(file, folder) for file in _data_files(folder))


def subset_files(folder: Path, subset: str | None, split: str) -> list[Path]:
    if subset and (folder / subset).is_dir():
        return _split_files(folder / subset, split)
    files = _split_files(folder, split)  # a copy of just that subset
    if subset and len(parents := {file.parent.name for file in files}) > 1:
        raise UsageError(f"{folder} has no subset {subset!r}. It has {', '.join(sorted(parents))}.")
    return files


def unread_files(folder: Path, read: Collection[Path]) -> list[str]:
    known = {file.resolve() for file in read}
    files = (file for file in _files(folder) if file.suffix.lower() not in pictures.SUFFIXES)
    return [str(file.relative_to(folder)) for file in files if file.resolve() not in known]


def _files(folder: Path) -> list[Path]:
    """Lists files, except hidden ones and metadata. A symlink to a folder counts as a file."""
    return sorted(
        file
        for file in folder.rglob("*")
        if (file.is_symlink() or file.is_file())
        and not _ABOUT_THE_DATA.fullmatch(file.name)
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )


def _data_files(folder: Path) -> list[Path]:
    """Lists the files in a data format, leaving out compressed copies of one already listed."""
    files: dict[Path, Path] = {}
    for file in filter(Path.is_file, _files(folder)):
        if uncompressed(file).suffix.lower() in SUFFIXES:
            files.setdefault(uncompressed(file), file)
    return list(files.values())


def _words(file: Path, folder: Path) -> set[str]:
    return _split_name(str(uncompressed(file).relative_to(folder)))


def _split_name(name: str) -> set[str]:
    words = re.findall(r"[a-z]+|\d+", name.lower())
    return {_SYNONYMS.get(word, word) for word in words}


def _split_files(folder: Path, split: str) -> list[Path]:
    """Returns the files named for a split. `train` falls back to those named for no split."""
    files = _data_files(folder)
    wanted = _split_name(split)
    chosen = [file for file in files if wanted <= _words(file, folder)]
    if not chosen and split == "train":
        chosen = [file for file in files if not _SPLITS & _words(file, folder)]
    if not chosen:
        found = ", ".join(file.name for file in files[:5]) or f"no {', '.join(SUFFIXES)} file"
        raise UsageError(f"{folder} has no file for the split {split!r}. It has {found}.")
    return chosen
