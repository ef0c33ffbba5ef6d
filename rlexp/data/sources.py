"""Finds a dataset's rows in a file, in a folder or on the hub."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlexp.data.json_files import read_json
from rlexp.data.rows import Row, check_depth, check_size, line_error
from rlexp.data.table_files import read_table
from rlexp.errors import UsageError, did_you_mean, first_line

_JSON, _TABLE = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv")
_SUFFIXES = (*_JSON, *_TABLE, ".parquet")
_SPLITS = {"train", "test", "validation"}
_SYNONYMS = {"training": "train", "testing": "test"} | dict.fromkeys(
    ("valid", "val", "dev", "eval", "evaluation"), "validation"
)
_NOT_DATA = {"dataset_info.json", "dataset_infos.json"}


def has_splits(path: str) -> bool:
    """Whether `path` is a hub dataset, or a folder laid out in splits."""
    local = Path(path).expanduser()
    if local.is_dir():
        saved = (local / "dataset_dict.json").exists()
        return saved or any(_SPLITS & _words(file, local) for file in _data_files(local))
    return not local.exists()


def read_rows(
    path: str, *, split: str, subset: str | None, known_names: Collection[str]
) -> Iterator[Row]:
    local = Path(path).expanduser()
    if (local / "state.json").exists() or (local / "dataset_dict.json").exists():
        yield from _from_datasets(str(local), split, subset, saved=True)
    elif local.is_dir():
        for file in _subset_files(local, subset, split):
            yield from _read_file(file, split, known_names)
    elif local.exists():
        yield from _read_file(local, split, known_names)
    elif _is_hub_id(path):
        yield from _from_datasets(path, split, subset, saved=False)
    else:
        neighbours = map(str, local.parent.iterdir()) if local.parent.is_dir() else []
        raise UsageError(
            f"There is no file or folder {path}.{did_you_mean(str(local), neighbours)}"
        )


def python_rows(dataset: Any) -> list[dict[str, Any]]:
    """Takes a list of dicts or a `datasets.Dataset`, as the Python API is given one."""
    if isinstance(dataset, str | os.PathLike):
        raise UsageError(f"dataset= takes rows. For a file, set dataset.path={dataset}.")
    if isinstance(dataset, Mapping) or not isinstance(dataset, Iterable):
        raise UsageError(
            f"dataset= takes a list of dicts or a datasets.Dataset, not a {type(dataset).__name__}."
            ' Of a DatasetDict, give one split, such as dataset["train"].'
        )
    # A transform of the user's is applied only when rows are read one by one.
    if hasattr(dataset, "with_format") and getattr(dataset, "format", {}).get("type") != "custom":
        return list(_dataset_records(dataset))
    rows = list(dataset)
    for number, row in enumerate(rows, start=1):
        if not isinstance(row, Mapping) or not all(isinstance(name, str) for name in row):
            raise UsageError(f"dataset=, row {number}: {row!r:.80} is not a dict of named columns.")
        check_depth(Row({}, "dataset=", number, "row"), dict(row))
    return [dict(row) for row in rows]


def _is_hub_id(path: str) -> bool:
    named = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path)
    return bool(named) and not path.lower().endswith(_SUFFIXES) and not Path(path).parent.is_dir()


def _data_files(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.rglob("*")
        if file.is_file()
        and file.suffix.lower() in _SUFFIXES
        and file.name not in _NOT_DATA
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )


def _words(file: Path, folder: Path) -> set[str]:
    return _split_name(str(file.relative_to(folder)))


def _split_name(name: str) -> set[str]:
    words = re.findall(r"[a-z]+|\d+", name.lower())
    return {_SYNONYMS.get(word, word) for word in words}


def _subset_files(folder: Path, subset: str | None, split: str) -> list[Path]:
    if subset and (folder / subset).is_dir():
        return _split_files(folder / subset, split)
    files = _split_files(folder, split)  # a copy of just that subset
    if subset and len(parents := {file.parent.name for file in files}) > 1:
        raise UsageError(f"{folder} has no subset {subset!r}. It has {', '.join(sorted(parents))}.")
    return files


def _split_files(folder: Path, split: str) -> list[Path]:
    """The files named for the split; where none is, those that are named for no other."""
    files = _data_files(folder)
    wanted = _split_name(split)
    chosen = [file for file in files if wanted <= _words(file, folder)]
    if not chosen and split == "train":
        chosen = [file for file in files if not _SPLITS & _words(file, folder)]
    if not chosen:
        found = ", ".join(file.name for file in files[:5]) or f"no {', '.join(_SUFFIXES)} file"
        raise UsageError(f"{folder} has no file for the split {split!r}. It has {found}.")
    return chosen


def _read_file(file: Path, split: str, known_names: Collection[str]) -> Iterator[Row]:
    suffix = file.suffix.lower()
    try:
        if suffix == ".parquet":
            yield from _read_parquet(file)
        elif suffix in _JSON:
            yield from read_json(_text(file), str(file), split)
        elif suffix in _TABLE:
            yield from read_table(_text(file), str(file), known_names)
        else:
            raise UsageError(f"{file}: save it as one of {', '.join(_SUFFIXES)}.")
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror or error}.") from None


def _text(file: Path) -> str:
    data = file.read_bytes()
    encoding = json.detect_encoding(data)  # UTF-8, -16 or -32, with or without a mark
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = data.decode("cp1252", errors="replace")
        # Read as Windows-1252, a Unicode file with one bad byte would turn into nonsense.
        if encoding != "utf-8" or "\ufffd" in text or not data.decode(errors="ignore").isascii():
            line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
            cause = "the text is in an unknown or mixed encoding. Save the file as UTF-8."
            raise line_error(str(file), line, cause) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_parquet(file: Path) -> Iterator[Row]:
    import pyarrow.parquet  # slow to import, as `datasets` is

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches()
        yield from numbered_rows(
            (row for batch in batches for row in _arrow_rows(batch)), str(file)
        )
    except pyarrow.ArrowException as error:
        raise UsageError(f"{file} is not a whole Parquet file. {first_line(error)}") from None


def _arrow_rows(table: Any) -> list[dict[str, Any]]:
    for index, field in enumerate(table.schema):
        if str(field.type) == "float":  # widened directly, a 32-bit 0.1 is 0.10000000149
            widened = table.column(index).cast("string").cast("float64")
            table = table.set_column(index, field.name, widened)
    return table.to_pylist()


def _from_datasets(path: str, split: str, subset: str | None, *, saved: bool) -> Iterator[Row]:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # a request that only counts usage
    import datasets

    datasets.logging.set_verbosity_error()
    try:
        if saved:
            found = datasets.load_from_disk(path)
            rows = found[split] if isinstance(found, dict) else found
        else:
            rows = datasets.load_dataset(path, subset, split=split)
    except Exception as error:  # noqa: BLE001 - from the network, the hub and each file format
        raise UsageError(
            f"Cannot load the split {split!r} of the dataset {path}. Check the name, "
            "dataset.subset, dataset.split and the network, or give dataset.path a local copy.\n"
            + first_line(error)
        ) from None
    yield from numbered_rows(_dataset_records(rows), f"{path} ({split})")


def _dataset_records(dataset: Any) -> Iterator[dict[str, Any]]:
    for table in dataset.with_format("arrow").iter(batch_size=10_000):
        yield from _arrow_rows(table)


def numbered_rows(records: Iterable[dict[str, Any]], source: str) -> Iterator[Row]:
    for number, columns in enumerate(records, start=1):
        row = Row(columns, source, number, "row")
        check_depth(row, columns)
        check_size(row, sum(len(str(value)) for value in columns.values()))
        yield row
