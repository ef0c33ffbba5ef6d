"""The one loader of what a setting names, such as a reward, a tool, an agent or a loss."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from rlexp.errors import UsageError, did_you_mean
from rlexp.files.redaction import redact
from rlexp.usercode.functions import NOTHING, PYTHON, Supplied, UserFunction
from rlexp.usercode.neighbours import Neighbours
from rlexp.usercode.sources import PinnedLoader, Sources, read_sources


@dataclass(frozen=True)
class Code:
    """A `FILE.py:NAME`, a `MODULE:NAME`, or the `<python>:NAME@HASH` of a supplied function.

    The driver names it and reads its files. The process that is to run it loads it.
    """

    key: str  # the setting
    module: str  # a file's absolute path, an importable name, or `<python>`
    name: str
    digest: str = field(default="", compare=False)  # the HASH
    supplied: UserFunction | None = field(default=None, compare=False)
    sources: Sources = field(default_factory=dict, compare=False)

    @classmethod
    def named(cls, key: str, reference: str, what: str = "FUNCTION") -> "Code":
        module, _, name = reference.rpartition(":")
        if not (module and name):
            raise UsageError(f"{key}: write FILE.py:{what}, not {reference}.")
        if module == PYTHON:
            return cls(key, module, *name.partition("@")[::2])
        if not module.endswith(".py"):
            return cls(key, module, name)
        if not (file := Path(module).expanduser()).is_file():
            raise UsageError(f"{key}: there is no file {module}.")
        return cls(key, str(file.resolve()), name)

    def read(self, supplied: Supplied = NOTHING) -> "Code":
        """Attaches the code itself, and runs none of it."""
        if self.module == PYTHON:
            return replace(self, supplied=supplied.function(self.key, self.name))
        try:
            return replace(self, sources=read_sources(self.module))
        except OSError as error:
            raise UsageError(f"{self.key}: {error.filename}: {error.strerror}.") from None

    def load(self) -> Callable[..., Any]:
        """Imports it in a process of the user's code, where several may share one module."""
        return self.supplied.function if self.supplied else self._find(import_once)[1]

    def load_by_value(self) -> UserFunction:
        """Imports it anew in the driver, as a function that can be sent to the ranks."""
        if self.supplied:
            return self.supplied
        neighbours = Neighbours(self.module, self.sources)
        with neighbours.importable():
            module, function = self._find(_import)
            if self.module.endswith(".py"):
                cloudpickle.register_pickle_by_value(module)
            return UserFunction(self.key, self.name, function, self.sources, neighbours.importable)

    def _find(self, importer: Callable[[str, Sources], ModuleType]) -> tuple[ModuleType, Any]:
        subject = f"{self.key}: {self.module}"
        try:
            module = importer(self.module, self.sources)
        except Exception as error:
            raise UsageError(f"{subject} {describe_error(error)}.") from error
        if not callable(found := getattr(module, self.name, None)):
            hint = did_you_mean(self.name, dir(module)) if found is None else ""
            raise UsageError(f"{subject} has no function or class {self.name}.{hint}")
        return module, found


def _import(source: str, sources: Sources) -> ModuleType:
    """Imports a module by its name, or runs a file whose content is in `sources`."""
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
    """Imports a module or a file, unless this process has run it already."""
    known = sys.modules.get(Path(source).stem), sys.modules.get(f"user_{Path(source).stem}")
    same = (module for module in known if module and getattr(module, "__file__", "") == source)
    return next(same, None) or _import(source, sources)


def describe_error(error: Exception) -> str:
    """Says what was raised and, unless that was in rlexp itself, where."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = frame.filename.startswith(("<frozen", f"{Path(__file__).parents[1]}/"))
    place = "" if ours else f" (at {frame.filename}, line {frame.lineno})"
    return redact(f"raised {type(error).__name__}: {error}{place}")
