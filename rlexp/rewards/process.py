"""A process in which reward functions run, so that one that hangs can be killed."""

import subprocess
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlexp.rewards.calling import Scores, Submission
from rlexp.rewards.recipe import Part, Recipe
from rlexp.usercode.processes import IMPORT_SECONDS, start_kept, stop_kept

SIGNALLED = "signalled"  # The answer of a process that a stop signal has reached.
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
        with self._lock:
            if self._closed:
                raise RewardError("was cancelled")
            self._pipe, self._child = start_kept("rlexp.rewards.server")
        try:
            self._ask(self._recipe, IMPORT_SECONDS, "")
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
        return None if child is None else stop_kept(child)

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
