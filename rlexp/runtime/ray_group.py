"""A worker group whose ranks are Ray actors, and what it means when one does not answer."""

import errno
import re
import textwrap
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from rlexp.errors import RunError, UsageError, WorkerLostError
from rlexp.parallel.groups import Group
from rlexp.parallel.nccl_environment import nccl_advice
from rlexp.process.background import LONGEST_WAIT, leave_if_closed
from rlexp.runtime.memory import TRAINING_ADVICE
from rlexp.runtime.placement import Node
from rlexp.runtime.ray_session import Pulse
from rlexp.runtime.worker_group import Replicas, WorkerGroup

_LINES, _BYTES = 30, 2**16


@dataclass(frozen=True)
class RankLog:
    file: Path
    start: int  # Bytes before this are from the ranks of an earlier start.

    @classmethod
    def open(cls, file: Path) -> "RankLog":
        file.parent.mkdir(exist_ok=True)
        file.touch()
        return cls(file, file.stat().st_size)

    def last_words(self) -> str:
        """Returns the log's last lines, to append to the error about the rank's death."""
        with self.file.open("rb") as stream:
            stream.seek(max(self.start, self.file.stat().st_size - _BYTES))
            lines = stream.read().decode(errors="replace").strip().splitlines()
        if not lines:
            return f"\nIt wrote nothing to {self.file}, as when it is killed for lack of memory."
        # Python reports a crash with the innermost call first, and the rest can be long.
        crashes = [at for at, line in enumerate(lines) if line.startswith("Fatal Python error")]
        end = crashes[-1] + _LINES // 3 if crashes else len(lines)
        shown = "\n".join(line[:300] for line in lines[:end][-_LINES:])
        return f"\nIts last lines, from {self.file}:\n{textwrap.indent(shown, '  ')}"


W = TypeVar("W", covariant=True)
A = TypeVar("A")
T = TypeVar("T")

_GRACE = 3  # seconds to wait for other ranks to fail too, to tell the cause from its effects
POLLS = 10  # The ranks' progress is read at least so many times in one timeout.
_NO_ROOM = errno.ENOSPC, errno.EDQUOT
_COLOUR = re.compile(r"\x1b\[\d+m")

Calls = dict[Any, str]  # Ray's reference to each result, with the name of the rank


@dataclass(frozen=True)
class Rank:
    name: str
    actor: Any
    node: Node


@dataclass(frozen=True)
class RayWorkerGroup(WorkerGroup[W]):
    ray: Any
    ranks: Sequence[Rank]
    timeout: float
    logs: Mapping[str, RankLog] = field(default_factory=dict)  # of all groups, by the rank's name
    pulse: Pulse | None = None  # With it, `timeout` counts from the ranks' last progress.

    def __getitem__(self, part: slice) -> "RayWorkerGroup[W]":
        return replace(self, ranks=self.ranks[part])

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def names(self) -> list[str]:
        return [rank.name for rank in self.ranks]

    def host(self, build: Callable[[Group], W]) -> None:
        """Builds the worker of every rank, in place of any earlier one."""
        self.finish({rank.actor.host.remote(build): rank.name for rank in self.ranks})

    def dismiss(self) -> None:
        """Frees every rank's worker."""
        self.finish({rank.actor.dismiss.remote(): rank.name for rank in self.ranks})

    def scatter(
        self, work: Callable[[W, A], T], shares: Iterable[A], replicas: Replicas, activity: str
    ) -> list[T]:
        leave_if_closed()
        # A share goes into Ray's object store once, however many ranks read it.
        job, stored, calls = self.ray.put(work), list(map(self.ray.put, shares)), Calls()
        for index, rank in enumerate(self.ranks):
            share, answers = stored[replicas.of_rank(index)], index in replicas.reporters
            calls[rank.actor.execute.remote(job, share, activity, answers)] = rank.name
        results = self.finish(calls)
        return [results[index] for index in replicas.reporters]

    def submit(self, work: Callable[[W, int], object], activity: str = "refit") -> Calls:
        """Calls `work(worker, rank)` on every rank, for a wait that covers other groups too."""
        return {
            rank.actor.execute.remote(work, index, activity, True): rank.name
            for index, rank in enumerate(self.ranks)
        }

    def is_idle_within(self, seconds: float) -> bool:
        calls = list(self.submit(lambda worker, rank: None))
        return not self.ray.wait(calls, num_returns=len(calls), timeout=seconds)[1]

    def finish(self, calls: Calls) -> list[Any]:
        """Waits for the calls. If some fail, it raises the one that caused the others to."""
        pending, failures = list(calls), dict[str, Exception]()
        deadline, beat = time.monotonic() + self.timeout + _GRACE, None
        while pending and (left := deadline - time.monotonic()) > 0:
            leave_if_closed()
            patience = min(left, self.timeout / POLLS, LONGEST_WAIT)
            done, pending = self.ray.wait(pending, timeout=patience)
            if not (done or failures) and self.pulse and beat != (beat := self.pulse.read()):
                deadline = time.monotonic() + self.timeout + _GRACE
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
            if advice := nccl_advice(str(error)):
                return RunError(f"{name} failed. {advice}\n{_COLOUR.sub('', str(error))}")
        for name, error in failures.items():
            if isinstance(error, self.ray.exceptions.OutOfMemoryError):
                return RunError(
                    f"Ray ended {name}, as its node ran out of memory. {TRAINING_ADVICE}"
                )
            if not isinstance(error, self.ray.exceptions.RayTaskError):
                detail = str(error).partition("Worker exit detail:")[2].strip() or str(error)
                log = self.logs.get(name)
                return WorkerLostError(f"{name} died. {detail}{log.last_words() if log else ''}")
            if not _is_echo(error.cause):
                return RunError(f"{name} failed:\n{_COLOUR.sub('', str(error))}")
        if silent:
            return WorkerLostError(
                f"{', '.join(silent)} gave no answer within {self.timeout:g} seconds of the last "
                "progress (cluster.timeout)."
            )
        name, error = next(iter(failures.items()))
        return WorkerLostError(f"{name} lost its peers. {getattr(error, 'cause', error)}")


def _is_echo(error: BaseException) -> bool:
    """Says whether a rank failed only because it was waiting for another."""
    if isinstance(error, dist.DistBackendError):  # or NCCL has failed for a reason of its own
        return bool(re.search("(?i)remote|time.{0,2}out|aborted|closed|reset by peer", str(error)))
    return isinstance(error, dist.DistError) or "gloo/transport" in str(error)
