"""Reads a file that people saved as text, which may be compressed."""

import bz2
import gzip
import json
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path

from rlexp import console
from rlexp.errors import UsageError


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


def read_text(file: Path) -> str:
    """Returns the text with Unix line endings. It warns if the file is not UTF-8."""
    from charset_normalizer import from_bytes

    data = read_bytes(file)
    encodings = [json.detect_encoding(data).removesuffix("-sig"), "cp1252"]
    # With no sample to judge by, the first encoding that fits wins. Judged by a sample, UTF-8 that
    # is full of mathematical signs passes for Windows-1252.
    match = from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=encodings, preemptive_behaviour=False
    ).best()
    if match is None:
        raise UsageError(f"{file}: it is in an unknown or mixed encoding. Save it as UTF-8.")
    if match.encoding != "utf_8":
        console.warn(
            f"{file} is not UTF-8, and is read as {match.encoding}. If `rlexp data` shows wrong "
            "letters, save it as UTF-8."
        )
    return str(match).replace("\r\n", "\n").replace("\r", "\n")
