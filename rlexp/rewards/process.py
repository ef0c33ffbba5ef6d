"""The process in which reward functions run, so that one that hangs can be killed."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from rlexp.rewards.calling import ContractError, Functions, Scores, Submission
from rlexp.rewards.recipe import Part, Recipe
from rlexp.user_code import describe_error

_IMPORT_SECONDS = 300  # a reward file may load a model of its own


class RewardError(Exception):
    """A reward function raised, hung, died or broke its contract. The message says which."""


class GradingProcess:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._child: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self._pipe, theirs = Pipe()
        # Not multiprocessing, which would run the caller's main module again.
        command = f"from {__name__} import serve; serve({theirs.fileno()})"
        path = os.pathsep.join(map(str, sys.path))
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", command],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that its own children can be killed with it
            )
        self._ask(self._recipe, _IMPORT_SECONDS, "")

    def score(self, part: Part, batch: Sequence[Submission], step: int, steps: int) -> Scores:
        if self._child is None:
            self.start()
        request = replace(part, supplied=None), batch, step, steps  # The code is there already.
        return self._ask(request, self._recipe.timeout, " (dataset.reward_timeout)")

    def stop(self) -> int | None:
        child, self._child = self._child, None
        if child is None:
            return None
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        self._pipe.close()
        return child.wait()

    def _ask(self, request: Any, seconds: float, setting: str) -> Any:
        try:
            self._pipe.send(request)
            if not self._pipe.poll(seconds):
                self.stop()
                raise RewardError(f"did not return within {seconds:g} seconds{setting}")
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise RewardError(f"ended its process (exit status {self.stop()})") from None
        if isinstance(answer, RewardError):
            raise answer
        return answer


def serve(descriptor: int) -> None:
    if sys.platform == "linux":  # a hung function must not outlive a killed run
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
    pipe, functions = Connection(descriptor), None
    with suppress(EOFError):
        while True:
            request = pipe.recv()
            try:
                if functions is None:
                    functions = Functions(request)
                    pipe.send(None)
                else:
                    pipe.send(functions.score(*request))
            except Exception as error:  # noqa: BLE001 - the user's code; the run reports it
                pipe.send(RewardError(_describe(error)))


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, ContractError) else describe_error(error)
