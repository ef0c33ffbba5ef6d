"""A function of the user's that travels by value, to a rank or to a process of its own.

One that was handed to the Python API is recorded as `<python>:NAME@HASH`, and goes beside the
config in `Supplied`.
"""

import inspect
import io
import marshal
import pickle
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any

import cloudpickle

from rlexp.errors import UsageError, first_line
from rlexp.files.redaction import redact
from rlexp.usercode.sources import Sources

PYTHON = "<python>"


@dataclass(frozen=True)
class Supplied:
    """What the Python API was given that a config cannot hold."""

    # By the `<python>:HASH` that stands for them: the argument that gave them, and the rows.
    rows: Mapping[str, tuple[str, Sequence[dict[str, Any]]]] = field(default_factory=dict)
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # by NAME

    def argument_of(self, path: str) -> str:
        """Returns what messages call the rows that a path stands for."""
        return self.rows[path][0] if path in self.rows else path

    def function(self, key: str, name: str) -> "UserFunction":
        if name not in self.functions:
            raise not_supplied(key, f"the function {name}")
        return UserFunction(key, name, self.functions[name])


NOTHING = Supplied()


def not_supplied(key: str, what: str) -> UsageError:
    return UsageError(
        f"{key} stands for {what}, which came from Python and is not stored with the run. Pass "
        f"the same to rlexp.train or rlexp.evaluate again, or point {key} at a file."
    )


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, CodeType):  # cloudpickle drops the file's name, which errors need.
            return marshal.loads, (marshal.dumps(thing),)
        by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        # cloudpickle sends a cached function by its name, which another process cannot import.
        if "cache_parameters" in getattr(thing, "__dict__", ()) and thing.__module__ in by_value:
            return _cached, (thing.__wrapped__, thing.cache_parameters())
        return super().reducer_override(thing)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return lru_cache(**parameters)(function)


class UserFunction:
    """Pickles with its code, so that a rank needs neither the notebook nor the file."""

    def __init__(
        self,
        key: str,
        name: str,
        function: Callable[..., Any],
        sources: Sources | None = None,
        imports: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._imports = imports  # Inside it, the function finds the user's modules.
        self.key, self.name, self.function, self.sources = key, name, function, sources or {}
        try:
            _Pickler(pickled := io.BytesIO()).dump(function)
        except Exception as error:  # noqa: BLE001 - Pickling runs the user's code.
            raise self.fault(
                f"cannot be sent to another process ({first_line(error)}). Create what it uses, "
                "such as a client, a lock or an open file, inside the function"
            ) from None
        self._code, self._search_path = pickled.getvalue(), list(sys.path)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "function"}

    @cached_property
    def function(self) -> Callable[..., Any]:
        """A copy is unpickled on first use, with the sender's path for what it imports."""
        sys.path += [entry for entry in self._search_path if entry not in sys.path]
        return pickle.loads(self._code)

    def __call__(self, **offered: Callable[[], Any]) -> Any:
        """Calls the function with the keywords that it takes. Each is made only on demand."""
        try:
            with self._imports():
                taken = named_by(self.function, offered)
                return self.function(**{name: make() for name, make in taken.items()})
        except Exception as error:
            hint = ""
            if len(traceback.extract_tb(error.__traceback__)) == 1 and isinstance(error, TypeError):
                hint = f". It can take the keywords {', '.join(offered)}"
            raise self.fault(f"raised {type(error).__name__}: {error}{hint}", error) from error

    def fault(self, what: str, error: Exception | None = None) -> UsageError:
        """Names the function and a line: the one of its file that raised, or else its first."""
        code, place = _code_of(vars(self).get("function")), ""
        if code is not None:
            frames = traceback.extract_tb(error.__traceback__) if error else []
            lines = [frame.lineno for frame in frames if frame.filename == code.co_filename]
            place = f" ({code.co_filename}, line {lines[-1] if lines else code.co_firstlineno})"
        return UsageError(f"{self.key}: {self.name}{place} {redact(what)}.")


def named_by(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords that a function takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


def _code_of(function: Any) -> Any:
    """Looks through decorators, `functools.partial` and objects that can be called."""
    function = inspect.unwrap(getattr(function, "func", function))
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
