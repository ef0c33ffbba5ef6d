"""Calls to ranks that are Ray actors, and what it means when one does not come back."""

import errno
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from rlexp.errors import RunError, UsageError, WorkerLostError
from rlexp.parallel.groups import Group
from rlexp.runtime.memory import TRAINING_ADVICE
from rlexp.runtime.placement import Node

_GRACE = 3  # seconds for the other ranks to fail too, so that the cause can be told from its echoes
_NO_ROOM = errno.ENOSPC, errno.EDQUOT
_COLOUR = re.compile(r"\x1b\[\d+m")

Calls = dict[Any, str]  # Ray's reference to each result, with the name of the rank


@dataclass(frozen=True)
class Rank:
    name: str
    actor: Any
    node: Node


@dataclass(frozen=True)
class Actors:
    """Ranks that run the same calls."""

    ray: Any
    ranks: Sequence[Rank]
    timeout: float

    def __getitem__(self, part: slice) -> "Actors":
        return Actors(self.ray, self.ranks[part], self.timeout)

    @property
    def names(self) -> list[str]:
        return [rank.name for rank in self.ranks]

    def host(self, build: Callable[[Group], Any]) -> None:
        self.finish({rank.actor.host.remote(build): rank.name for rank in self.ranks})

    def call(self, method: str, *arguments: Any) -> Any:
        """All come to the same result, and the first returns it."""
        return self.finish(self.start(method, *arguments))[0]

    def call_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self.finish(self.start_each(method, arguments))

    def start(self, method: str, *arguments: Any) -> Calls:
        shared = self.ray.put(arguments)
        return {r.actor.call.remote(method, shared, r is self.ranks[0]): r.name for r in self.ranks}

    def start_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Calls:
        pairs = zip(self.ranks, arguments, strict=True)
        return {rank.actor.call.remote(method, own, True): rank.name for rank, own in pairs}

    def finish(self, calls: Calls) -> list[Any]:
        pending, failures = list(calls), dict[str, Exception]()
        deadline = time.monotonic() + self.timeout + _GRACE
        while pending and (left := deadline - time.monotonic()) > 0:
            done, pending = self.ray.wait(pending, timeout=left)
            try:
                self.ray.get(done)
            except self.ray.exceptions.RayError as error:
                cause = getattr(error, "cause", None)
                if (
                    isinstance(cause, UsageError | RunError)
                    or getattr(cause, "errno", 0) in _NO_ROOM
                ):
                    assert cause is not None
                    raise cause from None
                failures[calls[done[0]]] = error
                deadline = min(deadline, time.monotonic() + _GRACE)
        if pending or failures:
            raise self._diagnosis(failures, [calls[call] for call in pending])
        return self.ray.get(list(calls))

    def _diagnosis(self, failures: dict[str, Exception], silent: list[str]) -> RunError:
        for name, error in failures.items():
            if isinstance(error, self.ray.exceptions.OutOfMemoryError):
                return RunError(
                    f"Ray ended {name}, as its node ran out of memory. {TRAINING_ADVICE}"
                )
            if not isinstance(error, self.ray.exceptions.RayTaskError):
                detail = str(error).partition("Worker exit detail:")[2].strip() or str(error)
                return WorkerLostError(f"{name} died. {detail}")
            if not _is_echo(error.cause):
                return RunError(f"{name} failed:\n{_COLOUR.sub('', str(error))}")
        if silent:
            return WorkerLostError(
                f"{', '.join(silent)} gave no answer within {self.timeout:g} seconds "
                "(cluster.timeout)."
            )
        name, error = next(iter(failures.items()))
        return WorkerLostError(f"{name} lost its peers. {getattr(error, 'cause', error)}")


def _is_echo(error: BaseException) -> bool:
    """Whether a rank failed only because it was waiting for another."""
    if isinstance(error, dist.DistBackendError):  # or NCCL has failed for a reason of its own
        return bool(re.search("(?i)remote|time.{0,2}out|aborted|closed|reset by peer", str(error)))
    return isinstance(error, dist.DistError) or "gloo/transport" in str(error)
