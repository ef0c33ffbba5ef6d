"""Where pictures stand in a message. Its content stays one text, with a mark for each picture.

A mark holds its picture's code, so two prompts that differ only in a picture are different texts.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rlexp.files.pictures import Picture

PLACEHOLDER = "<image>"  # as datasets write it, and as people are shown a mark
SLOT = "\ufdd1"  # a noncharacter. Alone, it is a part whose picture is in a column.
IMAGE_PARTS = ("image", "image_url", "input_image")
_MARK = re.compile(f"{SLOT}([0-9]{{15}})\ufdd2")


class MarkedText(str):
    """A text from outside the dataset, such as a tool's, with the pictures that it has marks of."""

    pictures: tuple[Picture, ...]


def mark(picture: Picture) -> str:
    return f"{SLOT}{picture.code:015}\ufdd2"


def marks_in(text: str) -> list[str]:
    return [found[0] for found in _MARK.finditer(text)] if SLOT in text else []


def readable(text: str, placeholder: str = PLACEHOLDER) -> str:
    return _MARK.sub(placeholder, text) if SLOT in text else text


def pieces(text: str, known: Mapping[int, Picture]) -> Iterator[str | Picture]:
    """Splits a text at the marks of the pictures that are known by code. No piece is empty."""
    start = 0
    for found in _MARK.finditer(text):
        if picture := known.get(int(found[1])):
            yield from filter(None, (text[start : found.start()], picture))
            start = found.end()
    yield from filter(None, [text[start:]])


def pictures_of(messages: Sequence[dict[str, Any]], known: Sequence[Picture]) -> list[Picture]:
    """Returns the picture of each mark in messages, in order."""
    by_mark = {mark(picture): picture for picture in known}
    marks = (found for each in messages for found in marks_in(each["content"] or ""))
    return [by_mark[found] for found in marks if found in by_mark]


def joined(parts: Sequence[str | Picture]) -> str:
    """Joins texts and pictures into one text, which carries the pictures if there are any."""
    text = "".join(part if isinstance(part, str) else mark(part) for part in parts)
    if pictures := tuple(part for part in parts if isinstance(part, Picture)):
        (text := MarkedText(text)).pictures = pictures
    return text


def carried(texts: Iterable[str]) -> tuple[Picture, ...]:
    """Returns the pictures that came with texts from `joined`."""
    return tuple(each for text in texts if isinstance(text, MarkedText) for each in text.pictures)


def url_part(picture: Picture) -> dict[str, Any]:
    """Returns a picture as a part of a message in OpenAI's form."""
    return {"type": "image_url", "image_url": {"url": picture.as_data_url()}}


def with_parts(
    messages: Sequence[dict[str, Any]],
    pictures: Sequence[Picture],
    part_of: Callable[[Picture], dict[str, Any]],
) -> list[dict[str, Any]]:
    """Writes the content of each message that shows a picture as a list of typed parts."""

    def parts(text: str) -> list[dict[str, Any]]:
        found = pieces(text, {picture.code: picture for picture in pictures})
        return [{"type": "text", "text": p} if isinstance(p, str) else part_of(p) for p in found]

    return [
        each | {"content": parts(each["content"])} if marks_in(each["content"]) else each
        for each in messages
    ]
