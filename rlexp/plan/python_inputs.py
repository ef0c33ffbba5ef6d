"""Writes what the Python API was given into a config, so that the run folder records it."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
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
Reward = Function | str | tuple[float, Function | str]
Rewards = Sequence[Reward] | Reward
_OWN_ROWS = {"dataset.path", "dataset.eval_path"}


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
    eval_dataset: Any = None


def with_inputs(
    config: Config, inputs: Inputs, *, evaluates: bool = False, generates: bool = False
) -> tuple[Config, Supplied]:
    """Returns the config, checked anew and resolved, and what its `<python>` values stand for."""
    of_rows, rows = _row_settings(config, inputs)
    of_functions, functions = _function_settings(config.algorithm, inputs)
    given, dataset, supplied = of_rows | of_functions, config.dataset, Supplied(rows, functions)
    base = as_evaluation(config) if evaluates else config
    if not (choices := choices_of(config)):
        settled = with_settings(base, given)
        return for_generation(settled, {"eval.samples"}) if generates else settled, supplied

    chosen, defaults = choices.chosen_in(config) | given.keys(), dict[str, Any]()
    if _OWN_ROWS & given.keys() or dataset.path or dataset.mix or dataset.eval_path:
        defaults |= choices.for_own_rows
    if evaluates:
        chosen.add("train.steps")
        defaults |= choices.for_scoring
    left_open = {key: value for key, value in defaults.items() if key not in chosen}
    if generates and config.algorithm.needs.generator:
        chosen.add("algorithm")  # A saved run's own may sample nothing.
    settled = resolve(
        with_settings(base, left_open | given), chosen, lambda: choices.for_own_rows, supplied
    )
    return for_generation(settled, chosen) if generates else settled, supplied


def _row_settings(config: Config, inputs: Inputs) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the settings that stand for the given rows, and those by their `<python>` paths."""
    settings, found = dict[str, Any](), dict[str, Any]()
    lifted = RowPictures(config.dataset.image_key).lifted

    def path(argument: str, dataset: Any) -> str:
        rows = python_rows(dataset, lifted, argument)
        found.setdefault(name := f"{PYTHON}:{_rows_hash(rows)}", (argument, rows))
        return name

    if inputs.dataset is not None:
        settings["dataset.path"] = path("dataset=", inputs.dataset)
        if not config.dataset.eval_path:
            settings["dataset.eval_split"] = None  # Rows have no splits.
    if isinstance(inputs.eval_dataset, Mapping):
        named = inputs.eval_dataset
        others = [each for each in config.eval.benchmarks or () if each.get("name") not in named]
        own = [{"name": n, "path": path(f"eval_dataset[{n!r}]", rows)} for n, rows in named.items()]
        settings["eval.benchmarks"] = others + own
    elif inputs.eval_dataset is not None:
        settings["dataset.eval_path"] = path("eval_dataset=", inputs.eval_dataset)
        settings |= {"dataset.eval_split": None, "dataset.eval_subset": None}
    return settings, found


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

    def term(reward: Any) -> str:
        if not _is_weighted(reward):
            return reward if isinstance(reward, str) else reference("rewards", reward)
        weight, part = reward
        if not math.isfinite(weight) or re.search("[+*]", text := term(part)):
            raise UsageError(f"In rewards=, {reward!r:.80} needs a finite weight and one reward.")
        return f"{float(weight)!r}*".replace("e+", "e") + text

    if inputs.rewards is not None:
        if not algorithm.needs.generator:
            raise UsageError(f"rewards= does not apply to algorithm={algorithm.name}.")
        parts = [inputs.rewards] if _is_weighted(inputs.rewards) else _listed(inputs.rewards)
        if not parts:
            raise UsageError("rewards= is empty. Give a function, or leave it out.")
        settings["dataset.reward"] = "+".join(map(term, parts))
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


def _is_weighted(reward: Any) -> bool:
    return isinstance(reward, tuple | list) and len(reward) == 2 and isinstance(reward[0], Real)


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
