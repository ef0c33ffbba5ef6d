"""Reads `dataset.mix` and `eval.benchmarks` into whole dataset settings for each source."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from rlexp.config.schema import Config, DatasetConfig
from rlexp.errors import UsageError, did_you_mean

# These say where rows are, so each source has its own. It inherits all other settings.
_OWN = ("path", "subset", "generate", "task", "task_args", "eval_path", "eval_subset")
_GENERATED = ("generate", "task", "task_args")


@dataclass(frozen=True)
class Source:
    name: str  # empty for a dataset that is no mix
    weight: float
    dataset: DatasetConfig


def sources_of(dataset: DatasetConfig) -> list[Source]:
    if not dataset.mix:
        return [Source("", 1, dataset)]
    settings = asdict(dataset)
    if key := next((key for key in _OWN if settings[key] and key not in _GENERATED), None):
        raise UsageError(
            f"dataset.{key} is set beside dataset.mix, each of whose sources has its own. Move it "
            "into a source, and choose dataset=file."
        )
    return _sources("dataset.mix", dataset.mix, settings)


def benchmarks_of(config: Config) -> dict[str, Config]:
    """Returns each benchmark's name, and the run's settings with that benchmark as the dataset."""
    if not config.eval.benchmarks:
        return {}
    every_row = {"split": "test", "eval_split": None, "eval_size": None}
    sources = _sources(
        "eval.benchmarks", config.eval.benchmarks, asdict(config.dataset) | every_row
    )
    alone = replace(config.eval, benchmarks=None)
    return {each.name: replace(config, dataset=each.dataset, eval=alone) for each in sources}


def _sources(key: str, entries: Sequence[dict[str, Any]], settings: dict[str, Any]) -> list[Source]:
    sources: list[Source] = []
    for entry, own in zip(entries, source_settings(settings | {"mix": entries}), strict=True):
        where, weight = f"{key}, source {len(sources) + 1}", entry.get("weight", 1)
        if unknown := sorted(entry.keys() - ({*settings, "name", "weight"} - {"mix"})):
            hint = did_you_mean(unknown[0], [*settings, "name", "weight"])
            raise UsageError(f"{where}: there is no setting {unknown[0]}.{hint}")
        if "reward_devices" in entry:
            raise UsageError(f"{where}: all sources share dataset.reward_devices, so set that.")
        if type(weight) not in (int, float) or not 0 < weight < math.inf:
            raise UsageError(f"{where}: the weight must be a number above 0, and is {weight!r}.")
        if not (own["path"] or own["generate"]):
            raise UsageError(f"{where} has no path.")
        checked = _checked(own, where)
        name, taken = _name(own | entry), {each.name for each in sources}
        if name in taken and "name" in entry:
            raise UsageError(f"{where}: another source has the name {name}.")
        sources.append(
            Source(f"{name}_{len(sources) + 1}" if name in taken else name, weight, checked)
        )
    return sources


def is_graded(config: Config) -> bool:
    """Says whether the run samples completions, and may have a reward for any of them."""
    has_reward = any(each.dataset.reward for each in sources_of(config.dataset))
    return config.algorithm.needs.generator and bool(has_reward or config.environment.owner)


def source_settings(dataset: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns each source's settings from a dataset's stored ones, and checks nothing."""
    inherited = {**dataset, **dict.fromkeys(_OWN), "mix": None}
    sources = [
        inherited | {key: value for key, value in entry.items() if key not in ("name", "weight")}
        for entry in dataset.get("mix") or ()
    ]
    for own in sources:
        if isinstance(own.get("judge"), dict):
            own["judge"] = dataset.get("judge", {}) | own["judge"]
    return sources or [dict(dataset)]


def dataset_title(dataset: Mapping[str, Any]) -> str:
    return " + ".join(str(s["path"] or s["generate"]) for s in source_settings(dataset))


def benchmark_entry(settings: Mapping[str, Any], section: str) -> dict[str, Any]:
    """Returns what stored settings, by dotted key, say of the section `benchmark/NAME/`."""
    entries = settings.get("eval.benchmarks") or []
    named = (entry for entry in entries if f"benchmark/{_name(entry)}/" == section)
    return {"reward": settings.get("dataset.reward")} | next(named, {"name": repr(entries)})


def _name(source: Mapping[str, Any]) -> str:
    """Returns a source's name, which becomes part of its metrics' names."""
    stem = Path(source.get("path") or "").name.partition(".")[0]
    name = source.get("name") or stem or source.get("task") or source.get("generate") or "source"
    return re.sub(r"[^\w.-]+", "_", str(name))


def _checked(settings: dict[str, Any], where: str) -> DatasetConfig:
    try:
        return _adapter().validate_json(json.dumps([settings], default=str))[0]
    except ValidationError as error:
        problem = error.errors()[0]
        rule = problem["msg"].replace("Input should", "it must")
        value = json.dumps(problem["input"])
        key = ".".join(map(str, problem["loc"][1 : 3 if problem["loc"][1] == "judge" else 2]))
        raise UsageError(f"{where}: {key}={value}: {rule}.") from None


@cache
def _adapter() -> TypeAdapter[list[DatasetConfig]]:
    rules = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    return TypeAdapter(list[DatasetConfig], config=rules)
