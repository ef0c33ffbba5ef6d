"""Writes what the Python API was given into a config, so that the run folder records it."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rlexp.config.parse import with_settings
from rlexp.config.schema import AlgorithmConfig, Config
from rlexp.datasets.picture_rows import RowPictures
from rlexp.datasets.readers.sources import python_rows
from rlexp.errors import UsageError
from rlexp.plan.evaluation import as_evaluation, for_generation
from rlexp.plan.resolve import choices_of, resolve
from rlexp.usercode.functions import PYTHON, Supplied, UserFunction

Function = Callable[..., Any]
Rewards = Sequence[Function | str] | Function | str


@dataclass(frozen=True)
class Inputs:
    """The arguments of `rlexp.train` and `rlexp.evaluate` that take the place of settings."""

    dataset: Any = None
    rewards: Rewards | None = None
    tools: Sequence[Function] | None = None
    environment_factory: Function | None = None
    dialogue: Function | None = None
    agent: Function | None = None
    loss: Function | None = None
    advantages: Function | None = None


def with_inputs(
    config: Config, inputs: Inputs, *, evaluates: bool = False, generates: bool = False
) -> tuple[Config, Supplied]:
    """Returns the config, checked anew and resolved, and what its `<python>` values stand for."""
    lifted = RowPictures(config.dataset.image_key).lifted
    rows = None if inputs.dataset is None else python_rows(inputs.dataset, lifted)
    given, functions = _function_settings(config.algorithm, inputs)
    dataset, supplied = config.dataset, Supplied(rows, functions)
    if rows is not None:
        given["dataset.path"] = f"{PYTHON}:{_rows_hash(rows)}"
        if not dataset.eval_path:
            given["dataset.eval_split"] = None  # Rows have no splits.
    base = as_evaluation(config) if evaluates else config
    if not (choices := choices_of(config)):
        settled = with_settings(base, given)
        return for_generation(settled, {"eval.samples"}) if generates else settled, supplied

    chosen, defaults = choices.chosen_in(config) | given.keys(), dict[str, Any]()
    if rows is not None or dataset.path or dataset.mix or dataset.eval_path:
        defaults |= choices.for_own_rows
    if evaluates:
        chosen.add("train.steps")
        defaults |= choices.for_scoring
    left_open = {key: value for key, value in defaults.items() if key not in chosen}
    if generates and config.algorithm.needs.generator:
        chosen.add("algorithm")  # A saved run's own may sample nothing.
    settled = resolve(
        with_settings(base, left_open | given), chosen, choices.for_own_rows, supplied
    )
    return for_generation(settled, chosen) if generates else settled, supplied


def _function_settings(
    algorithm: AlgorithmConfig, inputs: Inputs
) -> tuple[dict[str, Any], dict[str, Function]]:
    """Returns the settings that stand for the given functions, and those by their names."""
    settings, functions = dict[str, Any](), dict[str, Function]()

    def reference(argument: str, function: Any) -> str:
        if not callable(function):
            raise UsageError(f"{argument}= takes a function, not {function!r:.80}.")
        name = _unused(_name_of(function), functions)
        functions[name] = function
        UserFunction(f"{argument}=", name, function)  # This refuses one that cannot be pickled.
        return f"{PYTHON}:{name}@{_fingerprint(function)}"

    if inputs.rewards is not None:
        if not algorithm.needs.generator:
            raise UsageError(f"rewards= does not apply to algorithm={algorithm.name}.")
        if not (parts := _listed(inputs.rewards)):
            raise UsageError("rewards= is empty. Give a function, or leave it out.")
        terms = (part if isinstance(part, str) else reference("rewards", part) for part in parts)
        settings["dataset.reward"] = "+".join(terms)
    for argument, function in {"loss": inputs.loss, "advantages": inputs.advantages}.items():
        if function is not None:
            if not hasattr(algorithm, f"custom_{argument}"):
                raise UsageError(f"{argument}= does not apply to algorithm={algorithm.name}.")
            settings[f"algorithm.custom_{argument}"] = reference(argument, function)
    if inputs.tools is not None:
        settings["environment.tools"] = [reference("tools", each) for each in _listed(inputs.tools)]
    for argument in ("environment_factory", "dialogue", "agent"):
        if (function := getattr(inputs, argument)) is not None:
            key = f"environment.{argument.removeprefix('environment_')}"
            settings[key] = reference(argument, function)
    return settings, functions


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _rows_hash(rows: Sequence[dict[str, Any]]) -> str:
    """Hashes the rows, so that a report tells two datasets apart."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row, default=str).encode())
    return digest.hexdigest()[:8]


def _fingerprint(function: Function) -> str:
    """Hashes its code and the values that it refers to, so a report tells two lambdas apart."""
    from datasets.fingerprint import Hasher

    return Hasher.hash(function)[:8]


def _name_of(function: Any) -> str:
    named = getattr(function, "func", function)  # as in functools.partial
    return re.sub(r"\W", "", getattr(named, "__name__", type(named).__name__))


def _unused(name: str, taken: dict[str, Function]) -> str:
    candidates = (f"{name}_{number}" for number in range(2, len(taken) + 2))
    return next(each for each in (name, *candidates) if each not in taken)
