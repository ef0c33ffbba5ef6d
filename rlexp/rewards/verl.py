"""Calls verl's `compute_score` functions, which take one completion or else a batch of them."""

import asyncio
import inspect
from collections.abc import Callable, Collection, Sequence
from numbers import Real
from typing import Any

from rlexp.datasets.items import Item
from rlexp.datasets.tools import parsed
from rlexp.errors import UsageError
from rlexp.usercode.functions import named_by


def is_verls(parameters: Collection[str]) -> bool:
    return "solution_str" in parameters or "solution_strs" in parameters


async def verl_scores(
    function: Callable[..., Any],
    items: Sequence[Item],
    texts: Sequence[str],
    log_metric: Callable[[str, float], None],
) -> list[Any]:
    """Returns each completion's score. Of a dict, that is its `score`, and the rest is logged."""
    calls = list(map(_arguments, items, texts))
    if "solution_strs" in inspect.signature(function).parameters:
        results = await _called(function, {f"{n}s": [call[n] for call in calls] for n in calls[0]})
    else:
        results = await asyncio.gather(*(_called(function, call) for call in calls))
    for result in (each for each in results if isinstance(each, dict)):
        if "score" not in result:
            raise UsageError(f"returned a dict with no `score`, but {', '.join(map(str, result))}")
        for name, value in result.items():
            if name != "score" and isinstance(value, Real):
                log_metric(name, float(value))
    return [each["score"] if isinstance(each, dict) else each for each in results]


async def _called(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    result = function(**named_by(function, arguments))
    return await result if inspect.isawaitable(result) else result


def _arguments(item: Item, text: str) -> dict[str, Any]:
    """Takes verl's own columns as they are stored, or else the row's answer and source."""
    row = item.row
    stored = (name for name in ("reward_model.ground_truth", "ground_truth") if row.has(name))
    return {
        "data_source": row.columns.get("data_source", item.source),
        "solution_str": text,
        "ground_truth": next(map(row.cell, stored), item.answer),
        "extra_info": dict(parsed(row.columns.get("extra_info")) or {}),
    }
