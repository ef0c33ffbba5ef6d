"""The user's modules that a function imports, which the rest of the process does not see."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from rlexp.usercode.sources import Sources, digest_of, files_since, is_the_users, pin_imports

# What has been imported, by the setting's file or module and the digest of its code.
_SET_ASIDE: dict[tuple[str, str], dict[str, ModuleType]] = {}


class Neighbours:
    """Makes a file's or a module's own imports visible for the length of a block.

    The driver and the ranks outlive a run. Python keeps one module of each name, so the next
    run's `import helper` would get this run's file, though it has another or has edited it.
    """

    def __init__(self, source: str, sources: Sources) -> None:
        self._sources, self._key = sources, (source, digest_of(sources))
        self._folders = [Path(source).parent] if source.endswith(".py") else []

    @contextmanager
    def importable(self) -> Iterator[None]:
        own, known = _SET_ASIDE.setdefault(self._key, {}), set(sys.modules)
        sys.modules.update({name: own[name] for name in own.keys() - known})
        sys.path[:0] = map(str, self._folders)
        finder = pin_imports(self._sources)
        try:
            yield
        finally:
            sys.meta_path.remove(finder)
            for folder in self._folders:
                sys.path.remove(str(folder))
            own |= {name: sys.modules.pop(name) for name in self._imported_since(known)}

    def _imported_since(self, known: set[str]) -> list[str]:
        """Names the user's new modules, with the whole of each new package."""
        files = [(_top(name), Path(file)) for name, file in files_since(known).items()]
        ours = {top for top, file in files if self._owns(top, file)} - known
        return [name for name in sys.modules.keys() - known if _top(name) in ours]

    def _owns(self, top: str, file: Path) -> bool:
        beside = any(file.parent == at or file.is_relative_to(at / top) for at in self._folders)
        return beside or (is_the_users(file) and str(file.resolve()) in self._sources)


def _top(module: str) -> str:
    return module.partition(".")[0]
