"""A process in which reward functions run, so that one that hangs can be killed."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from typing import Any

from rlexp.rewards.calling import Scores, Submission
from rlexp.rewards.recipe import Part, Recipe
from rlexp.signals import stops_blocked

SIGNALLED = "signalled"  # The answer of a process that a stop signal has reached.
_IMPORT_SECONDS = 300  # A reward file may load a model of its own.
_LONGEST_WAIT = 2_000_000  # The system call overflows soon after so many seconds.


class RewardError(Exception):
    """A reward function raised, hung, died or broke its contract. The message says which."""


class RewardTimeoutError(RewardError):
    pass


class GradingProcess:
    """A subprocess that starts on first use, and again after it has died or been stopped."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._lock, self._closed = recipe, threading.Lock(), False
        self._child: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self._pipe, theirs = Pipe()
        # Not multiprocessing, which would run the caller's main module again.
        command = f"from rlexp.rewards.server import serve; serve({theirs.fileno()})"
        path = os.pathsep.join(map(str, sys.path))
        with theirs, self._lock, stops_blocked():
            if self._closed:
                raise RewardError("was cancelled")
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", command],
                bufsize=0,
                stdin=subprocess.PIPE,  # It ends when this pipe is written to, or closed.
                env=os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # The terminal's signals are for the driver.
            )
        try:
            self._ask(self._recipe, _IMPORT_SECONDS, "")
        except RewardError:
            self.stop()
            raise

    def score(
        self, part: Part, batch: Sequence[Submission], step: int, steps: int, allowances: int = 1
    ) -> Scores:
        """Scores a batch, within `allowances` times the recipe's timeout."""
        request = replace(part, supplied=None), batch, step, steps  # The code is there already.
        seconds = min(allowances * self._recipe.timeout, _LONGEST_WAIT)
        times = f"{allowances} x " if allowances > 1 else ""
        while True:
            if self._child is None:
                self.start()
            answer = self._ask(request, seconds, f" ({times}dataset.reward_timeout)")
            if answer != SIGNALLED:
                return answer
            self.stop()  # The signal may have killed the function's own subprocesses too.

    def stop(self) -> int | None:
        """Ends the process and all that it has started, and returns its exit status."""
        with self._lock:
            child, self._child = self._child, None
        if child is None:
            return None
        with suppress(subprocess.TimeoutExpired):
            child.communicate(b"\n", timeout=5)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)  # This is in case its keeper was killed.
        return child.wait()

    def close(self) -> None:
        """Stops it for good. Another thread may be waiting in `score`."""
        self._closed = True
        self.stop()

    def _ask(self, request: Any, seconds: float, setting: str) -> Any:
        try:
            self._pipe.send(request)
            if not self._pipe.poll(seconds):
                self.stop()
                raise RewardTimeoutError(f"did not return within {seconds:g} seconds{setting}")
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise RewardError(f"ended its process (exit status {self.stop()})") from None
        if isinstance(answer, RewardError):
            raise answer
        return answer
