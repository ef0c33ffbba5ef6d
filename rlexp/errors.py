"""Errors that the command line reports without a traceback."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """The user's config or input is wrong. The message names the cause and the fix."""


class RunError(Exception):
    """A run cannot go on, for a reason that the message gives in full."""


class WorkerLostError(RunError):
    """A rank died or fell silent. Unlike other errors, it need not happen again."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
