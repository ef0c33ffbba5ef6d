"""Loads reward functions and calls them as TRL does. This runs in the grading process."""

import asyncio
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from rlexp.data.forms import Item
from rlexp.errors import did_you_mean
from rlexp.rewards.builtin import BUILT_IN, Attempt, UndecidedError
from rlexp.rewards.recipe import Part, Recipe
from rlexp.types import Tokens
from rlexp.user_code import import_code

if TYPE_CHECKING:  # The grading process starts sooner without it.
    from numpy import ndarray


class ContractError(Exception):
    """A reward function is missing, or returned something that is not rewards."""


@dataclass(frozen=True)
class Submission:
    item: Item
    text: str
    ids: "Tokens | ndarray"


@dataclass(frozen=True)
class Scores:
    """What one function made of a batch."""

    values: list[float | None]  # None where it does not apply
    metrics: dict[str, float] = field(default_factory=dict)  # from log_metric
    extras: dict[str, list[str]] = field(default_factory=dict)  # from log_extra


class Functions:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._own = {part: part.supplied.function for part in recipe.parts if part.supplied}
        stored = {part: part.module for part in recipe.parts if part.module and not part.supplied}
        modules = {name: import_code(name, recipe.sources) for name in set(stored.values())}
        self._own |= {part: _function(modules[name], part) for part, name in stored.items()}
        self._runner = asyncio.Runner()  # one loop for the run, since a client may be bound to it

    def score(self, part: Part, batch: Sequence[Submission], step: int, steps: int) -> Scores:
        if part.module is None:
            return self._built_in(part, batch)
        scores = Scores([])
        returned = self._own[part](
            **_arguments(batch),
            trainer_state=SimpleNamespace(global_step=step, max_steps=steps),
            log_metric=lambda name, value: scores.metrics.update({str(name): float(value)}),
            log_extra=lambda name, values: scores.extras.update({str(name): [*map(str, values)]}),
        )
        if inspect.iscoroutine(returned):
            returned = self._runner.run(returned)
        scores.values.extend(_checked(returned, len(batch)))
        return scores

    def _built_in(self, part: Part, batch: Sequence[Submission]) -> Scores:
        values: list[float | None] = []
        undecided = 0
        for each in batch:
            try:
                values.append(BUILT_IN[part.name](self._attempt(each)))
            except UndecidedError:
                values.append(0.0)
                undecided += 1
        return Scores(values, {"undecided": undecided / len(batch)} if part.name == "math" else {})

    def _attempt(self, each: Submission) -> Attempt:
        used = len(each.ids) / self._recipe.max_new_tokens
        verifier = each.item.row.columns.get("verifier")
        return Attempt(each.text, each.item.answer or "", used, self._recipe.pattern, verifier)


def _arguments(batch: Sequence[Submission]) -> dict[str, list[Any]]:
    rows = [each.item.row.columns for each in batch]
    names = dict.fromkeys(name for row in rows for name in row)
    reserved = ("prompt", "completion", "trainer_state", "log_metric", "log_extra")
    columns = {name: [row.get(name) for row in rows] for name in names if name not in reserved}
    prompts, completions = zip(*map(_exchange, batch), strict=True)
    return columns | {
        "prompts": list(prompts),
        "completions": list(completions),
        "completion_ids": [_listed(each.ids) for each in batch],
    }


def _listed(ids: "Tokens | ndarray") -> list[int]:
    return ids.tolist() if hasattr(ids, "tolist") else list(ids)


def _exchange(each: Submission) -> tuple[Any, Any]:
    prompt = each.item.prompt
    if prompt.conversational:
        return prompt.messages, [{"role": "assistant", "content": each.text}]
    return prompt.question, each.text


def _checked(returned: Any, count: int) -> list[float | None]:
    if isinstance(returned, str | dict) or not hasattr(returned, "__iter__"):
        raise ContractError(f"returned a {type(returned).__name__}, not one value per completion")
    values = list(returned)
    if len(values) != count:
        raise ContractError(f"returned {len(values)} values for {count} completions")
    for value in values:
        if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
            raise ContractError(f"returned {value!r}, which is not a finite number or None")
    return [None if value is None else float(value) for value in values]


def _function(module: ModuleType, part: Part) -> Callable[..., Any]:
    if not callable(function := getattr(module, part.name, None)):
        hint = did_you_mean(part.name, dir(module))
        raise ContractError(f"{part.module} has no function {part.name}.{hint}")
    return function
