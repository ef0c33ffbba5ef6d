"""Runs the user's tools and environments as TRL does. This runs in a tool process."""

import asyncio
import gc
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from rlexp.datasets.picture_marks import joined
from rlexp.datasets.picture_rows import is_picture_part, picture_of, with_pictures_as
from rlexp.datasets.tools import Tool
from rlexp.episodes.spec import EnvironmentSpec
from rlexp.errors import UsageError
from rlexp.files.pictures import Picture, is_image
from rlexp.files.redaction import without_secret_variables
from rlexp.process.signals import alarm
from rlexp.rewards.final_state import Copy, FinalState
from rlexp.types import Key
from rlexp.usercode.code import describe_error
from rlexp.usercode.functions import named_by
from rlexp.usercode.randomness import Generators
from rlexp.usercode.sources import pin_imports

_NO_TOOLS = ("reset", "get_reward")


@dataclass(frozen=True)
class ToolResult:
    """What the model is told after a call."""

    text: str
    is_error: bool = False
    timed_out: bool = False

    @classmethod
    def error(cls, message: str, *, timed_out: bool = False) -> "ToolResult":
        return cls(str({"error": message}), True, timed_out)

    @classmethod
    def of_timeout(cls, seconds: float) -> "ToolResult":
        return cls.error(f"The tool did not return within {seconds:g} seconds.", timed_out=True)


@dataclass(frozen=True)
class Description:
    schemas: list[Tool]
    has_reward: bool


class _Overdue(BaseException):
    """A call's timeout. It is no `Exception`, so a tool's `except Exception` lets it pass."""


