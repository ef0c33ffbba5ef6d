"""The files of the user's code, read once so that an edit cannot change a run as it goes."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

Sources = Mapping[str, bytes]  # each file's content, by its absolute path


def read_sources(source: str) -> dict[str, bytes]:
    """Reads a file or a module, and what it imports from beside it. It runs none of them."""
    if source.endswith(".py"):
        root, pending = Path(source).parent, [Path(source)]
    else:
        top = importlib.util.find_spec(source.partition(".")[0] or "_")
        if top is None:
            return {}  # The import that follows says what is wrong.
        root = Path(next(iter(top.submodule_search_locations or ()), top.origin or "")).parent
        pending = list(_files_of(root, source))
    installed = root.name in ("site-packages", "dist-packages")  # Its neighbours are libraries.
    sources: dict[str, bytes] = {}
    for file in pending:
        if str(file) not in sources:
            sources[str(file)] = file.read_bytes()
            if not installed:
                pending += _imported_files(file, sources[str(file)], root)
    return sources


def digest_of(sources: Sources) -> str:
    """Hashes the contents alone, so that a copy in another folder counts as the same code."""
    digests = sorted(hashlib.sha256(text).digest() for text in sources.values())
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _imported_files(file: Path, text: bytes, root: Path) -> Iterator[Path]:
    with suppress(SyntaxError, ValueError):  # The import that follows names the line.
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _files_of(root, alias.name)
            elif isinstance(node, ast.ImportFrom) and node.level <= len(file.parents):
                start = file.parents[node.level - 1] if node.level else root
                for alias in node.names:
                    yield from _files_of(start, f"{node.module or ''}.{alias.name}")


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
        if spec and spec.origin and spec.origin in self._sources:
            spec.loader = PinnedLoader(name, spec.origin, self._sources[spec.origin])
        return spec


def pin_imports(sources: Sources) -> None:
    """From now on, this process imports those files as they were read."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _PinnedFinder(sources))
