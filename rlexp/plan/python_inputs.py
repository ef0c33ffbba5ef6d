"""Writes what the Python API was given into a config, so that the run folder records it."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rlexp.config.parse import parse_config
from rlexp.config.schema import Config
from rlexp.datasets.readers.sources import python_rows
from rlexp.errors import UsageError
from rlexp.plan.compose import compose_config
from rlexp.plan.environments import with_own_reward
from rlexp.usercode.functions import PYTHON, Supplied, UserFunction

Function = Callable[..., Any]
Rewards = Sequence[Function | str] | Function | str


def with_inputs(
    config: Config,
    dataset: Any = None,
    rewards: Rewards | None = None,
    loss: Function | None = None,
    advantages: Function | None = None,
    environment: Mapping[str, Any] | None = None,
) -> tuple[Config, Supplied]:
    """Returns the config, checked anew, and the objects that its `<python>` values stand for.

    `environment` has `tools`, `environment_factory` and `dialogue`.
    """
    settings, functions = asdict(config), dict[str, Function]()
    algorithm, rows = config.algorithm, None if dataset is None else python_rows(dataset)

    def reference(argument: str, function: Any) -> str:
        if not callable(function):
            raise UsageError(f"{argument}= takes a function, not {function!r:.80}.")
        name = _unused(_name_of(function), functions)
        functions[name] = function
        UserFunction(f"{argument}=", name, function)  # This refuses one that cannot be pickled.
        return f"{PYTHON}:{name}@{_fingerprint(function)}"

    if rows is not None:
        settings["dataset"] |= _dataset_settings(config, rows)
        _drop_task_defaults(config, settings)
    if rewards is not None:
        if not algorithm.needs.generator:
            raise UsageError(f"rewards= does not apply to algorithm={algorithm.name}.")
        if not (parts := list(rewards) if isinstance(rewards, list | tuple) else [rewards]):
            raise UsageError("rewards= is empty. Give a function, or leave it out.")
        terms = (part if isinstance(part, str) else reference("rewards", part) for part in parts)
        settings["dataset"]["reward"] = "+".join(terms)
    for argument, function in {"loss": loss, "advantages": advantages}.items():
        if function is not None:
            if f"custom_{argument}" not in settings["algorithm"]:
                raise UsageError(f"{argument}= does not apply to algorithm={algorithm.name}.")
            settings["algorithm"][f"custom_{argument}"] = reference(argument, function)
    for argument, given in (environment or {}).items():
        if argument == "tools" and given is not None:
            tools = given if isinstance(given, list | tuple) else [given]
            settings["environment"]["tools"] = [reference(argument, tool) for tool in tools]
        elif given is not None:
            settings["environment"][argument.removeprefix("environment_")] = reference(
                argument, given
            )
    changed, supplied = parse_config(settings), Supplied(rows, functions)
    if changed.environment != config.environment and rewards is None and config.chosen is not None:
        changed = with_own_reward(changed, config.chosen, supplied)
    return changed, supplied


def _dataset_settings(config: Config, rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns the settings that stand for rows given from Python.

    The path holds a hash of the rows, by which a report tells two datasets apart.
    """
    digest, dataset = hashlib.sha256(), config.dataset
    for row in rows:
        digest.update(json.dumps(row, default=str).encode())
    changes: dict[str, Any] = {"path": f"{PYTHON}:{digest.hexdigest()[:8]}"}
    if not dataset.eval_path:
        changes["eval_split"] = None  # Rows have no splits.
    return changes


def _drop_task_defaults(config: Config, settings: dict[str, Any]) -> None:
    """Gives rows from Python the general limits, in place of a built-in task's own."""
    if config.dataset.path or config.dataset.mix or not (task := config.dataset.generate):
        return
    of_task, general = (asdict(compose_config([f"dataset={each}"])) for each in (task, "file"))
    for section, key in (("dataset", "eval_size"), ("sampling", "max_new_tokens")):
        is_chosen = f"{section}.{key}" in (config.chosen or ())
        if settings[section][key] == of_task[section][key] and not is_chosen:
            settings[section][key] = general[section][key]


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