class ToolHost:
    def __init__(self, spec: EnvironmentSpec) -> None:
        pin_imports(spec.sources)
        self._spec = spec
        self._built: list[object] = []  # They stay open until rewards have read them.
        self._functions = [code.load() for code in spec.tools]
        self._factory = spec.factory.load() if spec.factory else None
        self._generators = Generators()  # Seeded for each call, as a process serves any episode.
        self._environment: Any = None
        self._runner = asyncio.Runner()  # one loop for the process, as a client may be bound to it

    def describe(self) -> Description:
        has_reward = self.has_reward()
        return Description([_schema(*each) for each in self._tools().items()], has_reward)

    def has_reward(self) -> bool:
        self._build()
        return hasattr(self._environment, "get_reward")

    def makes_prompt(self, row: dict[str, Any]) -> bool:
        """Says whether `reset` returns text for a row that has none."""
        try:
            text, _ = self.reset(row, (0,), copies=False)
        except UsageError:  # It needs some column. Any other fault will show in the first episode.
            return False
        return bool(text and text.strip())

    def reset(self, row: dict[str, Any], key: Key, copies: bool) -> tuple[str | None, FinalState]:
        """Returns the text for the prompt, and what stands for the environment if it gets lost."""
        self._generators.seed(key)
        self._build()
        row = with_pictures_as(named_by(self._environment.reset, row), Picture.decode)
        said = self._said("reset", **row)
        return None if said is None else joined(said), self._state(copies, is_lost=True)

    def call(self, name: str, arguments: dict[str, Any], key: Key) -> ToolResult:
        self._generators.seed(key)
        if not (tool := self._tools().get(name)):
            return ToolResult.error(self._cut(f"Tool {name} not found."))
        try:
            return ToolResult(self._cut(*_parts(self._run(tool, **arguments))))
        except _Overdue:
            return ToolResult.of_timeout(self._spec.timeout)
        except (Exception, SystemExit, asyncio.CancelledError) as error:  # noqa: BLE001 - The model is told.
            said = without_secret_variables(str(error))
            return ToolResult.error(self._cut(said or type(error).__name__))

    def step(self, text: str, key: Key) -> str | None:
        self._generators.seed(key)
        reply = self._said("step", text)
        return None if reply is None else self._cut(*reply)

    def finish(self, key: Key, copies: bool) -> FinalState:
        self._generators.seed(key)
        reward = self._method("get_reward") if hasattr(self._environment, "get_reward") else None
        if reward is not None and not (hasattr(reward, "__float__") and math.isfinite(reward)):
            self._refuse("get_reward", f"returned {reward!r:.80}, not a finite number or None")
        return self._state(copies, None if reward is None else float(reward))

    def clear(self) -> None:
        """Closes its environments, and lets go of them."""
        while self._built:
            self._environment = self._built.pop()
            if _closes(self._environment):
                self._method("close")
        self._environment = None
        gc.collect()

    def _build(self) -> None:
        if self._factory:
            self._environment = self._strictly("__init__", self._factory)
            self._built.append(self._environment)
            for name in ("reset", "step") if self._spec.is_dialogue else ("reset",):
                if not callable(getattr(self._environment, name, None)):
                    self._refuse(name, "is missing")

    def _tools(self) -> dict[str, Callable[..., Any]]:
        tools = list(self._functions)
        if self._environment is not None and not self._spec.is_dialogue:
            # They are listed on the class, since the instance would evaluate its properties.
            names = (
                name for name, _ in inspect.getmembers(type(self._environment), inspect.isfunction)
            )
            own = (*_NO_TOOLS, "close") if _closes(self._environment) else _NO_TOOLS
            public = (name for name in names if not name.startswith("_") and name not in own)
            tools += [getattr(self._environment, name) for name in public]
        by_name: dict[str, Callable[..., Any]] = {}
        for tool in tools:
            if not (inspect.isroutine(inspect.unwrap(tool)) and hasattr(tool, "__name__")):
                raise UsageError(
                    f"environment.tools takes functions, and {tool!r:.80} is none. A class whose "
                    "methods are tools goes in environment.factory."
                )
            if by_name.setdefault(tool.__name__, tool) is not tool:
                raise UsageError(f"Two tools are called {tool.__name__}. Rename one.")
        return by_name

    def _said(self, method: str, /, *arguments: Any, **keywords: Any) -> list[str | Picture] | None:
        if (said := self._method(method, *arguments, **keywords)) is None:
            return None
        if not (isinstance(said, str) or _are_parts(said)):
            self._refuse(method, f"returned {said!r:.80}, which is neither text nor None")
        return self._strictly(method, _parts, said)

    def _method(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        return self._strictly(name, getattr(self._environment, name), *arguments, **keywords)

    def _strictly(self, name: str, code: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """Runs what the model did not call. A fault there is the user's, and stops the run."""
        try:
            return self._run(code, *args, **keywords)
        except _Overdue:
            late = f"did not return within {self._spec.timeout:g} seconds (environment.timeout)"
            self._refuse(name, late)
        except Exception as error:  # noqa: BLE001 - It is the user's code.
            self._refuse(name, describe_error(error))

    def _run(self, code: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Interrupts code that is overdue, which spares the environment's state. A kill is next."""
        seconds = self._spec.timeout
        with alarm(seconds, _interrupt):
            returned = code(*arguments, **keywords)
        if not inspect.isawaitable(returned):
            return returned

        async def wait() -> Any:
            task = asyncio.ensure_future(returned)
            await asyncio.wait([task], timeout=seconds)
            return task.result() if not task.cancel() else _interrupt()

        return self._runner.run(wait())

    def _cut(self, *parts: str | Picture) -> str:
        """Joins parts, with all their pictures and up to `environment.max_output` characters."""
        kept, room = list[str | Picture](), self._spec.max_output
        for part in parts:
            kept.append(_as_text(part[: max(room, 0)]) if isinstance(part, str) else part)
            room -= len(part) if isinstance(part, str) else 0
        return joined([*kept, f"\n[{-room} more characters were cut]" * (room < 0)])

    def _state(
        self, copies: bool, reward: float | None = None, *, is_lost: bool = False
    ) -> FinalState:
        copy = Copy.of(self._environment) if copies else None
        return FinalState(type(self._environment).__name__, reward, copy, is_lost)

    def _refuse(self, method: str, fault: str) -> NoReturn:
        code = self._spec.factory
        assert code is not None
        raise UsageError(f"{code.key}: {code.name}.{method} {fault}.") from None


def _schema(name: str, tool: Callable[..., Any]) -> Tool:
    from transformers import utils  # Only the process that describes needs it.

    try:
        return utils.get_json_schema(tool)
    except (utils.DocstringParsingException, utils.TypeHintParsingException) as error:
        hint = " A method whose name starts with _ is no tool." if inspect.ismethod(tool) else ""
        raise UsageError(
            f"The tool {name} needs type hints, and a docstring whose Args: section "
            f"describes each argument. {str(error).rstrip('.')}.{hint}"
        ) from None


def _closes(environment: Any) -> bool:
    """Says whether it has a `close()`. One that needs arguments, as for a door, is a tool."""
    try:
        inspect.signature(environment.close).bind()
    except (AttributeError, TypeError):
        return False
    return True


def _interrupt(*_: object) -> NoReturn:
    raise _Overdue


def _parts(result: Any) -> list[str | Picture]:
    """Returns a result's texts and pictures. What has neither form is spelled as Python does."""
    if not _are_parts(result):
        return [_as_text(result)]
    return [
        picture_of(part)
        if _is_picture(part)
        else _as_text(part["text"] if _is_text(part) else part)
        for part in (result if isinstance(result, list | tuple) else [result])
    ]


def _are_parts(result: Any) -> bool:
    """Knows a picture, a list that holds one, and TRL's list of text parts."""
    if not isinstance(result, list | tuple):
        return _is_picture(result)
    return any(map(_is_picture, result)) or (bool(result) and all(map(_is_text, result)))


def _is_picture(part: Any) -> bool:
    """A part that only names a file or an address is data, such as a search's result."""
    if not is_picture_part(part):
        return is_image(part)
    held = part.get("image") or part.get("image_url")
    held = held.get("url") if isinstance(held, dict) else held
    return is_image(held) or isinstance(held, bytes) or str(held).startswith("data:")


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and "text" in part


def _as_text(result: object) -> str:
    """Mends half of a surrogate pair, which would crash a tokenizer."""
    return str(result).encode(errors="replace").decode()
