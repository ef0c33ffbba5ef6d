"""Runs the user's agent for one episode. This runs in a process that is forked for it."""

import asyncio
import copy
import inspect
import math
import os
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlexp.datasets.picture_rows import with_pictures_as
from rlexp.errors import UsageError
from rlexp.files.pictures import Picture
from rlexp.files.redaction import redact, without_secret_variables
from rlexp.types import Key
from rlexp.usercode.code import Code
from rlexp.usercode.functions import named_by
from rlexp.usercode.processes import adopt_orphans
from rlexp.usercode.randomness import Generators
from rlexp.usercode.sources import files_since, is_the_users, libraries_since, pin_imports

_KEY, _URLS = "OPENAI_API_KEY", ("OPENAI_BASE_URL", "OPENAI_API_BASE")
_NOWHERE = "http://127.0.0.1:0/v1"
# Frameworks would otherwise send their makers what the agent does. The user's own values stay.
_QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "ANONYMIZED_TELEMETRY": "false",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


@dataclass(frozen=True)
class Outcome:
    returned: float | str | None = None
    fault: str = ""  # what it did in place of returning one of those
    kind: str = ""  # the same for faults that need only one warning
    imported: tuple[str, ...] = ()  # the libraries that it loaded as it ran


class AgentHost:
    def __init__(self, code: Code) -> None:
        self._code = code
        os.environ.update({name: v for name, v in _QUIET.items() if name not in os.environ})
        proxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        direct = proxied if proxied == "*" else ",".join(filter(None, (proxied, "127.0.0.1")))
        os.environ.update(no_proxy=direct, NO_PROXY=direct)
        _point_at(_NOWHERE, "no-episode-yet")
        pin_imports(code.sources)
        known = set(sys.modules)
        with _readers_of_address() as readers:
            self._agent = code.load()
        self._own = {  # the user's modules, with their files
            name: file
            for name, file in files_since(known).items()
            if file in code.sources or (is_the_users(Path(file)) and not name.startswith("rlexp."))
        }
        self._has_client = not readers.isdisjoint(self._own.values())
        self._generators = Generators()

    def run(self, arguments: dict[str, Any], key: Key) -> Outcome:
        """`arguments` has all that the agent may name, with the endpoint's address and key."""
        _point_at(arguments["base_url"], arguments["api_key"])
        adopt_orphans()
        known = set(sys.modules)
        taken = with_pictures_as(named_by(self._agent, arguments), Picture.decode)
        try:
            inspect.signature(self._agent).bind(**taken)
        except TypeError as error:
            raise UsageError(
                f"{self._code.key}: {self._code.name} is {error}. It can take "
                f"{', '.join(arguments)}."
            ) from None
        try:
            returned = self._loaded(key)(**taken)
            if inspect.isawaitable(returned):
                returned = asyncio.run(_awaited(returned))
        except BaseException as error:  # noqa: BLE001 - It is the user's code, and is counted.
            return self._raised(error)
        imported = tuple(libraries_since(known))
        if returned is None or isinstance(returned, str):
            return Outcome(returned and str(returned), imported=imported)
        with suppress(Exception):  # An array raises what its library likes.
            if math.isfinite(returned):
                return Outcome(float(returned), imported=imported)
        fault = f"returned {returned!r:.80}, which is not a finite number, text or None"
        return Outcome(fault=fault, kind="returned")

    def _loaded(self, key: Key) -> Callable[..., Any]:
        """Runs the user's files again if they made a client, so that it has this episode's key."""
        self._generators.seed(key)
        if not self._has_client:
            return self._agent
        for name in self._own:
            sys.modules.pop(name, None)
        agent = replace(self._code, supplied=copy.copy(self._code.supplied)).load()
        self._generators.collect()
        self._generators.seed(key)  # The files may have set a seed of their own.
        return agent

    def _raised(self, error: BaseException) -> Outcome:
        """Names the last line of the user's own, since a framework's says little."""
        frames = traceback.extract_tb(error.__traceback__)
        frame = ([each for each in frames if each.filename in self._own.values()] or frames)[-1]
        said = without_secret_variables(str(error)).encode(errors="replace").decode()
        name, place = type(error).__name__, f"(at {frame.filename}, line {frame.lineno})"
        return Outcome(fault=redact(f"raised {name}: {said:.500} {place}"), kind=name + place)


async def _awaited(work: Awaitable[Any]) -> Any:
    return await work


def _point_at(url: str, key: str) -> None:
    os.environ.update(dict.fromkeys(_URLS, url) | {_KEY: key})


@contextmanager
def _readers_of_address() -> Iterator[set[str]]:
    """Collects the files whose top level looks up the endpoint's address or key."""
    readers, usual = set[str](), type(os.environ)

    class Watched(usual):  # type: ignore[misc, valid-type]
        def __getitem__(self, name: str) -> str:
            if name in (_KEY, *_URLS):
                frames = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
                readers.update([c.co_filename for c in frames if c.co_name == "<module>"][:1])
            return super().__getitem__(name)

    os.environ.__class__ = Watched
    try:
        yield readers
    finally:
        os.environ.__class__ = usual
