"""Turns composed settings into a Config, or says what is wrong with them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from rlexp.config.layout import check_layout
from rlexp.config.schema import Config, DpoConfig, GrpoConfig
from rlexp.errors import UsageError, did_you_mean

# Why a value that looks reasonable is out of range.
_REASONS = {
    "algorithm.group_size": "An advantage compares a completion with the others in its group.",
    "sampling.temperature": "Training needs samples that differ; eval.temperature may be 0.",
    "sampling.top_k": "Training needs samples that differ; null turns top-k off.",
    "sampling.top_p": "1 turns top-p off.",
    "cluster.address": "Give HOST:PORT, auto for the cluster that this node is in, or null.",
}


def parse_config(settings: Mapping[str, Any]) -> Config:
    try:
        # Through JSON, since strict mode builds dataclasses from nothing else.
        config = TypeAdapter(Config).validate_json(json.dumps(settings, default=str))
    except ValidationError as error:
        raise UsageError("\n".join(dict.fromkeys(map(_explain, error.errors())))) from None
    check_layout(config.parallelism)
    _check_algorithm(config)
    if config.numerics == "exact":
        _check_exact(config)
    return config


def all_keys() -> list[str]:
    return list(dict.fromkeys(_keys(Config, "")))


def unknown_key(key: str) -> str:
    known = all_keys()
    if key in known:
        return f"{key} does not apply to the chosen {key.split('.')[0]}."
    elsewhere = [other for other in known if other.split(".")[-1] == key.rsplit(".", 1)[-1]]
    hint = f" Did you mean {' or '.join(elsewhere)}?" if elsewhere else did_you_mean(key, known)
    return f"There is no setting {key}.{hint or ' `rlexp --help` lists them.'}"


def _keys(schema: Any, prefix: str) -> Iterator[str]:
    for field in fields(schema):
        yield prefix + field.name
        variants = get_args(get_args(field.type)[0]) if get_args(field.type) else ()
        for kind in (field.type, *variants):
            if is_dataclass(kind):
                yield from _keys(kind, f"{prefix}{field.name}.")


def _explain(problem: Mapping[str, Any]) -> str:
    place = list(problem["loc"])
    if place[0] in ("algorithm", "backend"):
        del place[1:2]  # the variant's name
    key = ".".join(map(str, place[:2]))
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
    if problem["type"] == "string_type":
        reason = f"Quote it: {key}=\"'...'\"."
    return f"{key}={json.dumps(value)}: {rule}. {reason}".strip()


def _check_algorithm(config: Config) -> None:
    algorithm = config.algorithm
    if isinstance(algorithm, DpoConfig) and algorithm.loss == "ipo" and algorithm.label_smoothing:
        raise UsageError("algorithm.label_smoothing applies only to algorithm.loss=sigmoid.")
    if not isinstance(algorithm, GrpoConfig):
        return
    if algorithm.dual_clip and algorithm.surrogate != "clip":
        raise UsageError("algorithm.dual_clip applies only to algorithm.surrogate=clip.")
    if config.eval.samples > 1 and not config.eval.temperature:
        raise UsageError(
            f"eval.samples={config.eval.samples} would all be the same at eval.temperature=0. "
            "Raise that, for example to 1."
        )
    if algorithm.reference and not algorithm.kl_coef:
        raise UsageError("algorithm.reference has no effect until algorithm.kl_coef is above 0.")
    total, new = config.train.max_length, config.sampling.max_new_tokens
    if total is not None and new >= total:
        raise UsageError(
            f"sampling.max_new_tokens={new} leaves no room for a prompt in "
            f"train.max_length={total}. Lower the first or raise the second."
        )


def _check_exact(config: Config) -> None:
    vllm = isinstance(config.algorithm, GrpoConfig) and config.backend.name == "vllm"
    cp = config.parallelism.cp_size > 1
    obstacles = {
        "vLLM has kernels of its own. Set backend=torch": vllm,
        "It computes in float32. Set model.dtype=float32": config.model.dtype == "bfloat16",
        "Context parallelism cuts a sequence's sums. Set parallelism.cp_size=1": cp,
        "A compiler fuses operations. Set train.compile=false": config.train.compile,
    }
    for reason in (reason for reason, found in obstacles.items() if found):
        raise UsageError(f"numerics=exact does not cover this run. {reason}, or numerics=fast.")
