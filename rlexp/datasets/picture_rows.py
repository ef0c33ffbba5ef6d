"""Finds a row's pictures, in a column or among its messages' parts, and places them in its text."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from rlexp.datasets.columns import plain_name
from rlexp.datasets.items import Item
from rlexp.datasets.messages import Conversation
from rlexp.datasets.picture_marks import IMAGE_PARTS, PLACEHOLDER, SLOT, mark, pictures_of
from rlexp.datasets.rows import Row
from rlexp.datasets.tools import parsed
from rlexp.files.pictures import SUFFIXES, Picture, PictureError, is_image

USUAL_COLUMNS = ("image", "images")
_PAYLOADS = ("image", "image_url", "url", "path", "bytes")
_ADDRESS = re.compile(r"(?i)data:|[a-z][a-z0-9+.-]+://")
_OPEN_SLOT = re.compile(f"{SLOT}(?![0-9]{{15}}\ufdd2)")
_NO_COLUMN = (
    " Pictures come from the column that dataset.image_key names, or from a part's `image`."
)
_OTHER_USE = "If the column is not for the model, set dataset.image_key=false."


class RowPictures:
    def __init__(self, image_key: str | bool | None) -> None:
        self._key = image_key

    def lifted(self, row: Row) -> Row:
        """Replaces each picture by a `Picture`, so that the row holds no pixels and no bytes."""
        if self._key is False:
            return row
        column = self._column(row)
        changed = {
            name: lifted
            for name, cell in row.columns.items()
            if name == column or isinstance(cell, list | dict)
            if (lifted := (_in_column if name == column else _in_parts)(row, name, cell))
            is not cell
        }
        return replace(row, columns=row.columns | changed) if changed else row

    def placed(self, item: Item) -> Item:
        """Puts the column's pictures where the messages have places for them.

        As in TRL, pictures that have none go before the text of the first question.
        """
        row, prompt = item.row, item.prompt
        column, messages = self._column(row), [*prompt.messages, *(item.turns or ())]
        replies = (each["content"] for each in messages if each["role"] == "assistant")
        if any(SLOT in reply for reply in (*item.replies, *replies)):
            raise row.error("a reply has a picture, and the model writes only text.")
        known = list(_within(row.columns))
        if not (column or known or any(SLOT in each["content"] for each in messages)):
            return item
        given = list(_within(row.columns[column])) if column else []
        messages = _filled(row, messages, given, column)
        own, count = tuple(pictures_of(messages, known)), len(prompt.messages)
        if set(known) - set(own):
            raise row.error(
                "it has a picture in messages that the model is not given. dataset.template, or "
                "the choice of columns, leaves those out."
            )
        stated = prompt.stated and (*prompt.stated, *map(mark, own))
        return replace(
            item,
            prompt=replace(prompt, messages=messages[:count], pictures=own, stated=stated),
            turns=item.turns and messages[count:],
            unused=tuple(name for name in item.unused if name != column),
        )

    def _column(self, row: Row) -> str | None:
        if isinstance(self._key, str):
            return next((n for n in row.columns if plain_name(n) == plain_name(self._key)), None)
        found = _usual_columns(tuple(row.columns), row.source) if self._key is None else []
        if len(filled := [name for name in found if not _is_empty(row.columns[name])]) > 1:
            raise row.error(f"each of the columns {filled} has pictures. Keep one of them.")
        return next(iter(filled or found), None)


def picture_of(value: Any, folder: Path = Path()) -> Picture:
    """Reads PIL's picture, bytes, a path from `folder`, or a dict that holds one of those."""
    if isinstance(value, Picture):
        return value
    if isinstance(value, dict):  # `datasets` stores both bytes and a path, which may be long gone.
        held = (value[key] for key in reversed(_PAYLOADS) if value.get(key) is not None)
        return picture_of(next(held, None), folder)
    if isinstance(value, bytes | bytearray):
        return Picture.of_bytes(bytes(value))
    if is_image(value):
        return Picture.of_image(value)
    if not isinstance(value, str | Path):
        raise PictureError(f"is a {type(value).__name__}, and not PIL's picture, bytes or a path")
    if _ADDRESS.match(path := str(value).strip().removeprefix("file://")):
        return Picture.of_address(path)
    return Picture.of_file(folder / Path(path).expanduser())


def names_picture(row: Row, cell: Any) -> bool:
    """Says whether a cell has the path of a picture's file that is there."""
    path = cell[0] if isinstance(cell, list) and cell else cell
    is_named = isinstance(path, str) and path[-5:].lower().endswith(SUFFIXES)
    return is_named and os.path.isfile(_folder_of(row.source) / path)


def is_picture_part(part: Any) -> bool:
    """Says whether a value is a typed part that holds its picture, and not only its place."""
    is_part = isinstance(part, dict) and part.get("type") in IMAGE_PARTS
    return is_part and not all(_is_empty(part.get(key)) for key in _PAYLOADS)


