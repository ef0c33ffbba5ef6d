"""A picture: a file's bytes under the hash of their content, which are decoded only when needed."""

from __future__ import annotations

import base64
import hashlib
import io
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from rlexp.errors import RunError, UsageError, first_line

if TYPE_CHECKING:  # The processes of users' code start sooner without it.
    from PIL.Image import Image

MAX_BYTES, MAX_PIXELS = 64 * 2**20, 64_000_000
CODE_BITS = 47
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
SUFFIXES = (".jpg", ".tif", *(f".{name.lower()}" for name in FORMATS))
_THUMBNAIL = 320, 320
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # EXIF's tag, and its values that swap the sides


class PictureError(UsageError):
    """A picture cannot be used. Its text goes on from the picture's name."""


@dataclass(frozen=True)
class _Extent:
    file: str
    start: int
    length: int
    digest: str  # of those bytes


@dataclass(frozen=True)
class Picture:
    digest: str
    source: bytes | _Extent = field(compare=False, repr=False)

    @classmethod
    def of_bytes(cls, content: bytes) -> Picture:
        """Checks a file's header and its size. It does not decode the pixels."""
        _check_length(len(content))
        with _opened(content):
            return cls(_digest(content), content)

    @classmethod
    def of_file(cls, file: Path) -> Picture:
        try:
            if not file.is_file():
                raise PictureError(f"is missing: there is no file {file!s:.300}")
            _check_length(file.stat().st_size)
            content = file.read_bytes()
        except OSError as error:
            raise PictureError(f"cannot be read: {error.strerror}") from None
        digest = cls.of_bytes(content).digest
        return cls(digest, _Extent(str(file.absolute()), 0, len(content), digest))

    @classmethod
    def of_image(cls, image: Image) -> Picture:
        """Stores PIL's picture without loss, as the model will see it.

        The hash is of its pixels, since another build of zlib compresses them to other bytes.
        """
        with _explained():
            _check_pixels(image)
            seen = _as_seen(image)
        seen.save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
        return cls(_digest(f"{seen.size}".encode() + seen.tobytes()), file.getvalue())

    @classmethod
    def of_address(cls, address: str) -> Picture:
        """Reads a `data:` URL. Any other is refused, since fetching it would call on a stranger."""
        kind, _, written = address.partition(",")
        if not (kind.startswith("data:") and kind.endswith(";base64")):
            raise PictureError(
                "is an address, and rlexp fetches none. Give the picture itself, such as in a "
                "data: URL with base64"
            )
        try:
            content = base64.b64decode(written)
        except ValueError as error:
            raise PictureError(f"is not valid base64 ({error})") from None
        return cls.of_bytes(content)

    @property
    def code(self) -> int:
        """The start of its hash, by which texts and token ids name it."""
        return int(self.digest[:16], 16) >> (64 - CODE_BITS)

    def content(self) -> bytes:
        if isinstance(extent := self.source, bytes):
            return extent
        try:
            with open(extent.file, "rb") as file:
                content = os.pread(file.fileno(), extent.length, extent.start)
        except OSError as error:
            raise RunError(f"Cannot read the picture {extent.file}: {error.strerror}.") from None
        if _digest(content) != extent.digest:
            raise RunError(f"The picture {extent.file} has changed since this run read it.")
        return content

    def in_memory(self) -> Picture:
        """Returns it with its bytes, for a process that may be on another machine."""
        return replace(self, source=self.content())

    def on_disk(self) -> Picture:
        """Returns it with its bytes moved to a temporary file, which lasts as this process does."""
        if not isinstance(content := self.source, bytes):
            return self
        (spool, known), pid = _spool(os.getpid()), os.getpid()
        if self.digest not in known:
            try:
                spool.write(content)
                spool.flush()
            except OSError as error:
                raise RunError(
                    f"Cannot keep the dataset's pictures in {tempfile.gettempdir()}: "
                    f"{error.strerror}. Set TMPDIR to a folder with room for them."
                ) from None
            file, start = f"/proc/{pid}/fd/{spool.fileno()}", spool.tell() - len(content)
            known[self.digest] = _Extent(file, start, len(content), _digest(content))
        return replace(self, source=known[self.digest])

    def decode(self) -> Image:
        """Returns it upright and in RGB, on white where it is transparent."""
        with _opened(self.content()) as image:
            return _as_seen(image)

    @cached_property
    def size(self) -> tuple[int, int]:
        """The width and height of `decode`. It reads all data, and so finds any damage."""
        with _opened(self.content()) as image:
            width, height = image.size
            if image.format != "JPEG":
                return _as_seen(image).size
            image.draft(None, (1, 1))  # At an eighth of its size, it decodes several times as fast.
            image.load()
            is_sideways = image.getexif().get(_ORIENTATION) in _SIDEWAYS
        return (height, width) if is_sideways else (width, height)

    def thumbnail(self) -> bytes:
        """Returns a small JPEG file of it."""
        with _opened(self.content()) as image:
            image.draft(None, _THUMBNAIL)
            (small := _as_seen(image)).thumbnail(_THUMBNAIL)
        small.save(file := io.BytesIO(), "JPEG", quality=80)
        return file.getvalue()

    def as_data_url(self) -> str:
        with _opened(content := self.content()) as image:
            kind = image.get_format_mimetype().replace("mpo", "jpeg")  # as cameras write it
        return f"data:{kind};base64,{base64.b64encode(content).decode()}"

    def save(self, folder: Path) -> Path:
        """Writes its bytes to a file that is named for them, unless that is there."""
        with _opened(content := self.content()) as image:
            file = folder / f"{self.digest}.{image.format.lower()}"
        if not (file.exists() and file.stat().st_size == len(content)):
            folder.mkdir(exist_ok=True)
            file.write_bytes(content)
        return file


def is_image(value: object) -> bool:
    """Says whether a value is one of PIL's pictures, without importing PIL."""
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


@cache
def _spool(pid: int) -> tuple[IO[bytes], dict[str, _Extent]]:
    """Returns a process's file, which has no name, and where each picture is in it."""
    return tempfile.TemporaryFile(prefix="rlexp_pictures_"), {}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _check_length(length: int) -> None:
    if length > MAX_BYTES:
        raise PictureError(f"has {length:,} bytes, and the limit is {MAX_BYTES:,}")


def _check_pixels(image: Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise PictureError(
            f"has {image.width:,} x {image.height:,} pixels, and the limit is {MAX_PIXELS:,}"
        )


@contextmanager
def _opened(content: bytes) -> Iterator[Any]:
    import PIL.Image

    with _explained(), PIL.Image.open(io.BytesIO(content), formats=FORMATS) as image:
        _check_pixels(image)
        yield image


@contextmanager
def _explained() -> Iterator[None]:
    import PIL.Image

    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except PIL.Image.UnidentifiedImageError:
        raise PictureError(f"is not a whole file of {', '.join(FORMATS)}") from None
    except PIL.Image.DecompressionBombError:
        raise PictureError(f"has more than {MAX_PIXELS:,} pixels, which is the limit") from None
    except (OSError, ValueError, SyntaxError, EOFError, SystemError) as error:
        raise PictureError(f"is damaged ({first_line(error)})") from None


def _as_seen(image: Image) -> Image:
    import PIL.Image
    import PIL.ImageOps

    image = PIL.ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        raise PictureError("has 32-bit values, whose white is not known. Save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):  # PIL's own conversion makes all above 255 white.
        image = image.convert("I").point(lambda value: value / 257 + 0.5)
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
