"""The user's tools, environment class or agent: where their code is, and the limits on it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlexp.usercode.code import Code
from rlexp.usercode.functions import NOTHING, Supplied
from rlexp.usercode.sources import digest_of

if TYPE_CHECKING:  # The tools' processes import this module, and start sooner without pydantic.
    from rlexp.config.schema import EnvironmentConfig


@dataclass(frozen=True)
class EnvironmentSpec:
    tools: tuple[Code, ...]
    factory: Code | None  # environment.factory or environment.dialogue
    is_dialogue: bool
    timeout: float
    max_output: int
    workers: int
    agent: Code | None = None

    @classmethod
    def of(cls, config: "EnvironmentConfig", supplied: Supplied = NOTHING) -> "EnvironmentSpec":
        tools = tuple(Code.named("environment.tools", t).read(supplied) for t in config.tool_list)
        factory = None
        if named := config.dialogue or config.factory:
            key = f"environment.{'dialogue' if config.dialogue else 'factory'}"
            factory = Code.named(key, named, "CLASS").read(supplied)
        limits = config.timeout, config.max_output, config.workers
        agent = (
            Code.named("environment.agent", config.agent).read(supplied) if config.agent else None
        )
        return cls(tools, factory, bool(config.dialogue), *limits, agent)

    @property
    def code(self) -> tuple[Code, ...]:
        return (*self.tools, *filter(None, (self.factory, self.agent)))

    @property
    def sources(self) -> dict[str, bytes]:
        return {path: text for each in self.code for path, text in each.sources.items()}

    @property
    def fingerprint(self) -> str:
        """A hash that is equal for the same code, wherever its files are."""
        names = [f"{each.name}@{each.digest}" if each.digest else each.name for each in self.code]
        return digest_of({"": repr(names).encode()} | self.sources)