def with_pictures_as(cell: Any, convert: Callable[[Picture], Any]) -> Any:
    """Converts each picture in a cell, or in all of a row's columns."""
    if isinstance(cell, dict):
        return {key: with_pictures_as(each, convert) for key, each in cell.items()}
    if isinstance(cell, list):
        return [with_pictures_as(each, convert) for each in cell]
    return convert(cell) if isinstance(cell, Picture) else cell


@lru_cache(maxsize=256)
def _usual_columns(names: tuple[str, ...], source: str) -> list[str]:
    """Knows Hugging Face's folder of pictures too, which has a file `metadata` beside them."""
    beside = Path(source).parent.rglob("*") if Path(source).stem == "metadata" else ()
    is_folder = any(file.suffix.lower() in SUFFIXES for file in beside)
    usual = (*USUAL_COLUMNS, "filename", "filenames") if is_folder else USUAL_COLUMNS
    return [name for name in names if plain_name(name) in usual]


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, dict):
        return all(each is None for each in cell.values())
    if isinstance(cell, str | list | tuple):
        return not cell or cell == "[]"
    return cell is None or (isinstance(cell, float) and cell != cell)


def _in_column(row: Row, column: str, cell: Any) -> Any:
    if _is_empty(cell):
        return cell
    if isinstance(cell, str) and cell.lstrip().startswith("["):  # A table holds a list as text.
        cell = parsed(cell)
    if not isinstance(cell, list | tuple):
        return _read(row, f"the picture in the column {column!r}", cell, _OTHER_USE)
    return [
        _read(row, f"picture {number} in the column {column!r}", each)
        for number, each in enumerate(cell, start=1)
        if not _is_empty(each)
    ]


def _in_parts(row: Row, column: str, cell: Any) -> Any:
    """Lifts the pictures of messages' typed parts. A cell that has none is returned itself."""
    is_message = isinstance(cell, dict) and ("role" in cell or "from" in cell)
    key = "value" if is_message and "value" in cell else "content"  # as ShareGPT has it
    if (
        is_message
        and isinstance(content := cell.get(key), list)
        and any(map(is_picture_part, content))
    ):
        read = partial(_read, row, f"a picture in the column {column!r}")
        parts = [{"type": "image", "image": read(p)} if is_picture_part(p) else p for p in content]
        return cell | {key: parts}
    for place, each in cell.items() if isinstance(cell, dict) else enumerate(cell):
        if isinstance(each, list | dict) and (lifted := _in_parts(row, column, each)) is not each:
            cell = cell.copy()
            cell[place] = lifted
    return cell


def _read(row: Row, name: str, value: Any, advice: str = "") -> Picture:
    try:
        return picture_of(value, _folder_of(row.source)).on_disk()
    except PictureError as error:
        raise row.error(f"{name} {error}. {advice}".rstrip()) from None


def _folder_of(source: str) -> Path:
    """Returns where a row's relative paths start: beside its file, in its folder, or else here."""
    if os.path.isfile(source):
        return Path(source).parent
    return Path(source if os.path.isdir(source) else "")


def _within(cell: Any) -> Iterator[Picture]:
    if isinstance(cell, Picture):
        yield cell
    elif isinstance(cell, list | dict):
        for each in cell.values() if isinstance(cell, dict) else cell:
            yield from _within(each)


def _filled(
    row: Row, messages: Conversation, given: list[Picture], column: str | None
) -> Conversation:
    """Fills the typed parts that hold no picture or, where there are none, the placeholders."""
    texts = [each["content"] for each in messages]
    has_parts = any(SLOT in text for text in texts)
    place = _OPEN_SLOT if has_parts else re.compile(PLACEHOLDER)
    asked = [each["role"] != "assistant" or has_parts for each in messages]
    count = sum(len(place.findall(text)) for text, own in zip(texts, asked, strict=True) if own)
    if given and not (count or has_parts):
        first = next((i for i, each in enumerate(messages) if each["role"] == "user"), None)
        if first is None:
            raise row.error("it has a picture, and no user's message to put that in.")
        texts[first] = "".join(map(mark, given)) + texts[first]
    elif count != len(given) and (count or not _shows_all(texts, given)):
        kind = "image parts" if has_parts else f"{PLACEHOLDER} placeholders"
        holder = f"the column {column!r}" if column else "the row"
        raise row.error(
            f"the number of {kind} in its messages is {count}, and that of pictures in {holder} "
            f"is {len(given)}." + _NO_COLUMN * (not column)
        )
    else:
        marks = map(mark, given)
        pairs = zip(texts, asked, strict=True)
        texts = [place.sub(lambda _: next(marks), text) if own else text for text, own in pairs]
    return [each | {"content": text} for each, text in zip(messages, texts, strict=True)]


def _shows_all(texts: list[str], pictures: list[Picture]) -> bool:
    return all(any(mark(picture) in text for text in texts) for picture in pictures)
