"""Finds a dataset's rows in a file, in a folder or on the hub."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlexp.datasets.readers.arrow import batch_size, dataset_records, table_records
from rlexp.datasets.readers.folders import (
    JSON,
    SUFFIXES,
    TABLE,
    is_in_splits,
    is_saved_dataset,
    subset_files,
    uncompressed,
)
from rlexp.datasets.readers.json_text import read_json
from rlexp.datasets.readers.tables import read_table
from rlexp.datasets.rows import Row, check_depth, check_size
from rlexp.errors import UsageError, did_you_mean, first_line
from rlexp.files.text import DECOMPRESSORS, read_bytes, read_text


class ColumnarRecords(list[dict[str, Any]]):
    """Rows that were given as a `datasets.Dataset`."""


def has_splits(path: str) -> bool:
    """Says whether `path` is a hub dataset, or a folder laid out in splits."""
    local = Path(path).expanduser()
    return is_in_splits(local) if local.is_dir() else not local.exists()


def read_rows(
    path: str,
    *,
    split: str,
    subset: str | None,
    known_names: Collection[str],
    encoding: str | None = None,
) -> Iterator[Row]:
    local = Path(path).expanduser()
    if is_saved_dataset(local):
        yield from _from_datasets(str(local), split, subset, saved=True)
    elif local.exists():
        for file in local_files(path, split, subset):
            yield from _read_file(file, split, known_names, encoding)
    elif _is_hub_id(path):
        yield from _from_datasets(path, split, subset, saved=False)
    else:
        neighbours = map(str, local.parent.iterdir()) if local.parent.is_dir() else []
        raise UsageError(
            f"There is no file or folder {path}.{did_you_mean(str(local), neighbours)}"
        )


def local_files(path: str, split: str, subset: str | None) -> list[Path]:
    local = Path(path).expanduser()
    return subset_files(local, subset, split) if local.is_dir() else [local]


def has_subset(path: str, subset: str) -> bool:
    if (local := Path(path).expanduser()).exists() or not _is_hub_id(path):
        return (local / subset).is_dir()
    try:
        _datasets().load_dataset_builder(path, subset)
    except Exception:  # noqa: BLE001 - Whatever else is wrong, reading the dataset will say.
        return False
    return True


def python_rows(dataset: Any, lifted: Callable[[Row], Row], argument: str) -> list[dict[str, Any]]:
    """Checks and converts an argument of the Python API: a list of dicts or a `datasets.Dataset`.

    `lifted` takes each row's pictures out of memory, before the next row is read.
    """
    if isinstance(dataset, str | os.PathLike):
        key = "dataset.path" if argument == "dataset=" else "dataset.eval_path"
        raise UsageError(f"{argument} takes rows. For a file, set {key}={dataset}.")
    if isinstance(dataset, Mapping) or not isinstance(dataset, Iterable):
        raise UsageError(
            f"{argument} takes a list of dicts or a datasets.Dataset, not a "
            f'{type(dataset).__name__}. Of a DatasetDict, give one split, such as dataset["train"].'
        )
    # A transform of the user's is applied only when rows are read one by one.
    is_columnar = hasattr(dataset, "with_format")
    is_columnar &= getattr(dataset, "format", {}).get("type") != "custom"
    rows = ColumnarRecords() if is_columnar else []
    for number, row in enumerate(dataset_records(dataset) if is_columnar else dataset, start=1):
        if not isinstance(row, Mapping) or not all(isinstance(name, str) for name in row):
            raise UsageError(
                f"{argument}, row {number}: {row!r:.80} is not a dict of named columns."
            )
        check_depth(given := Row(dict(row), argument, number, "row"), given.columns)
        rows.append(lifted(given).columns)
    return rows


def _is_hub_id(path: str) -> bool:
    named = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path)
    is_file = path.lower().endswith((*SUFFIXES, *DECOMPRESSORS))
    return bool(named) and not is_file and not Path(path).parent.is_dir()


def _read_file(
    file: Path, split: str, known_names: Collection[str], encoding: str | None
) -> Iterator[Row]:
    suffix = uncompressed(file).suffix.lower()
    if suffix == ".parquet":
        return _read_parquet(file)
    if suffix in (*JSON, *TABLE):
        text = read_text(file, encoding, ", or set dataset.encoding, such as cp1252 or gbk")
        if suffix in JSON:
            return read_json(text, str(file), split)
        return read_table(text, str(file), known_names)
    raise UsageError(
        f"{file}: save it as one of {', '.join(SUFFIXES)}. After that may come "
        f"{', '.join(DECOMPRESSORS)}."
    )


def _read_parquet(file: Path) -> Iterator[Row]:
    import pyarrow.parquet  # slow to import, as `datasets` is

    try:
        data = file if uncompressed(file) == file else pyarrow.BufferReader(read_bytes(file))
        # With a buffer it reads page by page, and not a whole row group's column at once.
        stored = pyarrow.parquet.ParquetFile(data, buffer_size=2**20, pre_buffer=False)
        batches = stored.iter_batches(batch_size(stored.schema_arrow))
        records = (record for batch in batches for record in table_records(batch))
        yield from numbered_rows(records, str(file), columnar=True)
    except pyarrow.ArrowException as error:
        raise UsageError(f"{file} is not a whole Parquet file. {first_line(error)}") from None
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror or error}.") from None


def _datasets() -> Any:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # a request that only counts usage
    import datasets

    datasets.logging.set_verbosity_error()
    return datasets


def _from_datasets(path: str, split: str, subset: str | None, *, saved: bool) -> Iterator[Row]:
    try:
        if saved:
            found = _datasets().load_from_disk(path)
            rows = found[split] if isinstance(found, dict) else found
        else:
            rows = _from_hub(path, split, subset)
    except Exception as error:  # noqa: BLE001 - from the network, the hub and each file format
        raise UsageError(
            f"Cannot load the split {split!r} of the dataset {path}. Check the name, the subset, "
            "the split and the network, or give a local copy.\n" + first_line(error)
        ) from None
    yield from numbered_rows(dataset_records(rows), f"{path} ({split})", columnar=True)


def _from_hub(path: str, split: str, subset: str | None) -> Any:
    try:
        return _datasets().load_dataset(path, subset, split=split)
    except ValueError as error:
        if not (subset and "BuilderConfig" in str(error)):
            raise
        with suppress(FileNotFoundError):  # The parts of some, such as hh-rlhf, are only folders.
            return _datasets().load_dataset(path, data_dir=subset, split=split)
        raise


def numbered_rows(
    records: Iterable[dict[str, Any]], source: str, *, columnar: bool = False
) -> Iterator[Row]:
    for number, columns in enumerate(records, start=1):
        row = Row(columns, source, number, "row", columnar)
        check_depth(row, columns)
        check_size(row, _characters(columns))
        yield row


def _characters(cell: Any) -> int:
    """Measures a cell's text. The bytes of a picture have a limit of their own."""
    if isinstance(cell, list | dict):
        return len(cell) + sum(map(_characters, cell.values() if isinstance(cell, dict) else cell))
    return 0 if isinstance(cell, bytes) else len(str(cell))
