"""An import hook that adds a module's released names to it, as names.py lists them."""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from rlexp.compat import names

_TABLES = names.MOVED, names.RENAMED_METHODS, names.ADAPTED_METHODS, names.RENAMED_ARGUMENTS
_MODULES = {key.partition(":")[0] for table in _TABLES for key in table}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        spec: Any = PathFinder.find_spec(name, path) or ModuleSpec(name, _RemovedModule())
        execute = spec.loader.exec_module

        def execute_and_restore(module: ModuleType) -> None:
            execute(module)
            _restore(module)

        spec.loader.exec_module = execute_and_restore
        return spec


class _RemovedModule(Loader):
    def exec_module(self, module: ModuleType) -> None:
        """It has no code, only released names."""


def _restore(module: ModuleType) -> None:
    def entries(table: Mapping[str, Any]) -> list[tuple[str, Any]]:
        prefix = f"{module.__name__}:"
        return [(k.removeprefix(prefix), v) for k, v in table.items() if k.startswith(prefix)]

    if moved := names.MOVED.get(module.__name__):
        vars(module)["__getattr__"] = functools.partial(_moved, module, moved)
    for path, renames in entries(names.RENAMED_ARGUMENTS):
        _accept_arguments(module, path, renames)
    for name, renames in entries(names.RENAMED_METHODS):
        _alias_methods(getattr(module, name), renames)
    for name, (adapter, members) in entries(names.ADAPTED_METHODS):
        for member in members:
            setattr(getattr(module, name), member, _Borrowed(adapter, member))


def _resolve(reference: str) -> Any:
    module, _, name = reference.partition(":")
    return getattr(importlib.import_module(module), name)


def _moved(module: ModuleType, moved: Mapping[str, str], name: str) -> Any:
    if name == "__all__":  # `import *` would not find the released names otherwise.
        return [each for each in (*vars(module), *moved) if not each.startswith("_")]
    if name not in moved:
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
    return _resolve(moved[name])


class _Borrowed:
    """A method or property of an adapter class, which is imported only if it is used."""

    def __init__(self, adapter: str, member: str) -> None:
        self._adapter, self._member = adapter, member

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return vars(_resolve(self._adapter))[self._member].__get__(instance, owner)


def _alias_methods(base: Any, renames: Mapping[str, str]) -> None:
    """Gives a method both its names, also in a subclass that overrides it under either."""

    def alias(cls: Any) -> None:
        for old, new in renames.items():
            if own := next((name for name in (old, new) if name in vars(cls)), None):
                setattr(cls, new if own == old else old, vars(cls)[own])
        for subclass in cls.__subclasses__():
            alias(subclass)

    def on_subclass(cls: Any, **options: Any) -> None:
        super(base, cls).__init_subclass__(**options)
        alias(cls)

    for old, new in renames.items():
        if not hasattr(base, old) and new not in vars(base):  # It is inherited.
            setattr(base, new, getattr(base, new))
    alias(base)
    base.__init_subclass__ = classmethod(on_subclass)


def _accept_arguments(module: ModuleType, path: str, renames: Mapping[str, str]) -> None:
    """For a constructor, the old name also reads the field that has the new one."""
    *outer, name = path.split(".")
    owner = functools.reduce(getattr, outer, module)
    function: Callable[..., Any] = getattr(owner, name)

    def translating(*args: Any, **kwargs: Any) -> Any:
        translated = {renames[old]: kwargs.pop(old) for old in renames if old in kwargs}
        return function(*args, **kwargs | translated)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return translating(self, *args, **kwargs)

    # Ray takes the first parameter of an actor's method for `self`, even if that is `*args`.
    wrapper = functools.wraps(function)(method if outer else translating)
    del wrapper.__wrapped__  # Its signature would deny the old names.
    setattr(owner, name, wrapper)
    for old, new in renames.items() if name == "__init__" else ():
        setattr(owner, old, property(lambda self, new=new: getattr(self, new)))  # type: ignore[misc]
