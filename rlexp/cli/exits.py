"""Turns an error into a message and an exit status: 2 for the user's input, 1 for the rest."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from rlexp import console
from rlexp.errors import RunError, UsageError
from rlexp.redaction import redact


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        console.error("Interrupted.")
        sys.exit(1)
    except Exception as error:  # noqa: BLE001 - the top of the program
        show_error(error)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def show_error(error: Exception) -> None:
    explained = isinstance(error, UsageError | RunError)
    text = str(error) if explained else redact("".join(traceback.format_exception(error)).rstrip())
    console.error(text)
