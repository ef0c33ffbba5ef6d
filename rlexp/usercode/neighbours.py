"""The files beside a user's file, which it may import and the rest of the process does not see."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from rlexp.usercode.sources import Sources, digest_of, files_since, pin_imports

# What has been imported from a folder, by that folder and the digest of its code.
_SET_ASIDE: dict[tuple[Path, str], dict[str, ModuleType]] = {}


@dataclass(frozen=True)
class Neighbours:
    """Makes a folder importable for the length of a block.

    The driver and the ranks outlive a run. Python keeps one module of each name, so the next
    run's `import helper` would get this run's file, though it has another or has edited it.
    """

    folder: Path
    sources: Sources

    @contextmanager
    def importable(self) -> Iterator[None]:
        own = _SET_ASIDE.setdefault((self.folder, digest_of(self.sources)), {})
        known = set(sys.modules)
        sys.modules.update({name: own[name] for name in own.keys() - known})
        sys.path.insert(0, str(self.folder))
        finder = pin_imports(self.sources)
        try:
            yield
        finally:
            sys.meta_path.remove(finder)
            sys.path.remove(str(self.folder))
            own |= {name: sys.modules.pop(name) for name in self._imported_since(known)}

    def _imported_since(self, known: set[str]) -> list[str]:
        """Names the new modules of the folder, with the whole of each new package in it."""
        files = [(_top(name), Path(file)) for name, file in files_since(known).items()]
        ours = {
            top
            for top, file in files
            if file.parent == self.folder or file.is_relative_to(self.folder / top)
        } - known
        return [name for name in sys.modules.keys() - known if _top(name) in ours]


def _top(module: str) -> str:
    return module.partition(".")[0]
