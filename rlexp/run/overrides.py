"""Readies what the user typed for Hydra, whose grammar takes few of the characters of a path."""

import itertools
import os
import re
from collections.abc import Sequence

from rlexp.config.paths import CODE_KEYS, PATH_KEYS
from rlexp.errors import UsageError
from rlexp.nesting import MAX_DEPTH, TOO_DEEP

_FOLDERS = ("resume", "hydra.run.dir", "hydra.sweep.dir")  # None of these can be swept.


def prepared(arguments: Sequence[str]) -> list[str]:
    """Returns the arguments with their paths quoted, and refuses one that nests too deeply."""
    for argument in arguments:
        unquoted = re.sub(r"""'[^']*'|"[^"]*\"""", "", argument)
        depths = itertools.accumulate((c in "[{(") - (c in "]})") for c in unquoted)
        if max(depths, default=0) > MAX_DEPTH:
            raise UsageError(f"The value of {argument.partition('=')[0]:.80} {TOO_DEEP}.")
    return list(map(_with_quoted_path, arguments))


def quoted(text: str) -> str:
    """Quotes a value for an override. Hydra doubles a backslash only before a quote."""
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + (m[2] and "\\'"), text) + "'"


def _path_in(code: str) -> str:
    """Returns the path of `FILE.py:FUNCTION`, or of `model:FOLDER@LABEL`."""
    if code.startswith("model:"):
        return re.sub(r"@[^@/,]*$", "", code.removeprefix("model:"))
    return code.rpartition(":")[0]


def _with_quoted_path(argument: str) -> str:
    key, _, value = argument.partition("=")
    if key not in (*_FOLDERS, *PATH_KEYS, *CODE_KEYS) or re.fullmatch(r"""null|['"].*|""", value):
        return argument
    if key == "environment.tools" and re.fullmatch(r"""\[[^'"]+\]""", value) and "],[" not in value:
        return f"{key}=[{','.join(quoted(each.strip()) for each in value[1:-1].split(','))}]"
    exists = os.path.exists(os.path.expanduser(_path_in(value) if key in CODE_KEYS else value))
    if exists or (key in _FOLDERS and "\\" not in value):  # A backslash is Hydra's own escape.
        return f"{key}={quoted(value)}"
    if not value.isascii() and not re.search(r"""['"({\[]""", value):  # It may be a sweep.
        return f"{key}={','.join(map(quoted, value.split(',')))}"
    return argument
