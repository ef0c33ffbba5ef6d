"""Reads CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import io
import itertools
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

from rlexp.datasets.columns import plain_name
from rlexp.datasets.rows import MAX_ROW_CHARACTERS, Row, check_size, line_error
from rlexp.errors import UsageError

_DELIMITERS = ",\t;|"
_HEADER_WITHIN_LINES = 30


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    cells: list[str]

    @property
    def padded(self) -> bool:
        return any(cell.startswith(" ") for cell in self.cells[1:])

    @property
    def names(self) -> list[str]:
        return [name for cell in self.cells if (name := cell.strip(' "'))]


def read_table(text: str, source: str, known_names: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = io.StringIO(text, newline="\n")
    header = _find_header(list(itertools.islice(lines, _HEADER_WITHIN_LINES)), source, known_names)
    lines.seek(0)
    records = _records(itertools.islice(lines, header.line - 1, None), header, source)
    names = [name.strip() for name in next(records)[1]]
    if doubled := [name for name in names if name and names.count(name) > 1]:
        raise line_error(source, header.line, f"the header has the column {doubled[0]!r} twice.")
    width = max(index for index, name in enumerate(names, start=1) if name)
    for line, cells in records:
        if not "".join(cells).strip() or [cell.strip() for cell in cells] == names:
            continue  # a blank row, or the header again where two files were joined
        row = Row({n: c for n, c in zip(names, cells, strict=False) if n}, source, line)
        check_size(row, sum(map(len, cells)))
        if header.delimiter == "\t" and _are_rows("\t".join(cells), width):
            raise row.error(
                "a double quote joins this line to the next ones, though each is a whole row. If "
                'the quote is part of the text, put its cell in quotes and write it as "".'
            )
        if len(cells) < width or "".join(cells[width:]).strip():
            raise row.error(
                f"the row has {len(cells)} cells and the header has {width}. "
                f"A cell that holds {header.delimiter!r} or a line break needs double quotes."
            )
        yield row


def _are_rows(record: str, width: int) -> bool:
    """Says whether a record has several lines, of which each has as many cells as the header."""
    lines = list(filter(None, record.split("\n")))
    return width > 1 and len(lines) > 1 and all(each.count("\t") == width - 1 for each in lines)


def _find_header(lines: list[str], source: str, known_names: Collection[str]) -> _Header:
    """Finds the first line with a known column name, preferring one with several cells."""
    candidates = []
    for (number, line), delimiter in itertools.product(enumerate(lines, start=1), _DELIMITERS):
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter), [])
            candidates.append(_Header(number, delimiter, cells))

    def known(header: _Header) -> int:
        return len({*map(plain_name, header.names)} & {*known_names})

    best = min(
        filter(known, candidates), key=lambda h: (len(h.names) < 2, h.line, -known(h)), default=None
    )
    if best is None:
        start = next((line.strip()[:100] for line in lines if line.strip()), "")
        raise UsageError(
            f"{source}: no header with a usual column name, such as prompt or question, in the "
            f"first {_HEADER_WITHIN_LINES} lines. The file starts with {start!r}. Add a header, "
            "or name the column with dataset.prompt_key."
        )
    rows = csv.reader(lines[best.line - 1 :], delimiter=best.delimiter, skipinitialspace=True)
    starts = set[int]()  # of the rows, as a cell in quotes may hold a table of its own
    with suppress(csv.Error):
        starts.update(best.line + rows.line_num for _ in rows)
    for rival in candidates:
        if rival.line not in starts or known(rival) < known(best):
            continue
        # A note may start with a word such as Input, and a row may hold one too.
        is_wide = len(rival.names) > 1
        is_next = not "".join(lines[best.line : rival.line - 1]).strip()
        is_set_apart = is_wide and not lines[rival.line - 2].strip(f"{_DELIMITERS} \n")
        is_fuller = known(best) < known(rival) == len(rival.names)
        is_plainer = all(map(str.isidentifier, rival.names)) and (
            len(best.names) == 1 or not all(map(str.isidentifier, best.names))
        )
        if rival.names != best.names and (is_set_apart or is_fuller or (is_next and is_plainer)):
            first, second = (f"{h.line}, {lines[h.line - 1].strip()!r:.80}" for h in (best, rival))
            raise UsageError(
                f"{source}: the header may be line {first}, or line {second}. Remove any notes "
                "above it, and any blank lines below."
            )
    return best


def _records(lines: Iterator[str], header: _Header, source: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each record's first line number and its cells."""
    reader = csv.reader(
        lines, delimiter=header.delimiter, strict=True, skipinitialspace=header.padded
    )
    line = header.line
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        cause = f"a double quote is not closed or not doubled, or the row is too large ({error})."
        raise line_error(source, line, cause) from None
