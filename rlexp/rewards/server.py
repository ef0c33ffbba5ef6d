"""The inside of a grading process."""

import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from rlexp.process.streams import surviving_console
from rlexp.rewards.calling import ContractError, Functions
from rlexp.rewards.process import SIGNALLED, RewardError
from rlexp.usercode.functions import describe_error
from rlexp.usercode.processes import fork_keeper, note_stop_signals
from rlexp.usercode.sources import pin_imports


def serve(descriptor: int) -> None:
    pipe = fork_keeper(descriptor)
    with surviving_console(), suppress(EOFError, ConnectionError):
        _answer(pipe, note_stop_signals())


def _answer(pipe: Connection, signalled: threading.Event) -> None:
    recipe = pipe.recv()
    pin_imports(recipe.sources)
    functions = _outcome(Functions, recipe)
    pipe.send(functions if isinstance(functions, RewardError) else None)
    while True:
        request = pipe.recv()
        scores = None if signalled.is_set() else _outcome(functions.score, *request)
        # The signal also went to the function's subprocesses, whose deaths would pass for grades.
        pipe.send(SIGNALLED if signalled.is_set() else scores)


def _outcome(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except ContractError as error:
        return RewardError(str(error))
    except Exception as error:  # noqa: BLE001 - It is the user's code, and the run reports it.
        return RewardError(describe_error(error))
