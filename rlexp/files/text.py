"""Reads a file that people saved as text, which may be compressed."""

import bz2
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from rlexp.errors import UsageError

_LINE_END = r"\r\n?|\n"


def _unzstd(data: bytes) -> bytes:
    import pyarrow  # slow to import

    return pyarrow.CompressedInputStream(pyarrow.BufferReader(data), "zstd").read()


DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
    ".zst": _unzstd,
}


def read_bytes(file: Path) -> bytes:
    try:
        return DECOMPRESSORS.get(file.suffix.lower(), bytes)(file.read_bytes())
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"{file}: it cannot be read: {cause}.") from None


def read_text(file: Path, encoding: str | None = None, advice: str = "") -> str:
    """Returns the text with Unix line endings. A byte-order mark overrules `encoding`.

    `advice` follows "Save it as UTF-8" in the message about any other file.
    """
    marked = json.detect_encoding(data := read_bytes(file))
    try:
        text = data.decode(marked if marked != "utf-8" else encoding or marked)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        raise UsageError(
            f"{file}, line {len(re.findall(_LINE_END, before)) + 1}: the byte "
            f"0x{error.object[error.start]:02x} is not {encoding or error.encoding}. "
            f"Save the file as UTF-8{advice}."
        ) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
