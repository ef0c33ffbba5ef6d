"""Turns composed settings into a Config, or says what is wrong with them."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rlexp.config.checks import check_config
from rlexp.config.keys import unknown_key
from rlexp.config.schema import Config
from rlexp.config.wandb_variables import with_wandb_variables
from rlexp.errors import UsageError
from rlexp.files.nesting import TOO_DEEP, is_too_deep

# Why a value that looks reasonable is out of range.
_REASONS = {
    "algorithm.group_size": "An advantage compares a completion with the others in its group.",
    "sampling.temperature": "Training needs samples that differ; eval.temperature may be 0.",
    "sampling.top_k": "Training needs samples that differ; null turns top-k off.",
    "sampling.top_p": "1 turns top-p off.",
    "dataset.mix": "Write it as [{path:a.jsonl,weight:3},{path:b.jsonl,weight:1}].",
    "cluster.address": "Give HOST:PORT, auto for the cluster that this node is in, or null.",
    "logger.mode": "Where it is null, it follows WANDB_MODE.",
}


def parse_config(settings: Mapping[str, Any]) -> Config:
    if deep := next((key for key, value in settings.items() if is_too_deep(value)), None):
        raise UsageError(f"A setting of {deep} {TOO_DEEP}.")
    if isinstance(settings.get("logger"), dict):
        settings = {**settings, "logger": with_wandb_variables(settings["logger"])}
    train = settings.get("train")
    is_open = isinstance(train, dict) and train.get("minibatches", 1) is None
    if is_open:
        settings = {**settings, "train": settings["train"] | {"minibatches": 1}}
    try:
        # Through JSON, since strict mode builds dataclasses from nothing else.
        config = _adapter().validate_json(json.dumps(settings, default=str))
    except ValidationError as error:
        raise UsageError("\n".join(dict.fromkeys(map(_explain, error.errors())))) from None
    config = _with_usual_updates(config) if is_open else config
    check_config(config)
    return config


def _with_usual_updates(config: Config) -> Config:
    """Splits a step into the algorithm's usual updates. A lone group is gone over twice."""
    algorithm, usual = config.algorithm, config.algorithm.usual_updates
    if usual > 1 and config.train.batch_size == 1:
        twice: dict[str, Any] = {"updates_per_rollout": 2}
        algorithm = replace(algorithm, **twice)
    train = replace(config.train, minibatches=min(usual, config.train.batch_size))
    return replace(config, algorithm=algorithm, train=train)


@cache
def _adapter() -> TypeAdapter[Config]:
    return TypeAdapter(Config)


def _explain(problem: Mapping[str, Any]) -> str:
    place = list(problem["loc"])
    if place[0] in ("algorithm", "backend", "adapter"):
        del place[1:2]  # the variant's name
    key = ".".join(map(str, place[: 3 if place[:2] == ["dataset", "judge"] else 2]))
    value = problem["input"]
    if problem["type"] == "unexpected_keyword_argument":
        while isinstance(value, dict) and value:  # +trian.lr=1 makes a whole unknown section
            child, value = next(iter(value.items()))
            key += f".{child}"
        return unknown_key(key)
    if problem["type"] == "missing":
        return f"{key} has no value. Set it with +{key}=VALUE."
    rule = problem["msg"].replace("Input should", "it must")
    reason = _REASONS.get(key, "")
    if problem["type"] == "string_pattern_mismatch" and key == "cluster.address":
        rule = "that is no address"
    if key == "cluster.parallel_jobs":
        rule = "it must be auto, or a whole number above 0"
    if key == "train.warmup_steps":
        rule = "it must be a number of steps, or a share of them between 0 and 1"
    if problem["type"] == "string_type":
        reason = f"Quote it: {key}=\"'...'\"."
    return f"{key}={json.dumps(value)}: {rule}. {reason}".strip()


def with_settings(config: Config, changes: dict[str, Any]) -> Config:
    """Returns the config with other values for some dotted keys, checked anew."""
    settings = asdict(config)
    for key, value in changes.items():
        section, name = key.split(".")
        settings[section][name] = value
    return parse_config(settings)
