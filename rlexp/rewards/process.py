"""A process in which reward functions run, so that one that hangs can be killed."""

import threading
from collections.abc import Sequence
from functools import partial

from rlexp.errors import UsageError
from rlexp.rewards.calling import RewardHost, Scores, Submission
from rlexp.rewards.recipe import Part, Recipe
from rlexp.usercode.processes import ProcessLostError, UserProcess


class RewardError(Exception):
    """A reward function raised, hung, died or broke its contract. The message says which."""


class RewardTimeoutError(RewardError):
    pass


class GradingProcess:
    """A subprocess that starts on first use, and again after it has died or been stopped."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._lock, self._closed = recipe, threading.Lock(), False
        self._process: UserProcess[RewardHost] | None = None

    def start(self) -> UserProcess[RewardHost]:
        with self._lock:
            if self._closed:
                raise RewardError("was cancelled")
            process = UserProcess.start("rlexp dataset.reward", idles_after_stop=True)
            self._process = process
        process.load(partial(RewardHost, self._recipe), "dataset.reward")
        return process

    def score(
        self, part: Part, batch: Sequence[Submission], step: int, steps: int, allowances: int = 1
    ) -> Scores:
        """Scores a batch, within `allowances` times the recipe's timeout."""
        while True:
            process, seconds = self._running(), allowances * self._recipe.timeout
            try:
                scores = process.ask(seconds, RewardHost.score, part.name, batch, step, steps)
                if not process.was_signalled:
                    return scores
            except UsageError as error:
                if not process.was_signalled:
                    raise RewardError(str(error)) from None
            except ProcessLostError as error:
                self.stop()
                if not error.hung:
                    raise RewardError(str(error)) from None
                times = f"{allowances} x " if allowances > 1 else ""
                raise RewardTimeoutError(f"{error} ({times}dataset.reward_timeout)") from None
            # The signal also went to the function's subprocesses, whose deaths pass for grades.
            self.stop()

    def stop(self) -> None:
        """Ends the process and all that it has started."""
        with self._lock:
            process, self._process = self._process, None
        if process:
            process.kill()

    def close(self) -> None:
        """Stops it for good. Another thread may be waiting in `score`."""
        self._closed = True
        self.stop()

    def _running(self) -> UserProcess[RewardHost]:
        try:
            return self._process or self.start()
        except UsageError as error:
            self.stop()
            raise RewardError(f"could not be loaded again ({error})") from None
