import bz2
import csv
import gzip
import io
import json
import lzma
from functools import partial

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlexp.datasets.readers.sources import _from_datasets, read_rows
from rlexp.errors import UsageError
from tests.commands import write_lines

ROWS = [
    {"question": 'Café, "x"; y\nz?', "answer": "007"},
    {"question": "Price in €", "answer": "1.50"},
]


def read(path, split="train", encoding=None):
    names = {"question", "answer"}
    return [
        row.columns
        for row in read_rows(
            str(path), split=split, subset=None, known_names=names, encoding=encoding
        )
    ]


def table(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


FORMATS = {
    "a.csv": table,
    "semicolons.csv": lambda rows: table(rows, ";"),
    "titled.csv": lambda rows: "Question;\nsep=;\n\n" + table(rows, ";") + ";\n\n",
    "padded.csv": lambda rows: table(rows).replace("question,answer", " question ,answer ", 1),
    "a.tsv": lambda rows: table(rows, "\t"),
    "a.jsonl": lambda rows: "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    "a.JSON": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "data": rows}),
}
cells = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r"), max_size=12)
rows = st.lists(
    st.fixed_dictionaries({"question": cells.filter(str.strip), "answer": cells}), min_size=1
)


@pytest.mark.parametrize("name", FORMATS)
@given(rows, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n"]))
def test_any_text_survives_any_way_of_saving_it(tmp_path_factory, name, rows, encoding, newline):
    file = tmp_path_factory.getbasetemp() / name
    file.write_text(FORMATS[name](rows), encoding=encoding, newline=newline)
    assert read(file) == rows


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", FORMATS)
def test_windows_encodings(tmp_path, name, encoding):
    (tmp_path / name).write_text(FORMATS[name](ROWS), encoding=encoding)
    assert read(tmp_path / name, encoding=encoding) == ROWS


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.parquet"])
@given(st.binary(max_size=40))
def test_any_bytes_give_rows_or_an_error_that_names_the_file(tmp_path_factory, name, data):
    file = tmp_path_factory.getbasetemp() / name
    file.write_bytes(b"question,answer\n" * (name == "a.csv") + data)
    try:
        assert all(isinstance(row, dict) for row in read(file))
    except UsageError as error:
        assert name in str(error)


def test_a_json_number_keeps_its_spelling_and_stays_a_number(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"answer": 1.50}')
    (row,) = read(tmp_path / "a.jsonl")
    assert (str(row["answer"]), row["answer"] * 2) == ("1.50", 3)


def test_parquet_and_saved_datasets(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    splits = {
        "train": datasets.Dataset.from_list(ROWS),
        "test": datasets.Dataset.from_list(ROWS[:1]),
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "saved") == ROWS
    assert read(tmp_path / "saved", "test") == ROWS[:1]


def test_a_folder_gives_the_files_of_the_split(tmp_path):
    for name, row in {
        "part-1": ROWS[0],
        "part-2": ROWS[1],
        "testing": {"question": "held"},
    }.items():
        write_lines(tmp_path / f"{name}.jsonl", [row])
    assert read(tmp_path) == ROWS
    assert read(tmp_path, "part2") == ROWS[1:]
    assert read(tmp_path, "test") == [{"question": "held"}]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": \n', "line 3: this is not valid JSON"),
        ("a.jsonl", b'{"a": 1}\n[2]\n', "line 2: a row must be an object"),
        ("a.jsonl", b'{"a": 1, "a": 2}', "line 1: the key 'a' appears twice"),
        ("a.json", b'[{"a": 1},\n{"a": 2}', "line 2: this is not valid JSON"),
        ("a.json", b"[" * 100_000, "line 1: the row is nested more than 50"),
        ("a.jsonl", b'{"a": "\xc3\xa9"}\n{"a": "\x81"}', "line 2: the byte 0x81 is not utf-8"),
        ("a.jsonl.gz", b"{}", "it cannot be read: Not a gzipped file"),
        ("a.csv", b'question,answer\n"a\nb",1\nWhat, then?,2\n', "line 4: the row has 3 cells"),
        ("a.csv", b'question,answer\na,1\n"b,2\nc,3\n', "line 3: a double quote is not closed"),
        ("a.csv", b"question,answer,answer\n", "line 1: .* 'answer' twice"),
        ("a.csv", b"What is 1 + 1?,2\n", "no header"),
        ("a.csv", b"question,answer\n" + b"x" * 2_000_000 + b",1", "line 2: .* too large"),
        ("a.jsonl", b'{"a": "' + b"x" * 2_000_000 + b'"}', "line 1: .* the limit is 1,000,000"),
        ("a.xlsx", b"PK", "save it as one of"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_malformed_gets_the_file_the_line_and_the_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UsageError, match=f"{name}[,:] {message}"):
        read(tmp_path / name)


def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path):
    write_lines(tmp_path / "train.jsonl", ROWS)
    with pytest.raises(UsageError, match=r"no file or folder .* Did you mean .*train.jsonl"):
        read(tmp_path / "trian.jsonl")


def test_a_32_bit_answer_keeps_its_digits(tmp_path):
    answers = pyarrow.table({"answer": pyarrow.array([0.1], pyarrow.float32())})
    pyarrow.parquet.write_table(answers, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [{"answer": 0.1}]


def test_a_table_inside_a_cell_is_no_header(tmp_path):
    rows = [{"question": "Fill in:\n\nInput | Answer\n1 | ?", "gold": "2"}]
    (tmp_path / "a.csv").write_text(table(rows))
    assert read(tmp_path / "a.csv") == rows


def test_a_row_with_a_columns_name_stays_a_row(tmp_path):
    (tmp_path / "a.csv").write_text("question,gold\nWhy?,a\nWhich word?,answer\n")
    assert [row["gold"] for row in read(tmp_path / "a.csv")] == ["a", "answer"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "Answer,typed\n\nquestion,gold\nWhy?,a\n", "may be line 1, .* or line 3"),
        ("a.csv", "Answer,typed\nquestion,answer\nWhy?,a\n", "may be line 1, .* or line 2"),
        ("a.csv", "Answer, as typed\nquestion,id\na,1\n", "may be line 1, .* or line 2"),
        ("a.csv", "Answer\n\nquestion\na\n", "may be line 1, .* or line 3"),
        ("a.tsv", 'question\tanswer\n"Why?\t1\nIs it 5"\t2\n', "line 2: a double quote joins"),
    ],
)
def test_what_would_change_the_rows_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        read(tmp_path / name)


def test_a_hub_repository_is_read_through_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    (tmp_path / "clone").mkdir()  # `datasets` reads a clone as it reads the repository
    write_lines(tmp_path / "clone" / "train.jsonl", ROWS)
    rows = _from_datasets(str(tmp_path / "clone"), "train", None, saved=False)
    assert [row.columns for row in rows] == ROWS
    with pytest.raises(UsageError, match="Cannot load the split 'test'"):
        list(_from_datasets(str(tmp_path / "clone"), "test", None, saved=False))


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_compressed_files(tmp_path, name, suffix):
    zstd = partial(pyarrow.compress, codec="zstd", asbytes=True)
    compress = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd}[suffix]
    data, file = compress(FORMATS[name](ROWS).encode()), tmp_path / f"{name}.{suffix}"
    file.write_bytes(data)
    assert read(file) == read(tmp_path) == ROWS
    file.write_bytes(data[:-9])
    with pytest.raises(UsageError, match="cannot be read"):
        read(file)


