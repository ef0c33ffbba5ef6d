"""Turns Arrow tables, as Parquet files and `datasets` hold them, into rows of Python values."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from rlexp.datasets.rows import WrittenFloat


def dataset_records(dataset: Any) -> Iterator[dict[str, Any]]:
    size = batch_size(dataset.features.arrow_schema if dataset.features else ())
    for table in dataset.with_format("arrow").iter(batch_size=size):
        yield from table_records(table)


def batch_size(schema: Any) -> int:
    """Returns how many rows to read at once, which is few where they may hold pictures."""
    return 64 if any("binary" in str(field.type) for field in schema) else 10_000


def table_records(table: Any) -> list[dict[str, Any]]:
    for index, field in enumerate(table.schema):
        if str(field.type) == "float":  # widened directly, a 32-bit 0.1 is 0.10000000149
            widened = table.column(index).cast("string").cast("float64")
            table = table.set_column(index, field.name, widened)
    records = table.to_pylist()
    for field in table.schema:
        if "arrow.json" in str(field.type):  # `datasets` stores mixed types as JSON.
            decode = _json_decoder(field.type)
            for record in records:
                record[field.name] = decode(record[field.name])
    return records


def _json_decoder(kind: Any) -> Callable[[Any], Any]:
    """Returns a function that parses the JSON within a value of an Arrow type."""
    fields = {kind.field(i).name: _json_decoder(kind.field(i).type) for i in range(kind.num_fields)}
    is_json = getattr(kind, "extension_name", None) == "arrow.json"

    def decode(value: Any) -> Any:
        if is_json and value is not None:
            return json.loads(value, parse_float=WrittenFloat)
        if isinstance(value, dict):
            return {name: fields[name](each) for name, each in value.items()}
        if isinstance(value, list):
            return list(map(next(iter(fields.values())), value))
        return value

    return decode
