"""The files of the user's code, read once so that an edit cannot change a run as it goes."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

Sources = Mapping[str, bytes]  # each file's content, by its absolute path
MAX_FILES = 300  # A function may import a large library from a clone.
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


def read_sources(source: str) -> dict[str, bytes]:
    """Reads a file or a module, and what it imports of the user's code. It runs none of them."""
    roots = [Path(entry).resolve() for entry in sys.path if is_the_users(Path(entry).resolve())]
    if source.endswith(".py"):
        roots, pending = [Path(source).parent, *roots], [Path(source)]
    else:
        pending = _first_found([Path(entry).resolve() for entry in sys.path], source)
    sources: dict[str, bytes] = {}
    for file in pending:
        if str(file) not in sources and len(sources) < MAX_FILES:
            sources[str(file)] = file.read_bytes()
            if is_the_users(file):
                pending += _imported_files(file, sources[str(file)], roots)
    return sources


def is_the_users(path: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (installed or path.is_relative_to(_STANDARD_LIBRARY))


def files_since(known: Collection[str]) -> dict[str, str]:
    """Returns the file of each module that this process has imported beyond the known ones."""
    new = {name: module for name, module in list(sys.modules.items()) if name not in known}
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in new.items()}
    return {name: file for name, file in files.items() if isinstance(file, str)}


def libraries_since(known: Collection[str]) -> list[str]:
    return [name for name, file in files_since(known).items() if not is_the_users(Path(file))]


def digest_of(sources: Sources) -> str:
    """Hashes the contents alone, so that a copy in another folder counts as the same code."""
    digests = sorted(hashlib.sha256(text).digest() for text in sources.values())
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _imported_files(file: Path, text: bytes, roots: Sequence[Path]) -> Iterator[Path]:
    with suppress(SyntaxError, ValueError):  # The import that follows names the line.
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _first_found(roots, alias.name)
            elif isinstance(node, ast.ImportFrom) and node.level <= len(file.parents):
                starts = [file.parents[node.level - 1]] if node.level else roots
                for alias in node.names:
                    yield from _first_found(starts, f"{node.module or ''}.{alias.name}")


def _first_found(roots: Sequence[Path], module: str) -> list[Path]:
    return next(filter(None, (list(_files_of(root, module)) for root in roots)), [])


def _files_of(folder: Path, module: str) -> Iterator[Path]:
    """Yields the files that importing a dotted name from the folder would run."""
    for name in filter(None, module.split(".")):
        if name == "rlexp":  # Its version and commit are recorded instead.
            return
        yield from filter(Path.is_file, (folder / f"{name}.py", folder / name / "__init__.py"))
        folder /= name


class PinnedLoader(SourceFileLoader):
    """Runs the given text. Python's cached bytecode can miss an edit that keeps a file's size."""

    def __init__(self, name: str, path: str, text: bytes) -> None:
        super().__init__(name, path)
        self._text = text

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self._text, self.path)


class _PinnedFinder(MetaPathFinder):
    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if not (spec and spec.origin and spec.origin in self._sources):
            return None  # A later finder may have pinned it.
        spec.loader = PinnedLoader(name, spec.origin, self._sources[spec.origin])
        return spec


def pin_imports(sources: Sources) -> MetaPathFinder:
    """Makes this process import those files as they were read, whatever is edited later."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder := _PinnedFinder(sources))
    return finder
