"""The functions that `rlexp.train` calls after each step, in the caller's own process."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rlexp.errors import UsageError
from rlexp.types import Metrics

Callback = Callable[..., Any]
_FORMS = "callback(metrics) or callback(step, metrics), which returns True to stop the run"


class Callbacks:
    def __init__(self, given: Sequence[Callback] | Callback = ()) -> None:
        listed = given if isinstance(given, Sequence) else [given]
        self._callbacks = [(each, _parameters(each)) for each in listed]

    def ask_to_stop(self, step: int, metrics: Metrics) -> bool:
        """Calls them all. Only True stops, since a function such as `write` returns a count."""
        answers = []
        for callback, names in self._callbacks:
            arguments = {"step": step, "metrics": {"step": step, **metrics}}
            answers.append(callback(*(arguments[name] for name in names)))
        return any(answer is True or answer is np.True_ for answer in answers)


def _parameters(callback: Any) -> tuple[str, ...]:
    """Returns what a callback is to be given, in order."""
    if not callable(callback) or inspect.isclass(callback) or inspect.iscoroutinefunction(callback):
        hint = " Move a TrainerCallback's work into one." * hasattr(callback, "on_log")
        raise UsageError(f"callbacks= takes functions, not {callback!r:.80}: {_FORMS}.{hint}")
    try:
        signature = inspect.signature(callback)
    except ValueError:  # It is not written in Python.
        return ("metrics",)
    first, second = (*signature.parameters, "", "")[:2]
    if second == "step":
        orders: list[tuple[str, ...]] = [("metrics", "step")]
    elif first == "step" or second == "metrics":
        orders = [("step", "metrics"), ("step",)]
    else:
        orders = [("metrics",), ("step", "metrics")]
    for names in orders:
        with suppress(TypeError):
            signature.bind(*names)
            return names
    raise UsageError(f"A callback takes {signature}. Write it as {_FORMS}.")
