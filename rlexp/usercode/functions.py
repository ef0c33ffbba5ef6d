"""The user's own functions: loading them, sending them to other processes, and naming their faults.

A setting names one as `FILE.py:FUNCTION` or `MODULE:FUNCTION`. One that was handed to the Python
API is recorded as `<python>:NAME@HASH`, and travels beside the config in `Supplied`.
"""

import importlib
import importlib.util
import inspect
import io
import marshal
import pickle
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from rlexp.errors import UsageError, did_you_mean, first_line
from rlexp.files.redaction import redact
from rlexp.usercode.sources import PinnedLoader, Sources, read_sources

PYTHON = "<python>"


@dataclass(frozen=True)
class Supplied:
    """What the Python API was given that a config cannot hold."""

    rows: Sequence[dict[str, Any]] | None = None
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # by NAME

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
        self, key: str, name: str, function: Callable[..., Any], sources: Sources | None = None
    ) -> None:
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
            parameters = inspect.signature(self.function).parameters
            takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
            taken = {
                name: make() for name, make in offered.items() if takes_all or name in parameters
            }
            return self.function(**taken)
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


def load_function(key: str, reference: str, supplied: Supplied = NOTHING) -> UserFunction:
    """Loads the function that the setting `key` names."""
    source, _, name = reference.rpartition(":")
    if source == PYTHON:
        return supplied.function(key, name.partition("@")[0])
    if not source or not name:
        raise UsageError(f"{key}={reference} names no function. Write FILE.py:FUNCTION.")
    source = located(key, source)
    try:
        sources = read_sources(source)
        module = import_code(source, sources)
    except Exception as error:
        raise UsageError(f"{key}: {source} {describe_error(error)}.") from error
    if not callable(function := getattr(module, name, None)):
        hint = did_you_mean(name, dir(module))
        raise UsageError(f"{key}: {source} has no function {name}.{hint}")
    if source.endswith(".py"):
        cloudpickle.register_pickle_by_value(module)
    return UserFunction(key, name, function, sources)


def located(key: str, source: str) -> str:
    """Returns a file's absolute path, or a module's name as it is. `key` is the setting."""
    if not source.endswith(".py"):
        return source
    if not (file := Path(source).expanduser()).is_file():
        raise UsageError(f"{key}: there is no file {source}.")
    return str(file.resolve())


def import_code(source: str, sources: Sources) -> ModuleType:
    """Takes a module's name, or the path of a file whose content is in `sources`."""
    if not source.endswith(".py"):
        return importlib.import_module(source)
    file = Path(source)
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))  # It may import its neighbours.
    taken = file.stem in sys.modules or file.stem in sys.stdlib_module_names  # such as math.py
    name = f"user_{file.stem}" if taken else file.stem
    loader = PinnedLoader(name, source, sources.get(source) or file.read_bytes())
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def import_once(source: str, sources: Sources) -> ModuleType:
    """Imports a file as `import_code` does, unless this process has run it already."""
    known = sys.modules.get(Path(source).stem), sys.modules.get(f"user_{Path(source).stem}")
    same = (module for module in known if module and getattr(module, "__file__", "") == source)
    return next(same, None) or import_code(source, sources)


def describe_error(error: Exception) -> str:
    """Says what was raised and, unless that was in rlexp itself, where."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = frame.filename.startswith(("<frozen", f"{Path(__file__).parents[1]}/"))
    place = "" if ours else f" (at {frame.filename}, line {frame.lineno})"
    return redact(f"raised {type(error).__name__}: {error}{place}")


def _code_of(function: Any) -> Any:
    """Looks through decorators, `functools.partial` and objects that can be called."""
    function = inspect.unwrap(getattr(function, "func", function))
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
