"""The user's tools and environment class: where their code is, and the limits on it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rlexp.errors import UsageError
from rlexp.usercode.functions import NOTHING, PYTHON, Supplied, UserFunction, located
from rlexp.usercode.sources import Sources, digest_of, read_sources

if TYPE_CHECKING:  # The tools' processes import this module, and start sooner without pydantic.
    from rlexp.config.schema import EnvironmentConfig


@dataclass(frozen=True)
class Code:
    """What one `FILE.py:NAME` names."""

    key: str  # the setting
    module: str  # a file's absolute path, or an importable name
    name: str
    supplied: UserFunction | None = None  # from the Python API
    sources: Sources = field(default_factory=dict)

    @classmethod
    def of(cls, key: str, reference: str, supplied: Supplied) -> "Code":
        module, _, name = reference.rpartition(":")
        if module == PYTHON:
            return cls(key, module, name, supplied.function(key, name.partition("@")[0]))
        if not (module and name):
            what = "FUNCTION" if key == "environment.tools" else "CLASS"
            raise UsageError(f"{key}: write FILE.py:{what}, not {reference}.")
        module = located(key, module)
        try:
            return cls(key, module, name, sources=read_sources(module))
        except OSError as error:
            raise UsageError(f"{key}: {error.filename}: {error.strerror}.") from None


@dataclass(frozen=True)
class EnvironmentSpec:
    tools: tuple[Code, ...]
    factory: Code | None  # environment.factory or environment.dialogue
    is_dialogue: bool
    timeout: float
    max_output: int
    workers: int

    @classmethod
    def of(cls, config: "EnvironmentConfig", supplied: Supplied = NOTHING) -> "EnvironmentSpec":
        tools = tuple(Code.of("environment.tools", each, supplied) for each in config.tool_list)
        key, named = "dialogue" if config.dialogue else "factory", config.dialogue or config.factory
        factory = Code.of(f"environment.{key}", named, supplied) if named else None
        limits = config.timeout, config.max_output, config.workers
        return cls(tools, factory, bool(config.dialogue), *limits)

    @property
    def code(self) -> tuple[Code, ...]:
        return (*self.tools, self.factory) if self.factory else self.tools

    @property
    def sources(self) -> dict[str, bytes]:
        return {path: text for each in self.code for path, text in each.sources.items()}

    @property
    def fingerprint(self) -> str:
        """A hash that is equal for the same code, wherever its files are."""
        return digest_of({"": repr([each.name for each in self.code]).encode()} | self.sources)
