"""All that rlexp prints: results on stdout, warnings and progress bars on stderr."""

import re
import shlex
import sys
import traceback
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rlexp.errors import RunError, UsageError
from rlexp.files.redaction import redact
from rlexp.process.streams import reader_left

# Control and direction characters, with which a prompt or a file name could drive the terminal.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_held = ContextVar[list[str] | None]("held_warnings", default=None)


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def shortened(text: str, width: int) -> str:
    """Cuts from the middle, since paths and answers differ at their ends."""
    return text if len(text) <= width else f"{text[: width // 3]}...{text[-2 * width // 3 :]}"


def one_line(text: str, width: int) -> str:
    return shortened(" ".join(text.split()), width)


def say(text: str = "") -> None:
    tqdm.write(printable(text), file=sys.stdout)
    sys.stdout.flush()


def say_last(text: str) -> None:
    """Says what the user must see even if stdout's reader, such as `head`, has left."""
    say(text)
    if reader_left():
        say_aside(text)


def say_aside(text: str) -> None:
    tqdm.write(printable(text), file=sys.stderr)


def resume_command(folder: Path) -> str:
    """Returns the command that goes on with a run, quoted so that it can be pasted."""
    return f"rlexp resume={shlex.quote(str(folder))}"


def warn(text: str) -> None:
    if (held := _held.get()) is None:
        say_aside(f"warning: {text}")
    elif text not in held:
        held.append(text)


@contextmanager
def held_warnings() -> Iterator[list[str]]:
    """Collects the warnings given inside in place of printing them, each text once.

    A sweep plans all its jobs first, and shows each one's warnings when that job starts.
    """
    token = _held.set(held := list[str]())
    try:
        yield held
    finally:
        _held.reset(token)


class Warnings:
    """Gives each kind of warning only once."""

    def __init__(self) -> None:
        self._given: set[Hashable] = set()

    def once(self, text: str, kind: Hashable = None) -> None:
        """Warns unless that `kind` of warning, or by default that text, has been given."""
        if (key := kind or text) not in self._given:
            self._given.add(key)
            warn(text)


def error(text: str) -> None:
    say_aside(f"error: {text}")


def table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


class Bar(tqdm):
    """A bar that shows only on a terminal and leaves no line behind."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(
            *args, **options | {"disable": None, "leave": False, "dynamic_ncols": True}
        )


def progress(label: str, unit: str, items: Iterable[Any] | None = None, **options: Any) -> Bar:
    return Bar(items, label, unit=unit, **options)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turns an error into a message and an exit status: 2 for bad input, 1 for the rest."""
    try:
        yield
    except KeyboardInterrupt:
        error("Interrupted.")
        sys.exit(1)
    except Exception as fault:  # noqa: BLE001 - the top of the program
        show_error(fault)
        sys.exit(2 if isinstance(fault, UsageError) else 1)


def show_error(fault: Exception) -> None:
    explained = isinstance(fault, UsageError | RunError)
    error(str(fault) if explained else redact("".join(traceback.format_exception(fault)).rstrip()))
