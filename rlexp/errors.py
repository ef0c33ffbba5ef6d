"""Errors that the command line reports without a traceback."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """The user's config or input is wrong. The message names the cause and the fix."""


class RunError(Exception):
    """A run cannot go on, for a reason that the message gives in full."""


class WorkerLostError(RunError):
    """A rank died or stopped responding. Unlike with other errors, a retry may succeed."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns a suggestion to append to a message, or "" if no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    """Returns an error's type and first line, to quote in a message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