@pytest.mark.parametrize("title", ["É", "∑∫√π≤≥×÷²³", "\x1b[31m", 'encoding="cp1252" é', "数学"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_never_taken_for_another_encoding(tmp_path, title, encoding):
    (tmp_path / "a.csv").write_text(
        f"{title}\nquestion,answer\n{title[-1] * 99},1", encoding=encoding
    )
    assert read(tmp_path / "a.csv") == [{"question": title[-1] * 99, "answer": "1"}]


@pytest.mark.parametrize(("text", "encoding"), [("苹果", "gbk"), ("Да", "cp1251"), ("é", "cp1252")])
def test_no_encoding_is_guessed(tmp_path, text, encoding):
    rows = [{"question": "Plain", "answer": "1"}, {"question": text, "answer": "2"}]
    (tmp_path / "a.csv").write_text(table(rows), encoding=encoding)
    with pytest.raises(UsageError, match=r"a.csv, line 3: .*dataset.encoding"):
        read(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv", encoding=encoding) == rows
    (tmp_path / "b.csv").write_text(table(rows), encoding="utf-8-sig")
    assert read(tmp_path / "b.csv", encoding=encoding) == rows


@pytest.mark.parametrize("form", ["[{0},\n{1},\n]\n", "{0}{1}", "{0}\n\ufeff{1}", "{0}\r{1}\r"])
def test_json_as_people_join_it(tmp_path, form):
    (tmp_path / "a.json").write_bytes(
        form.format(*(json.dumps(r, indent=1) for r in ROWS)).encode()
    )
    assert read(tmp_path / "a.json") == ROWS


def test_a_part_of_a_hub_repository_that_is_only_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    clone = tmp_path / "clone"
    for part, row in zip(("helpful-base", "harmless-base"), ROWS, strict=True):
        (clone / part).mkdir(parents=True)
        (clone / part / "train.jsonl.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    rows = _from_datasets(str(clone), "train", "helpful-base", saved=False)
    assert [row.columns for row in rows] == ROWS[:1]
    with pytest.raises(UsageError, match="Check the name, the subset"):
        list(_from_datasets(str(clone), "train", "helpless", saved=False))
